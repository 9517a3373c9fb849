"""Tiers below the device's pool, and the traffic between them.

Blocks move a few at a time between steps, so that no stream waits for a whole conversation to be copied.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from copy import copy
from typing import NamedTuple, TypeAlias

from hotzone.server.cache.block_pool import EXPENDABLE, Block, BlockPool

Arrival: TypeAlias = Callable[[int], None]
"""Writes fetched states into the device's block of that number."""


class Tier(ABC):
    name: str
    writes_through = False
    """Whether it takes a block as soon as its request ends, and not only when the device evicts it."""

    def __init__(self, blocks: int) -> None:
        self.pool = BlockPool(blocks)
        self.hits: Counter[str | None] = Counter()  # blocks brought back, by API key
        self.seconds_per_block = 0.0
        self.due: dict[int, Block] = {}
        """By their number on the device: what blocks held, which is still in their memory and is to come here."""

    @property
    def ready(self) -> bool:
        """Whether it can take a block now."""
        return True

    @abstractmethod
    def store(self, source: int, block: Block) -> None:
        """Take the states of the device's block `source` for our `block`."""

    @abstractmethod
    def fetch(self, block: Block) -> Future[Arrival]:
        """The future fails with OSError if the states are lost."""

    def touch(self, block: Block) -> None:  # noqa: B027
        """The block was used again."""

    def settle(self) -> None:  # noqa: B027
        """Wait for work in the background."""

    def timed(self, seconds: float) -> None:
        self.seconds_per_block += 0.1 * (seconds - self.seconds_per_block)

    def take(self, source: int, held: Block) -> bool:
        """Returns whether states had to be copied."""
        block, _ = self.pool.closest(held.parent, held.tokens)
        if known := bool(block and block.tokens.startswith(held.tokens)):
            assert block
            self.pool.acquire(block)
        elif self.pool.available and self.ready:
            block = self.pool.allocate()
            self.pool.publish(block, held.scope, held.parent, held.tokens, None)
            self.store(source, block)
        else:
            return False
        block.lifetime = max(block.lifetime, held.lifetime)
        self.pool.release(block, held.used_at)
        self.touch(block)
        return not known


class Piece(NamedTuple):
    tier: Tier
    block: Block
    target: int
    """Its block on the device."""


class Restore:
    """The pieces that are on their way to one chain, in order."""

    _FETCHED_AHEAD = 8

    def __init__(self, pieces: Iterable[Piece], end: int) -> None:
        """With them all, the chain can go on from `end`."""
        self.pieces, self.end, self.lost = deque(pieces), end, False
        self._fetches: deque[Future[Arrival]] = deque()
        for tier, block, _ in self.pieces:
            tier.pool.acquire(block)
        self.held = list(self.pieces)

    def next_arrived(self) -> tuple[Piece, Arrival] | None:
        """If a piece is lost, so is the use of the others, and `pieces` is emptied."""
        while len(self._fetches) < min(self._FETCHED_AHEAD, len(self.pieces)):
            tier, block, _ = self.pieces[len(self._fetches)]
            self._fetches.append(tier.fetch(block))
        if not (self._fetches and self._fetches[0].done()):
            return None
        piece, fetch = self.pieces.popleft(), self._fetches.popleft()
        if fetch.exception() or not piece.block.tokens:  # damaged, or cleared meanwhile
            piece.tier.pool.forget(piece.block)
            self.pieces.clear()
            self.lost = True
            return None
        return piece, fetch.result()

    def close(self) -> None:
        for fetch in self._fetches:
            fetch.cancel()
        for piece in reversed(self.held):
            piece.tier.pool.release(piece.block)


class Tiers:
    """Those below one pool."""

    def __init__(self, device: BlockPool, tiers: Sequence[Tier]) -> None:
        self.tiers = tiers
        device.on_evict = lambda block: self._note(block, writing_through=False)

    def released(self, block: Block) -> None:
        """A request has let go of this block of the device."""
        self._note(block, writing_through=True)

    def _note(self, block: Block, *, writing_through: bool) -> None:
        for tier in self.tiers:
            if tier.writes_through == writing_through and block.tokens and block.lifetime != EXPENDABLE:
                tier.due.pop(block.number, None)
                tier.due[block.number] = copy(block)

    def before_writing(self, numbers: Collection[int]) -> None:
        """These blocks of the device are about to be overwritten."""
        for tier in self.tiers:
            for number in [number for number in numbers if number in tier.due]:
                tier.take(number, tier.due.pop(number))

    def move_some(self, copies: int) -> None:
        for tier in self.tiers:
            left = copies
            while tier.due and left and tier.ready:
                number = next(iter(tier.due))
                left -= tier.take(number, tier.due.pop(number))

    def clear(self, api_key: str | None) -> None:
        for tier in self.tiers:
            tier.due = {number: block for number, block in tier.due.items() if not block.belongs_to(api_key)}
            tier.pool.clear(api_key)
