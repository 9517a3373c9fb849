"""The tokens that a step computes, as plain data. The scheduler makes these, so nothing here needs torch."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

BLOCK_SIZE = 64
"""The tokens in one block of the KV cache."""
MAX_DECODE_TOKENS = 16
"""The most tokens in a span that the decode kernels take: one, and a draft."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class LayerKind(StrEnum):
    """What a layer remembers of earlier tokens. Each kind has a pool, which `GET /cache` lists under this value."""

    FULL = "attention"
    WINDOW = "window"
    RECURRENT = "recurrent"


class Span(NamedTuple):
    """Consecutive tokens of one sequence, from position `start`, and where that sequence's states are."""

    tokens: Sequence[int]
    start: int
    block_table: Sequence[int] = ()
    """The id of each of the sequence's blocks in the pool for full attention."""
    outputs: int = 1
    """How many of the last tokens the caller wants hidden states for."""
    window_block_table: Sequence[int] = ()
    """The same for windowed layers. Entries before the window are not looked at."""
    snapshots: Mapping[int, int] = {}
    """By position, the slot of a recurrent state. The one at `start` is read, and later ones are written."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_decode(self) -> bool:
        return len(self.tokens) <= MAX_DECODE_TOKENS
