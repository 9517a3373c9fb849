"""How far a tool result is compressed, and which of its lines each level drops."""

from enum import IntEnum

from hotzone.compression.classify import ContentKind
from hotzone.compression.elisions import code, html, middle


class Level(IntEnum):
    AS_SENT = 0
    FOLDED = 1
    TRIMMED = 2
    """Also without the middle of long output."""
    STALE = 3
    """The agent has moved on: an outline is enough."""
    SUPERSEDED = 4
    """A later result shows the same file again."""


_FOCUSED_READ = 60  # lines; the agent picked a shorter read out, and is likely to edit it

# Lines kept at the head and at the tail.
_OUTPUT_ENDS = {Level.TRIMMED: (20, 30), Level.STALE: (4, 8)}
_LIST_ENDS = {
    (ContentKind.LISTING, Level.TRIMMED): (300, 10),
    (ContentKind.LISTING, Level.STALE): (20, 4),
    (ContentKind.EXCERPT, Level.STALE): (20, 4),
}


def lines_to_keep(lines: list[str], kind: ContentKind, level: Level) -> tuple[list[bool], str] | None:
    """For each line whether it stays, and what a marker calls the others. None if all stay."""
    if level <= Level.FOLDED:
        return None
    if level is Level.SUPERSEDED:
        return middle.ends(lines, 2, 2), "read again later"
    if kind is ContentKind.FILE:
        if level is Level.TRIMMED or len(lines) < _FOCUSED_READ:
            return None
        return (code.headings(lines), "section") if code.is_document(lines) else (code.outline(lines), "function body")
    if kind in (ContentKind.LISTING, ContentKind.EXCERPT):
        ends = _LIST_ENDS.get((kind, level))
        return ends and (middle.ends(lines, *ends), "more entries")
    if html.is_page(lines):
        return html.readable(lines), "script or style"
    return middle.notable(lines, *_OUTPUT_ENDS[level]), "routine lines"
