"""What a user has chosen for compression, apart from the mode: the folds, their own compressor, and spared tools."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from hotzone.compression.conversation import ToolCall
from hotzone.compression.folds.catalogue import DEFAULT_FOLDS, FOLDS

type OwnCompressor = Callable[..., str]
"""From a tool result to a shorter one. If it has a parameter named `call`, it is also given the ToolCall or None."""


@dataclass(frozen=True)
class Policy:
    added: Collection[str] = ()
    removed: Collection[str] = ()
    compressor: OwnCompressor | None = None
    kept_tools: Collection[str] = ()
    model_folds: frozenset[str] = DEFAULT_FOLDS
    """The default folds for the model that will read the results."""

    def __post_init__(self) -> None:
        if unknown := {*self.added, *self.removed} - FOLDS.keys():
            raise ValueError(f"there is no fold named {min(unknown)!r}; the folds are {', '.join(FOLDS)}")
        if both := set(self.added) & set(self.removed):
            raise ValueError(f"the fold {min(both)!r} is switched both on and off")

    @classmethod
    def of_folds(cls, folds: Collection[str]) -> Self:
        """Just these folds, whatever the defaults are."""
        return cls(added=folds, removed=FOLDS.keys() - set(folds))

    @property
    def default_folds(self) -> frozenset[str]:
        """A user's compressor takes their place."""
        return frozenset() if self.compressor else self.model_folds

    @cached_property
    def folds(self) -> frozenset[str]:
        return self.default_folds.union(self.added).difference(self.removed)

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
