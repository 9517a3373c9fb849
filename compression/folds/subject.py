"""All that a prompt shows of one file or one command, and what a reference into that means.

The line before a reference is its *anchor*. The reference stands for the lines that follow the anchor
in the subject's earlier texts. It covers only lines on which all of those texts agree, so it means
the same in whichever one the model looks it up.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from hotzone.compression.elisions.marker import OMITTED

REFERENCE = re.compile(r"\[(?:(\d+) lines|lines (\d+)-(\d+)) same as in .+ above\]\r?$")
_SHORTEST_ANCHOR = 6  # characters; a model cannot find its way back by a bracket or an empty line
_MOST_PLACES = 64  # a line that stands in more places is no anchor, which also keeps the work linear


class Line(NamedTuple):
    """A line of a result, parted into the subject's own text and what the tool put around that."""

    text: str
    number: int | None = None
    width: int = 0
    """To which the number is padded."""
    lead: str = ""
    """The separator after the number."""
    ending: str = ""

    @classmethod
    def of(cls, line: str, gutter: re.Pattern[str] | None) -> "Line":
        body = line.removesuffix("\r")
        if gutter and (found := gutter.match(body)):
            width = found.end(1) if body[0] == " " else 0
            return cls(body[found.end() :], int(found[1]), width, found[2], line[len(body) :])
        return cls(body, ending=line[len(body) :])

    def spell(self, text: str, offset: int) -> str:
        """How the tool would have written `text` that many lines further on."""
        number = "" if self.number is None else f"{self.number + offset:{self.width}}"
        return number + self.lead + text + self.ending


class _Place(NamedTuple):
    """Where a line stands in an earlier text."""

    texts: list[str]
    visible: list[bool]
    """False for the lines that a reference stands for there."""
    position: int
    number: int | None


class Subject:
    def __init__(self) -> None:
        self._places: defaultdict[str, list[_Place]] = defaultdict(list)
        self._unindexed: list[tuple[str, re.Pattern[str] | None, bool]] = []
        self._edits: list[tuple[str, set[str]]] = []

    def add(self, text: str, gutter: re.Pattern[str] | None = None, *, refers: bool = False) -> None:
        """`refers` says that the text holds references of ours. Most subjects never come up again, so it can wait."""
        self._unindexed.append((text, gutter, refers))

    def add_edit(self, old_texts: list[str], new_texts: list[str]) -> None:
        kept = {line.strip() for text in new_texts for line in text.split("\n")}
        self._edits += ((text.replace("\r\n", "\n"), kept) for text in old_texts if text.strip())
        for text in new_texts:
            self.add(text)

    def following(self, anchor: Line) -> Iterator[str]:
        """The lines after the anchor, while all its places agree on them and one of those shows them in full."""
        self._index()
        return self._following(anchor)

    def resolve(self, anchor: Line, reference: re.Match[str]) -> list[str]:
        """The lines that a reference stands for, as the tool wrote them."""
        self._index()
        return self._resolve(anchor, reference)

    def has_moved(self, anchor: Line) -> bool:
        """Whether the anchor has another line number than it had above, or had none there."""
        places = self._places[anchor.text][:_MOST_PLACES]
        return anchor.number is not None and any(place.number != anchor.number for place in places)

    def surviving(self, lines: list[Line]) -> set[int]:
        """The indices of lines that an edit meant to remove, and that are still there. The model has to see those."""
        text, indices = "\n".join(line.text for line in lines) if self._edits else "", set()
        for old, kept in self._edits:
            if (start := text.find(old)) >= 0:
                numbered = enumerate(old.split("\n"), text.count("\n", 0, start))
                indices |= {index for index, line in numbered if line.strip() not in kept}
        return indices

    def _following(self, anchor: Line) -> Iterator[str]:
        places, offset = self._places.get(anchor.text, []), 1
        if len(anchor.text.strip()) < _SHORTEST_ANCHOR or len(places) > _MOST_PLACES:
            return
        shown = places
        while True:
            places = [place for place in places if _goes_on(place, offset)]
            shown = [place for place in shown if _goes_on(place, offset) and place.visible[place.position + offset]]
            texts = {place.texts[place.position + offset] for place in places}
            if len(texts) > 1 or not shown:
                return
            yield texts.pop()
            offset += 1

    def _resolve(self, anchor: Line, reference: re.Match[str]) -> list[str]:
        count = int(reference[1]) if reference[1] else int(reference[3]) - int(reference[2]) + 1
        return [anchor.spell(text, offset) for offset, text in enumerate(islice(self._following(anchor), count), 1)]

    def _index(self) -> None:
        for text, gutter, refers in self._unindexed:
            lines: list[Line] = []
            visible: list[bool] = []
            for line in text.split("\n"):
                reference = REFERENCE.match(line) if refers and lines else None
                whole = (reference and self._resolve(lines[-1], reference)) or [line]
                lines += (Line.of(one, gutter) for one in whole)
                visible += [not reference] * len(whole)
            texts = [line.text for line in lines]
            for position, one in enumerate(lines):
                self._places[one.text].append(_Place(texts, visible, position, one.number))
        self._unindexed.clear()


def _goes_on(place: _Place, offset: int) -> bool:
    index = place.position + offset
    return index < len(place.texts) and not OMITTED.match(place.texts[index])
