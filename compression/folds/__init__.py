"""Folds: shorter spellings that lose nothing. Each has an inverse, and is used only if that gives the text back."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

Pays: TypeAlias = Callable[[list[str], list[str]], bool]
"""Whether the second lines take fewer tokens than the first."""


class Fold(NamedTuple):
    name: str
    marker: re.Pattern[str]
    """Matches, from their start, the lines that show that this fold was applied."""
    apply: Callable[[list[str], Pays], list[str]]
    invert: Callable[[list[str]], list[str]]


def cheaper(old: list[str], new: list[str], pays: Pays) -> list[str]:
    return new if pays(old, new) else old


def expanding(
    marker: re.Pattern[str], expand: Callable[[re.Match[str], list[str], Iterator[str]], list[str]]
) -> Callable[[list[str]], list[str]]:
    """An inverse that replaces each marker line. `expand` gets the lines before it, and may take lines after it."""

    def invert(lines: list[str]) -> list[str]:
        result: list[str] = []
        rest = iter(lines)
        for line in rest:
            result += expand(match, result, rest) if (match := marker.match(line)) else [line]
        return result

    return invert
