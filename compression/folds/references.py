"""Lines that the prompt already shows: a file that is read again, the echo of an edit, a command that is run again."""

import re
from itertools import pairwise
from typing import NamedTuple

from hotzone.compression.classify import HUNK, ContentKind
from hotzone.compression.folds.fold import Context, Fold, Lines
from hotzone.compression.folds.subject import REFERENCE, Line, Subject
from hotzone.compression.text.lines import DEFINITION, TROUBLE

_STACK_FRAME = re.compile(r'\s*File "|Traceback ')  # the error that ends a traceback stays, and that is enough
_FEWEST_LINES = 2


class _Target(NamedTuple):
    """The earlier text that a result may refer to."""

    name: str
    subject: Subject
    is_file: bool = True


def _target(context: Context) -> _Target | None:
    assert context.sources
    origin, sources = context.origin, context.sources()
    if file := sources.file_of(origin):
        return (found := sources.of_file(file)) and _Target(*found)
    subject = sources.of_command(origin.command) if origin.command else None
    return _Target("the output of this command", subject, is_file=False) if subject else None


def _must_stay(text: str, target: _Target, has_moved: bool) -> bool:
    """A command's errors, and a definition whose line number cannot be looked up above."""
    is_error = not target.is_file and TROUBLE.search(text) and not _STACK_FRAME.match(text)
    return bool(is_error or (has_moved and DEFINITION.match(text)))


def _marker(anchor: Line, count: int, target: _Target) -> str:
    span = f"{count} lines" if anchor.number is None else f"lines {anchor.number + 1}-{anchor.number + count}"
    return f"[{span} same as in {target.name} above]{anchor.ending}"


def _apply(lines: Lines, context: Context) -> Lines:
    # A diff stays whole: a reference would hide what was deleted, and models misread one among the added lines.
    if not context.sources or len(lines) < _FEWEST_LINES + 2 or any(map(HUNK.match, lines)):
        return lines
    if any(map(REFERENCE.match, lines)) or not (target := _target(context)):
        return lines
    parted = [Line.of(line, context.origin.gutter) for line in lines]
    # The last line always stays, because it is often the verdict.
    staying = {len(lines) - 1, len(lines) - 1 - (not lines[-1])} | target.subject.surviving(parted)
    result, index = [], 0
    while index < len(lines):
        result.append(lines[index])
        anchor, index = parted[index], index + 1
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
    target, result = _target(context), lines[:1]
    for anchor, line in pairwise(lines):
        if target and (reference := REFERENCE.match(line)):
            result += target.subject.resolve(Line.of(anchor, context.origin.gutter), reference)
        else:
            result.append(line)
    return result


# They are two folds because a model may follow the one and not the other: only a file's lines have to be quoted.
REREADS = Fold("rereads", frozenset({ContentKind.FILE, ContentKind.EXCERPT}), _apply, _invert)
RERUNS = Fold("reruns", frozenset(ContentKind) - REREADS.kinds, _apply, _invert)
