"""Lines that the prompt already shows: a file that is read again, the echo of an edit, a command that is run again."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hotzone.compression.classify import HUNK, Kind
from hotzone.compression.folds.fold import Context, Fold, Lines
from hotzone.compression.lines import DEFINITION, TROUBLE
from hotzone.compression.subject import REFERENCE, Line, Subject

_FILE_HEADER = re.compile(r"\+\+\+ b/(\S+)\r?")
_STACK_FRAME = re.compile(r'\s*File "|Traceback ')  # the error that ends a traceback stays, and that is enough
_FEWEST_LINES = 2


class _Target(NamedTuple):
    """The earlier text that a line may refer to."""

    name: str
    subject: Subject
    is_file: bool = True


def _targets(lines: Lines, context: Context) -> Iterator[tuple[Line, _Target | None]]:
    """Each line taken apart, with its target. In a diff only added lines have one, so no deletion is ever hidden."""
    assert context.sources
    origin, sources, target = context.origin, context.sources(), None
    if origin.kind is Kind.EXCERPT and any(map(HUNK.match, lines)):
        for line in (Line.of(one, None) for one in lines):
            if line.text.startswith("+++ "):
                found = (header := _FILE_HEADER.fullmatch(line.text)) and sources.of_file(header[1])
                target = _Target(*found) if found else None
            yield (line._replace(text=line.text[1:], lead="+"), target) if line.text[:1] == "+" else (line, None)
        return
    if file := sources.file_of(origin):
        target = (found := sources.of_file(file)) and _Target(*found)
    elif origin.command and (subject := sources.of_command(origin.command)):
        target = _Target("the output of this command", subject, is_file=False)
    yield from ((Line.of(line, origin.gutter), target) for line in lines)


def _must_stay(text: str, target: _Target, has_moved: bool) -> bool:
    """A command's errors, and a definition whose line number cannot be looked up above."""
    is_error = not target.is_file and TROUBLE.search(text) and not _STACK_FRAME.match(text)
    return bool(is_error or (has_moved and DEFINITION.match(text)))


def _marker(anchor: Line, count: int, target: _Target) -> str:
    if anchor.number is None:
        span = f"{count} added lines" if anchor.lead == "+" else f"{count} lines"
    else:
        span = f"lines {anchor.number + 1}-{anchor.number + count}"
    return f"[{span} same as in {target.name} above]{anchor.ending}"


def _apply(lines: Lines, context: Context) -> Lines:
    if not context.sources or len(lines) < _FEWEST_LINES + 2 or any(map(REFERENCE.match, lines)):
        return lines
    parted = list(_targets(lines, context))
    # The last line always stays, because it is often the verdict.
    staying = {len(lines) - 1, len(lines) - 1 - (not lines[-1])}
    if whole := parted[0][1]:
        staying |= whole.subject.surviving([line for line, _ in parted])
    result, index = [], 0
    while index < len(lines):
        result.append(lines[index])
        (anchor, target), index = parted[index], index + 1
        if not target:
            continue
        count, following = 0, target.subject.following(anchor)
        has_moved = target.subject.has_moved(anchor)
        for place, text in zip(range(index, len(lines)), following, strict=False):
            if place in staying or lines[place] != anchor.spell(text, count + 1) or _must_stay(text, target, has_moved):
                break
            count += 1
        if count >= _FEWEST_LINES:
            result += context.cheaper(lines[index : index + count], [_marker(anchor, count, target)])
            index += count
    return result


def _invert(lines: Lines, context: Context, layout: None) -> Lines:
    result = lines[:1]
    for (anchor, target), line in zip(_targets(lines, context), lines[1:], strict=False):
        reference = REFERENCE.match(line)
        result += target.subject.resolve(anchor, reference) if reference and target else [line]
    return result


# They are two folds because a model may follow the one and not the other: only a file's lines have to be quoted.
REREADS = Fold("rereads", frozenset({Kind.FILE, Kind.EXCERPT}), _apply, _invert)
RERUNS = Fold("reruns", frozenset(Kind) - REREADS.kinds, _apply, _invert)
