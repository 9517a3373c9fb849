"""A line, or a few lines, repeated in a row: retry loops, recursion in a traceback."""

import re
from collections.abc import Iterator

from hotzone.compression.folds import Fold, Pays, cheaper, expanding

_MARKER = re.compile(r"\[the (?:line|(\d) lines) above, (\d+) more times\]$")
_LONGEST_PERIOD = 6


def _apply(lines: list[str], pays: Pays) -> list[str]:
    result: list[str] = []
    index = 0
    while index < len(lines):
        period, times = _repetition(lines, index)
        end = index + period * (times + 1)
        result += lines[index : index + period]
        if times:
            marker = f"[the {'line' if period == 1 else f'{period} lines'} above, {times} more times]"
            result += cheaper(lines[index + period : end], [marker], pays)
        index = end
    return result


def _repetition(lines: list[str], start: int) -> tuple[int, int]:
    if lines[start] in lines[start + 1 : start + 1 + _LONGEST_PERIOD]:
        for period in range(1, _LONGEST_PERIOD + 1):
            block, times = lines[start : start + period], 0
            while lines[start + (times + 1) * period : start + (times + 2) * period] == block:
                times += 1
            if times >= 2:
                return period, times
    return 1, 0


def _expand(marker: re.Match[str], before: list[str], after: Iterator[str]) -> list[str]:
    return before[-int(marker[1] or 1) :] * int(marker[2])


REPEATS = Fold("repeats", _MARKER, _apply, expanding(_MARKER, _expand))
