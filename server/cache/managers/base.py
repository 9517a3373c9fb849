"""What the managers of every kind of layer state have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from hotzone.server.cache.block_pool import EXPENDABLE, SHARED, Block, BlockPool
from hotzone.server.cache.hashing import HashedTokens
from hotzone.server.cache.tiers.tier import Piece, Tier, Tiers

Table = TypeVar("Table")


class Found(NamedTuple):
    tier: Tier | None
    """None for the device."""
    block: Block
    end: int
    """The position up to which it holds the chain's states."""


class Copy(NamedTuple):
    source: int
    target: int


class CacheManager(ABC, Generic[Table]):
    """Keeps one kind of layer state, in a pool on the device and in the tiers below that."""

    def __init__(self, pool: BlockPool, block_size: int, tiers: Sequence[Tier] = ()) -> None:
        self.pool = pool
        self.tiers = Tiers(pool, tiers)
        self.copies: list[Copy] = []
        """To make before the next step. Read every source first: one may have become a target since."""
        self._block_size = block_size
        self._tables: dict[HashedTokens, Table] = {}
        self._cleared: set[HashedTokens] = set()

    @abstractmethod
    def resumable(self, chain: HashedTokens, limit: int, *, below: bool = False) -> int:
        """The longest prefix, of at most `limit` tokens, that the device holds, or with `below` any tier.

        A shorter prefix need not be resumable too: a snapshot serves only its own position.
        """

    @abstractmethod
    def needed(self, chain: HashedTokens, start: int) -> list[Found]:
        """What resuming from `start` reads, which must be resumable."""

    @abstractmethod
    def can_open(self, chain: HashedTokens, start: int) -> bool:
        """Whether there is room to go on from `start`."""

    @abstractmethod
    def open(self, chain: HashedTokens, start: int) -> list[Piece]:
        """Hold the states that `start` needs, and room to go on. Returns those that lower tiers must first bring."""

    @abstractmethod
    def extend(self, chain: HashedTokens, length: int) -> bool:
        """Make room for a step towards `length` tokens, if there is any. Those past the chain's end are a draft."""

    @abstractmethod
    def publish(self, chain: HashedTokens, length: int) -> None:
        """The states of the first `length` tokens are written, and others may reuse them."""

    @abstractmethod
    def close(self, chain: HashedTokens) -> None:
        """Stop holding the chain's states. They stay cached until their room is needed."""

    @abstractmethod
    def held(self, chain: HashedTokens) -> list[int]:
        """The numbers of the blocks that an open chain uses."""

    @abstractmethod
    def cached(self, chain: HashedTokens, limit: int) -> Iterator[Found]:
        """All that the device has of the chain's first `limit` tokens, resumable or not."""

    @abstractmethod
    def _serves(self, end: int, point: int) -> bool:
        """Whether resuming from `point` reads the block that ends at `end`."""

    def clear(self, api_key: str | None) -> None:
        """Forget all of one key's states, with those that its open chains go on to write."""
        self._cleared |= {chain for chain in self._tables if chain.scope.api_key == api_key}
        self.pool.clear(api_key)
        self.tiers.clear(api_key)

    def _places(self, below: bool) -> list[tuple[Tier | None, BlockPool]]:
        return [(None, self.pool), *((tier, tier.pool) for tier in self.tiers.tiers if below)]

    def _release(self, chain: HashedTokens, block: Block, end: int, *, wanted: bool = False) -> None:
        """Unless `wanted`, or of use where a request is expected to resume, it is first in line for eviction."""
        block.label = chain.label if block.label in (None, chain.label) else SHARED
        block.at_fork |= any(self._serves(end, point) for point in chain.forks)
        if wanted or block.at_fork or any(self._serves(end, point) for point in chain.resume_points):
            start = (end - 1) // self._block_size * self._block_size
            marks = (seconds for seconds, tokens in chain.lifetimes.items() if tokens > start)
            block.lifetime = max([0, block.lifetime, *marks])
        else:
            block.lifetime = EXPENDABLE
        self.pool.release(block)
        self.tiers.released(block)

    def _rank_earlier(self, chain: HashedTokens, limit: int) -> None:
        """A conversation has moved on: refresh what it may come back to, and mark the rest as expendable.

        Else its old turns would push other conversations' latest ones out.
        """
        for _, block, end in list(self.cached(chain, limit)):
            if not block.users:
                self._release(chain, self.pool.acquire(block), end)
