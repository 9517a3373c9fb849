"""One tool result, compressed to a given level."""

import logging
import re
from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple, TypeAlias

from hotzone.compression import noise
from hotzone.compression.elisions import code, html, middle
from hotzone.compression.elisions.marker import OMITTED, omit
from hotzone.compression.folds import Fold, references
from hotzone.compression.folds.diffs import DIFF_HEADERS
from hotzone.compression.folds.grep import GREP
from hotzone.compression.folds.gutters import GUTTERS
from hotzone.compression.folds.json_tables import JSON
from hotzone.compression.folds.paths import DIRECTORY_BLOCKS, EXTENSIONS, SIBLINGS
from hotzone.compression.folds.repeats import REPEATS
from hotzone.compression.folds.templates import PREFIXES, TEMPLATES
from hotzone.compression.router import Kind

log = logging.getLogger("hotzone")

TokenCounter: TypeAlias = Callable[[str], int]


class Level(IntEnum):
    AS_SENT = 0
    FOLDED = 1
    TRIMMED = 2
    """Also without the middle of long output."""
    STALE = 3
    """The agent has moved on: an outline is enough."""
    SUPERSEDED = 4
    """The same thing was read again later."""


# In the order in which they are applied. References come last, so that they match what the prompt shows.
FOLDS: dict[Kind, tuple[Fold, ...]] = {
    Kind.FILE: (),
    Kind.EXCERPT: (DIFF_HEADERS, GREP),
    Kind.LISTING: (DIRECTORY_BLOCKS, SIBLINGS, EXTENSIONS, PREFIXES),
    Kind.OUTPUT: (JSON, REPEATS, SIBLINGS, GREP, TEMPLATES, PREFIXES),
}
_MARKERS = {
    OMITTED,
    references.MARKER,
    GUTTERS.marker,
    *(fold.marker for folds in FOLDS.values() for fold in folds),
} - {
    SIBLINGS.marker,  # shell and programs write braces like these too
    DIRECTORY_BLOCKS.marker,
    EXTENSIONS.marker,
}
_ANY_MARKER = re.compile("^(?:" + "|".join(marker.pattern for marker in _MARKERS) + ")", re.MULTILINE)
_FOCUSED_READ = 60  # lines; the agent picked a shorter read out, and is likely to edit it
_SAMPLES, _SAMPLE_LENGTH = 64, 1000
_SHORTEST = 80  # characters

# Lines kept at the head and at the tail.
_ENDS = {
    (Kind.OUTPUT, Level.TRIMMED): (20, 30),
    (Kind.OUTPUT, Level.STALE): (4, 8),
    (Kind.LISTING, Level.TRIMMED): (300, 10),
    (Kind.LISTING, Level.STALE): (20, 4),
    (Kind.EXCERPT, Level.STALE): (20, 4),
}


class Form(NamedTuple):
    """A tool result as the model gets it."""

    text: str
    saved: int = 0
    """Tokens."""
    steps: tuple[str, ...] = ()
    """The folds and elisions that were used."""
    failed: bool = False

    @property
    def abridged(self) -> bool:
        return "references" in self.steps or "elision" in self.steps


class Result(NamedTuple):
    text: str
    kind: Kind
    level: Level
    number: int
    """Its place among its conversation's results."""
    earlier: Callable[[], references.Earlier] | None
    """Without it, no reference is made."""


def compress_result(result: Result, count: TokenCounter) -> Form:
    text = result.text
    if result.level is Level.AS_SENT or len(text) < _SHORTEST or _ANY_MARKER.search(text):
        return Form(text)
    count = cache(partial(_sampled, count))
    try:
        form = _compress(result, count)
    except Exception:  # whatever went wrong, the request can still be served
        log.exception("A compressor failed, so a tool result is left as sent")
        return Form(text, failed=True)
    saved = 0 if form.text == text else count(text) - count(form.text)
    return form._replace(saved=saved) if saved > 0 else Form(text)


def _sampled(count: TokenCounter, text: str) -> int:
    """Tokenising megabytes would take longer than all the folds do."""
    stride = len(text) // _SAMPLES
    if stride <= _SAMPLE_LENGTH:
        return count(text)
    sample = "".join(text[start : start + _SAMPLE_LENGTH] for start in range(0, len(text), stride))
    return count(sample) * len(text) // len(sample)


def _compress(result: Result, count: TokenCounter) -> Form:
    text, kind, level, number, earlier = result

    def pays(old: list[str], new: list[str]) -> bool:
        before, after = "\n".join(old), "\n".join(new)
        return before != after and (len(before) > 4 * len(after) or count(after) < count(before))

    lines, steps = noise.clean(text, kind), []
    if level > Level.FOLDED and (shorter := _elide(lines, kind, level, number)) != lines:
        lines = shorter
        steps.append("elision")
    folds = FOLDS[kind]
    if earlier and len(lines) > 3:
        folds += (earlier().fold(within_result=kind is Kind.OUTPUT),)
    if kind is Kind.FILE:
        folds += (GUTTERS,)
    for fold in folds:
        folded = fold.apply(lines, pays)
        if folded != lines and fold.invert(folded) == lines:
            lines = folded
            steps.append(fold.name)
    return Form("\n".join(lines), steps=tuple(steps))


def _elide(lines: list[str], kind: Kind, level: Level, number: int) -> list[str]:
    if level is Level.SUPERSEDED:
        return omit(lines, middle.ends(lines, 2, 2), "shown again later", number)
    if kind is Kind.FILE:
        if level is Level.TRIMMED or len(lines) < _FOCUSED_READ:
            return lines
        if code.is_document(lines):
            return omit(lines, code.headings(lines), "section", number)
        return omit(lines, code.outline(lines), "function body", number)
    if kind is Kind.OUTPUT and noise.is_html("\n".join(lines[:50])):
        return omit(lines, html.readable(lines), "script or style", number)
    if (kind, level) not in _ENDS:
        return lines
    if kind is Kind.OUTPUT:
        return omit(lines, middle.notable(lines, *_ENDS[kind, level]), "routine lines", number)
    return omit(lines, middle.ends(lines, *_ENDS[kind, level]), "more entries", number)
