"""Line numbers of a long numbered read, where they can be counted from a number close by.

The lines that an agent most often names by number, which are definitions, keep theirs.
"""

import re
from itertools import pairwise

from hotzone.compression.classify import ContentKind
from hotzone.compression.folds.fold import Context, Fold, Lines
from hotzone.compression.text.lines import DEFINITION, runs

_NOTE = "[some line numbers are left out; the text is complete]"
_NUMBERED = re.compile(r"( *(\d+))([\t→])")
_EVERY = 10
_SHORTEST_RUN = 12


def _apply(lines: Lines, context: Context) -> Lines:
    if not context.origin.gutter:
        return lines
    result: Lines = []
    for is_numbered, run in runs(lines, lambda line: bool(_NUMBERED.match(line))):
        if is_numbered and len(run) >= _SHORTEST_RUN:
            run = [*[_NOTE] * (_NOTE not in result), run[0], *map(_thinned, run[1:-1]), run[-1]]
        result += run
    return result


def _thinned(line: str) -> str:
    gutter = _NUMBERED.match(line)
    assert gutter
    text = line[gutter.end() :]
    # Text that itself starts like a line number would be taken for one.
    return text if int(gutter[2]) % _EVERY and not DEFINITION.match(text) and not _NUMBERED.match(text) else line


def _invert(lines: Lines, context: Context, width: int) -> Lines:
    result = [line for line in lines if line != _NOTE]
    numbered = [(index, gutter) for index, line in enumerate(result) if (gutter := _NUMBERED.match(line))]
    for (start, gutter), (end, following) in pairwise(numbered):
        if int(following[2]) - int(gutter[2]) == end - start:
            for offset in range(1, end - start):
                result[start + offset] = f"{int(gutter[2]) + offset:{width}}{gutter[3]}{result[start + offset]}"
    return result


LINE_NUMBERS = Fold("line-numbers", frozenset({ContentKind.FILE}), _apply, _invert, layouts=(1, 6))
