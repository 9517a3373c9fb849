"""Which lines of a long log, listing or array to keep: both ends, errors, and outliers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import quantiles

from hotzone.compression.text.lines import TROUBLE

_FIELD = re.compile(r"-?\d+(?:\.\d+)?(?!\w)|\w+")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_STRUCTURE = re.compile(r"^\]|\[$")  # the lines that open and close a long JSON array
_AROUND_TROUBLE = range(-1, 4)
_RARE = 0.03
_FEWEST_ALIKE = 12


def ends(lines: list[str], head: int, tail: int) -> list[bool]:
    return [index < head or index >= len(lines) - tail for index in range(len(lines))]


def notable(lines: list[str], head: int, tail: int) -> list[bool]:
    kept = ends(lines, head, tail)
    if all(kept):
        return kept
    troubled = [index for index, line in enumerate(lines) if TROUBLE.search(line)]
    # A word that is on most lines, such as a field named "error", marks none of them.
    if len(troubled) > len(lines) / 2 and any(_STRUCTURE.search(line) for line in lines):
        troubled = []
    for index in troubled:
        for near in _AROUND_TROUBLE:
            kept[max(0, min(len(lines) - 1, index + near))] = True
    for index in _outliers(lines):
        kept[index] = True
    return [keep or bool(_STRUCTURE.search(line)) for keep, line in zip(kept, lines, strict=True)]


def _outliers(lines: list[str]) -> Iterator[int]:
    """Lines of a rare shape among lines that are mostly alike, and lines with a rare or extreme field."""
    by_shape: defaultdict[str, list[int]] = defaultdict(list)
    for index, line in enumerate(lines):
        by_shape[_FIELD.sub("w", line).replace(" ", "").rstrip(",")].append(index)
    unusual = [index for group in by_shape.values() if len(group) <= max(1, _RARE * len(lines)) for index in group]
    if len(unusual) <= max(3, len(lines) // 5):
        yield from unusual
    for group in by_shape.values():
        if len(group) >= _FEWEST_ALIKE:
            for column in zip(*(_FIELD.findall(lines[index]) for index in group), strict=False):
                yield from (group[row] for row in _odd_rows(column))


def _odd_rows(column: tuple[str, ...]) -> list[int]:
    counts, few = Counter(column), max(1, _RARE * len(column))
    odd = [row for row, value in enumerate(column) if counts[value] <= few]
    if len(odd) > 2 * few:  # not a column of categories
        numbers = {row: float(value) for row, value in enumerate(column) if _NUMBER.fullmatch(value)}
        if len(numbers) < len(column) - few:
            return []
        low, _, high = quantiles(numbers.values())
        reach = 5 * (high - low)
        odd = [
            row for row in range(len(column)) if row not in numbers or not low - reach <= numbers[row] <= high + reach
        ]
    return odd if len(odd) <= 2 * few else []
