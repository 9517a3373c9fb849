"""A line, or a few lines, repeated many times in a row: retry loops, recursion in a traceback."""

import re
from collections.abc import Iterator

from hotzone.compression.classify import ContentKind
from hotzone.compression.folds.fold import Context, Fold, Lines, expanding

_MARKER = re.compile(r"\[Previous (?:line|(\d) lines) repeated (\d+) more times\]$")  # as in Python's tracebacks
_LONGEST_PERIOD = 6
_FEWEST_TIMES = 10  # a file that some program prints may well hold a few equal lines, and an edit may quote them


def _apply(lines: Lines, context: Context) -> Lines:
    if any(map(_MARKER.match, lines)):  # the inverse would expand a marker that is not ours, to any size
        return lines
    result: Lines = []
    index = 0
    while index < len(lines):
        period, times = _repetition(lines, index)
        end = index + period * (times + 1)
        result += lines[index : index + period]
        if times:
            marker = f"[Previous {'line' if period == 1 else f'{period} lines'} repeated {times} more times]"
            result += context.cheaper(lines[index + period : end], [marker])
        index = end
    return result


def _repetition(lines: Lines, start: int) -> tuple[int, int]:
    if lines[start] in lines[start + 1 : start + 1 + _LONGEST_PERIOD]:
        for period in range(1, _LONGEST_PERIOD + 1):
            block, times = lines[start : start + period], 0
            while lines[start + (times + 1) * period : start + (times + 2) * period] == block:
                times += 1
            if times >= _FEWEST_TIMES:
                return period, times
    return 1, 0


def _expand(marker: re.Match[str], before: Lines, after: Iterator[str]) -> Lines:
    return before[-int(marker[1] or 1) :] * int(marker[2])


REPEATS = Fold("repeats", frozenset({ContentKind.UNKNOWN}), _apply, expanding(_MARKER, _expand))
