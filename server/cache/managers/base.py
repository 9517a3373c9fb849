"""What the cache managers of every kind of layer have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.block_pool import EXPENDABLE, SHARED, Block, BlockPool
from hotzone.server.cache.hashing import HashedTokens
from hotzone.server.cache.tiers.restore import Piece
from hotzone.server.cache.tiers.tier import LowerTiers, Tier


class Match(NamedTuple):
    """A cached block that a sequence could reuse."""

    tier: Tier | None
    """None for the device."""
    block: Block
    end: int
    """The position up to which it holds the sequence's states."""


class CacheManager[Table](ABC):
    """Looks after the states of one kind of layer: a pool on the device, the tiers below it, and who holds what."""

    def __init__(self, kind: LayerKind, pool: BlockPool, block_size: int, tiers: Sequence[Tier] = ()) -> None:
        self.kind, self.pool = kind, pool
        self.lower = LowerTiers(pool, tiers)
        self.copies: dict[int, int] = {}
        """For each block that the next step must first fill, the block to copy."""
        self._block_size = block_size
        self._tables: dict[HashedTokens, Table] = {}

    @abstractmethod
    def resumable(self, tokens: HashedTokens, limit: int, *, below: bool = False) -> int:
        """The longest prefix, of at most `limit` tokens, that the device holds, or with `below` any tier.

        A shorter prefix need not be resumable too, because a snapshot serves only its own position.
        """

    @abstractmethod
    def needed(self, tokens: HashedTokens, start: int) -> list[Match]:
        """The blocks that are read in resuming from `start`, which must be resumable."""

    @abstractmethod
    def can_allocate(self, tokens: HashedTokens, start: int, without: Collection[HashedTokens] = ()) -> bool:
        """Whether there is room to go on from `start`, or would be `without` those running sequences."""

    @abstractmethod
    def allocate(self, tokens: HashedTokens, start: int) -> list[Piece]:
        """Hold the states that `start` needs, and room to go on. Returns those that lower tiers must first bring."""

    @abstractmethod
    def extend(self, tokens: HashedTokens, length: int, slack: int = 0) -> bool:
        """Make room for a step towards `length` tokens, if there is any.

        Those past the sequence's end are drafted, `slack` of them in the step that is still running.
        """

    @abstractmethod
    def commit(self, tokens: HashedTokens, length: int) -> None:
        """The states of the first `length` tokens are written, and others may reuse them."""

    @abstractmethod
    def free(self, tokens: HashedTokens) -> None:
        """Stop holding the sequence's states. What was committed stays cached until its room is needed."""

    @abstractmethod
    def held(self, tokens: HashedTokens) -> list[int]:
        """The ids of the blocks that a running sequence uses."""

    @abstractmethod
    def cached(self, tokens: HashedTokens, limit: int) -> Iterator[Match]:
        """All that the device has of the sequence's first `limit` tokens, resumable or not."""

    @abstractmethod
    def _serves(self, end: int, point: int) -> bool:
        """Whether resuming from `point` reads the block that ends at `end`."""

    def clear(self, api_key: str | None) -> None:
        self.pool.clear(api_key)
        self.lower.clear(api_key)

    def _held_only_by(self, sequences: Collection[HashedTokens]) -> set[int]:
        holders = Counter(id for tokens in sequences for id in self.held(tokens))
        return {id for id, count in holders.items() if count == self.pool.blocks[id].ref_count}

    def _pools(self, below: bool) -> list[tuple[Tier | None, BlockPool]]:
        return [(None, self.pool), *((tier, tier.pool) for tier in self.lower.tiers if below)]

    def _release(self, tokens: HashedTokens, block: Block, end: int, *, wanted: bool = False) -> None:
        """Unless the block is `wanted`, or serves a resume point, it goes first in line for eviction."""
        block.label = tokens.label if block.label in (None, tokens.label) else SHARED
        block.at_fork |= any(self._serves(end, point) for point in tokens.forks)
        if wanted or block.at_fork or any(self._serves(end, point) for point in tokens.resume_points):
            start = (end - 1) // self._block_size * self._block_size
            marks = (seconds for seconds, marked in tokens.lifetimes.items() if marked > start)
            block.lifetime = max([0, block.lifetime, *marks])
        else:
            block.lifetime = EXPENDABLE
        self.pool.release(block)
        self.lower.released(block)

    def _rank_earlier(self, tokens: HashedTokens, limit: int) -> None:
        """A conversation has moved on: refresh what it may come back to, and mark the rest as expendable.

        Otherwise its old turns would push other conversations' latest ones out.
        """
        for _, block, end in list(self.cached(tokens, limit)):
            if not block.ref_count:
                self._release(tokens, self.pool.acquire(block), end)
