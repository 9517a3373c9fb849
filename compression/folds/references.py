"""Lines that are already in the prompt: re-reads, echoes of an edit, a test run like the last one.

The first line of such a run stays, and a marker says where to read on from that line. It only ever
points at lines that stand there in full, never at another marker.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hotzone.compression.folds import Fold, Pays
from hotzone.compression.lines import GUTTER

MARKER = re.compile(r"\[(?:next (\d+) lines|lines (\d+)-(\d+)) as in (.+) above\](\r?)$")
_GUTTERS = re.compile(f"\n{GUTTER.pattern}")
_THIS_RESULT = "this output"
_FEWEST_LINES = 2
_FEWEST_CHARACTERS = 70
_SHORTEST_ANCHOR = 6
_PLACES_KEPT = 8  # for each line, the latest; this keeps the work linear


class _Place(NamedTuple):
    label: str
    lines: list[str]
    start: int


class _Lead(NamedTuple):
    """What stands before each line of a run: perhaps a line number, then a separator or a diff's sign."""

    number: int | None
    text: str

    def before(self, offset: int) -> str:
        return self.text if self.number is None else f"{self.number + offset}{self.text}"


def _readings(line: str) -> Iterator[tuple[_Lead, str]]:
    """The ways to part a line into a lead and a text that may stand elsewhere."""
    line = line.removesuffix("\r")
    if (gutter := GUTTER.match(line)) and line[0] not in " 0":
        number, separator, rest = int(gutter[1]), gutter[2], line[gutter.end() :]
        yield _Lead(number, separator), rest
        if rest[:1] == " ":
            yield _Lead(number, separator + " "), rest[1:]
    yield _Lead(None, ""), line
    if line[:1] in ("+", "-", " "):
        yield _Lead(None, line[0]), line[1:]


class Earlier:
    """The text of the prompt so far."""

    def __init__(self) -> None:
        self._sources: list[tuple[str, list[str]]] = []

    def add(self, label: str, text: str) -> None:
        if text.count("\n") >= _FEWEST_LINES:
            text = text.replace("\r\n", "\n").removesuffix("\r")
            bare = _GUTTERS.sub("\n", "\n" + text)[1:]
            self._sources += ((label, view.split("\n")) for view in dict.fromkeys((text, bare)))

    def places_of(self, lines: list[str]) -> Iterator[_Place]:
        """Where any reading of the lines stands, oldest first."""
        wanted = {text for line in lines for _, text in _readings(line) if len(text.strip()) >= _SHORTEST_ANCHOR}
        for label, view in self._sources:
            if not wanted.isdisjoint(view):
                yield from (_Place(label, view, index) for index, line in enumerate(view) if line in wanted)

    def fold(self, within_result: bool) -> Fold:
        """With `within_result`, a result may also refer to its own earlier lines."""
        return Fold(
            "references",
            MARKER,
            lambda lines, pays: _Writer(self.places_of(lines), within_result).apply(lines, pays),
            lambda lines: _Writer(self.places_of(lines), within_result).invert(lines),
        )


class _Writer:
    """Goes through one result. Folding and unfolding see the same text at each point, so they resolve alike."""

    def __init__(self, earlier: Iterator[_Place], within_result: bool) -> None:
        self._within_result = within_result
        self._shown: list[str] = []
        self._places: dict[str, list[_Place]] = {}
        for place in earlier:
            self._note(place)

    def _note(self, place: _Place) -> None:
        line = place.lines[place.start]
        if len(line.strip()) >= _SHORTEST_ANCHOR:
            self._places[line] = [place, *self._places.get(line, ())[: _PLACES_KEPT - 1]]

    def _show(self, line: str) -> str:
        self._shown.append(line.removesuffix("\r"))
        if self._within_result and len(self._shown) > 1:  # a line late, so that an anchor never finds itself
            self._note(_Place(_THIS_RESULT, self._shown, len(self._shown) - 2))
        return line

    def apply(self, lines: list[str], pays: Pays) -> list[str]:
        result: list[str] = []
        index = 0
        while index < len(lines):
            result.append(self._show(lines[index]))
            count, marker = self._longest_run(lines, index)
            run = lines[index + 1 : index + 1 + count]
            if sum(map(len, run)) >= _FEWEST_CHARACTERS and len(run) >= _FEWEST_LINES:
                if self._resolve(lines[index], marker) == run and pays(run, [marker]):
                    result.append(self._show(marker))
                    index += count
                elif count > 32:  # trying each of its lines in turn would take quadratic time
                    result += map(self._show, run[: count // 8])
                    index += count // 8
            index += 1
        return result

    def invert(self, lines: list[str]) -> list[str]:
        result: list[str] = []
        for line in lines:
            result += self._resolve(result[-1], line) if result and MARKER.match(line) else [line]
            self._show(line)
        return result

    def _longest_run(self, lines: list[str], anchor: int) -> tuple[int, str]:
        best, marker = 0, ""
        ending = "\r" * lines[anchor].endswith("\r")
        for lead, text in _readings(lines[anchor]):
            for label, source, start in self._places.get(text, ()):
                # The last line stays: it is often the verdict.
                room, count = min(len(source) - start, len(lines) - anchor - 1 - (not lines[-1])) - 1, 0
                while (
                    count < room
                    and lines[anchor + count + 1] == lead.before(count + 1) + source[start + count + 1] + ending
                ):
                    if MARKER.match(source[start + count + 1]):
                        break
                    count += 1
                if count > best:
                    span = (
                        f"next {count} lines"
                        if lead.number is None
                        else f"lines {lead.number + 1}-{lead.number + count}"
                    )
                    best, marker = count, f"[{span} as in {label} above]{ending}"
        return best, marker

    def _resolve(self, anchor: str, marker: str) -> list[str]:
        """What follows the anchor's text where it last stood in the named source with enough lines after it."""
        match = MARKER.match(marker)
        assert match
        count = int(match[1]) if match[1] else int(match[3]) - int(match[2]) + 1
        for lead, text in _readings(anchor):
            for label, source, start in self._places.get(text, ()) if (lead.number is None) == bool(match[1]) else ():
                run = source[start + 1 : start + 1 + count] if label == match[4] else []
                if len(run) == count and not any(map(MARKER.match, run)):
                    return [lead.before(offset) + line + match[5] for offset, line in enumerate(run, 1)]
        return [marker]
