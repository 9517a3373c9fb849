"""Lines that the prompt already shows: a file that is read again, the echo of an edit, a command that is run again.

The line before a reference is its anchor. The reference stands for the lines that follow the anchor in
the earlier text of the same file or command. It covers only lines on which all of that text agrees, so
it means the same wherever the model looks it up, and it never points at another marker.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hotzone.compression.classify import HUNK, Kind
from hotzone.compression.elisions.marker import OMITTED
from hotzone.compression.folds.fold import Context, Fold, Lines
from hotzone.compression.lines import DEFINITION, GUTTER, TROUBLE
from hotzone.compression.sources import Place, Subject

MARKER = re.compile(r"\[(?:(\d+) (?:added )?lines|lines (\d+)-(\d+)) same as in .+ above\]\r?$")
_FILE_HEADER = re.compile(r"\+\+\+ b/(\S+)\r?")
_STACK_FRAME = re.compile(r'\s*File "|Traceback ')  # the error that ends a traceback stays, and that is enough
_FEWEST_LINES = 2
_SHORTEST_ANCHOR = 6  # characters; a model cannot find its way back by a bracket or an empty line
_MOST_PLACES = 16  # a line that stands in more places is no anchor, which also keeps the work linear


class _Lead(NamedTuple):
    """What stands before each line of a run: perhaps a line number, and then a separator or a diff's plus sign."""

    text: str = ""
    number: int | None = None
    width: int = 0

    def before(self, offset: int) -> str:
        return self.text if self.number is None else f"{self.number + offset:{self.width}}{self.text}"


class _Target(NamedTuple):
    """The earlier text that a line may refer to."""

    name: str
    subject: Subject
    surviving: set[str]
    """Text that is still there although an edit meant to remove it."""
    added: bool = False
    """Whether the line is one that a diff adds."""


class _Anchor(NamedTuple):
    lead: _Lead
    places: list[Place]
    ending: str

    def following(self) -> Iterator[str]:
        """The earlier lines after the anchor, spelt as the result would spell them, while all its places agree."""
        places, offset = self.places, 1
        while places := [place for place in places if _shows(place, offset)]:
            texts = {place.texts[place.position + offset] for place in places}
            if len(texts) > 1:
                return
            yield self.lead.before(offset) + texts.pop() + self.ending
            offset += 1


def _shows(place: Place, offset: int) -> bool:
    index = place.position + offset
    return index < len(place.texts) and not (MARKER.match(place.texts[index]) or OMITTED.match(place.texts[index]))


def _anchor(line: str, target: _Target) -> _Anchor | None:
    body = line.removesuffix("\r")
    readings = [(_Lead("+"), body[1:])] if target.added and body[:1] == "+" else [(_Lead(), body)]
    if not target.added and (gutter := GUTTER.match(body)):
        lead, rest = _Lead(gutter[2], int(gutter[1]), gutter.end(1) * (body[0] == " ")), body[gutter.end() :]
        readings = [(lead, rest), *[(lead._replace(text=lead.text + " "), rest[1:])] * (rest[:1] == " "), *readings]
    for lead, text in readings:
        if places := target.subject.places_of(text):
            is_distinct = len(text.strip()) >= _SHORTEST_ANCHOR and len(places) <= _MOST_PLACES
            return _Anchor(lead, places, line[len(body) :]) if is_distinct else None
    return None


def _targets(lines: Lines, context: Context) -> Iterator[_Target | None]:
    """One for each line. In a diff only added lines have one, and their marker says that they were added."""
    assert context.sources
    origin, sources = context.origin, context.sources()
    target = None
    if origin.kind is not Kind.EXCERPT or not any(map(HUNK.match, lines)):
        if file := sources.file_of(origin):
            target = (found := sources.of_file(file)) and _Target(*found, found[1].surviving(lines))
        elif origin.command and (subject := sources.of_command(origin.command)):
            target = _Target("the output of this command", subject, set())
        yield from [target] * len(lines)
        return
    for line in lines:
        if line.startswith("+++ "):
            found = (header := _FILE_HEADER.fullmatch(line)) and sources.of_file(header[1])
            target = _Target(*found, set(), added=True) if found else None
        yield target if line.startswith(("+", "[")) else None


def _hidden_run(lines: Lines, start: int, anchor: _Anchor, target: _Target, context: Context) -> Lines:
    """The lines from `start` on that a reference may stand for."""
    last = len(lines) - 1 - (not lines[-1])  # it always stays, because it is often the verdict
    number = anchor.lead.number
    renumbered = number is not None and any(place.number != number for place in anchor.places)
    is_output = context.origin.kind not in (Kind.FILE, Kind.EXCERPT)
    run: Lines = []
    for index, expected in zip(range(start, last), anchor.following(), strict=False):
        text = expected[len(anchor.lead.before(index - start + 1)) :]
        if (
            lines[index] != expected
            or any(old in text for old in target.surviving)
            or (is_output and TROUBLE.search(text) and not _STACK_FRAME.match(text))
            or (renumbered and DEFINITION.match(text))  # its number cannot be looked up above
        ):
            break
        run.append(expected)
    return run


def _marker(count: int, anchor: _Anchor, target: _Target) -> str:
    number = anchor.lead.number
    span = f"{count} {'added ' * target.added}lines" if number is None else f"lines {number + 1}-{number + count}"
    return f"[{span} same as in {target.name} above]{anchor.ending}"


def _apply(lines: Lines, context: Context) -> Lines:
    if not context.sources or len(lines) < _FEWEST_LINES + 2:
        return lines
    targets, result, index = list(_targets(lines, context)), [], 0
    while index < len(lines):
        line, target = lines[index], targets[index]
        result.append(line)
        index += 1
        if target and (anchor := _anchor(line, target)):
            run = _hidden_run(lines, index, anchor, target, context)
            if len(run) >= _FEWEST_LINES:
                result += context.cheaper(run, [_marker(len(run), anchor, target)])
                index += len(run)
    return result


def _invert(lines: Lines, context: Context, layout: None) -> Lines:
    result: Lines = []
    for line, target in zip(lines, _targets(lines, context), strict=True):
        if (marker := MARKER.match(line)) and result and target and (anchor := _anchor(result[-1], target)):
            count = int(marker[1]) if marker[1] else int(marker[3]) - int(marker[2]) + 1
            result += [text for _, text in zip(range(count), anchor.following(), strict=False)]
        else:
            result.append(line)
    return result


REFERENCES = Fold("references", frozenset(Kind), _apply, _invert)
