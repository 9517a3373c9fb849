"""The tokens that a step computes, as plain data. The scheduler makes these, so nothing here needs torch."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotzone.kernels.prompt_lookup import look_up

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


class Continuation(NamedTuple):
    """Ties a span to its sequence's span in the step before, whose tokens have not reached the host yet.

    The device fills the span in. Its first token is the last one that the step before gave, and the others are a new
    draft. It starts one place later for each token of the earlier draft that was right.
    """

    row: int
    """The first of the sequence's rows among the tokens that the step before draws."""
    slack: int
    """The length of the earlier draft."""
    text: NDArray[np.int32]
    """What the new draft is looked up in. It ends with the earlier draft."""
    states: Sequence[int] = ()
    """For each number of right tokens, the slot of the recurrent state to start from."""

    def draft(self, taken: Sequence[int], count: int) -> list[int]:
        """The new draft, given the tokens that came of the step before."""
        return look_up(np.append(self.text[: len(self.text) - self.slack], np.array(taken, np.int32)), count)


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
    follows: Continuation | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def reach(self) -> int:
        """The furthest that it may stop."""
        return self.stop + (self.follows.slack if self.follows else 0)

    @property
    def is_decode(self) -> bool:
        return len(self.tokens) <= MAX_DECODE_TOKENS
