"""What a user has chosen for compression, apart from the mode: the folds, their own compressor, and spared tools."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

from hotzone.compression.conversation import ToolCall
from hotzone.compression.folds.catalogue import DEFAULT_FOLDS, FOLDS

OwnCompressor: TypeAlias = Callable[..., str]
"""From a tool result to a shorter one. If it has a parameter named `call`, it is also given the ToolCall or None."""


@dataclass(frozen=True)
class Policy:
    folds: frozenset[str] = DEFAULT_FOLDS
    compressor: OwnCompressor | None = None
    kept_tools: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        _check_names(self.folds)

    @classmethod
    def choose(
        cls,
        *,
        add: Collection[str] = (),
        remove: Collection[str] = (),
        compressor: OwnCompressor | None = None,
        kept_tools: Collection[str] = (),
    ) -> Self:
        """The default folds with some added and removed. A user's compressor takes the place of the default ones."""
        _check_names([*add, *remove])
        if both := set(add) & set(remove):
            raise ValueError(f"the fold {min(both)!r} is switched both on and off")
        start = frozenset() if compressor else DEFAULT_FOLDS
        return cls(start.union(add).difference(remove), compressor, frozenset(kept_tools))

    def run_compressor(self, text: str, call: ToolCall | None) -> str:
        if self.compressor is None:
            return text
        result = self.compressor(text, call=call) if self._wants_call else self.compressor(text)
        if not isinstance(result, str):
            raise TypeError(f"the compressor returned {type(result).__name__}, and not a string")
        return result

    @cached_property
    def _wants_call(self) -> bool:
        return bool(self.compressor and "call" in inspect.signature(self.compressor).parameters)


def _check_names(names: Collection[str]) -> None:
    if unknown := set(names) - FOLDS.keys():
        raise ValueError(f"there is no fold named {min(unknown)!r}; the folds are {', '.join(FOLDS)}")
