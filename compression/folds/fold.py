"""What a fold is, and what it may consult."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hotzone.compression.classify import ContentKind, Origin
from hotzone.compression.folds.sources import Sources

type Lines = list[str]


class Context(NamedTuple):
    origin: Origin
    sources: Callable[[], Sources] | None
    """The earlier text that a reference may point at. It is indexed only if a fold asks for it."""
    pays: Callable[[Lines, Lines], bool]
    """Whether the second lines take fewer tokens than the first."""

    def cheaper(self, old: Lines, new: Lines) -> Lines:
        return new if self.pays(old, new) else old


class Fold(NamedTuple):
    name: str
    kinds: frozenset[ContentKind]
    """The kinds of result that it may touch."""
    apply: Callable[[Lines, Context], Lines]
    invert: Callable[[Lines, Context, Any], Lines] | None
    """From the folded lines and a layout to the original. Only a terminal's own noise is dropped without one."""
    layouts: Sequence[Any] = (None,)
    """The few ways in which a program may have spaced the whole result, such as an indent of 2 or of 4.

    A fold is used only if its inverse gives the exact lines back under one of them.
    """


def expanding(
    marker: re.Pattern[str], expand: Callable[[re.Match[str], Lines, Iterator[str]], Lines]
) -> Callable[[Lines, Context, Any], Lines]:
    """An inverse that replaces each marker line. `expand` gets the lines before it, and may take lines after it."""

    def invert(lines: Lines, context: Context, layout: None) -> Lines:
        result: Lines = []
        rest = iter(lines)
        for line in rest:
            result += expand(match, result, rest) if (match := marker.match(line)) else [line]
        return result

    return invert
