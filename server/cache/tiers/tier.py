"""The tiers below a pool of the device, and the offloading of blocks to them."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from copy import copy
from typing import NamedTuple

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.block_pool import EXPENDABLE, Block, BlockPool
from hotzone.server.cache.hashing import TOKEN_BYTES
from hotzone.server.cache.transfers import Bytes, Offload, Offloaded, PendingBytes


class _Arrival(NamedTuple):
    block: Block
    original: Block
    """What the device's block held."""
    offload: Offload | None
    """None if the tier has those states already."""


class Tier(ABC):
    """A slower and larger home for one kind of layer's blocks. A block counts as there only once its copy is made."""

    name: str
    writes_through: bool
    """Whether it takes a block as soon as its request ends, and not only when the device evicts it."""

    def __init__(self, kind: LayerKind, blocks: int, clock: Callable[[], float] = time.time) -> None:
        self.kind, self.pool = kind, BlockPool(blocks, clock)
        self.hits: Counter[str | None] = Counter()
        """By API key, the blocks that were brought back."""
        self.seconds_per_block = 0.0
        """How long it takes to bring one back."""
        self.due: dict[int, Block] = {}
        """By id, the blocks of the device whose states are still in place there, and are to come here."""
        self._arrivals: list[_Arrival] = []

    @abstractmethod
    def fetch(self, block: Block) -> Future[int | Bytes]:
        """The source for loading a block. The future fails with OSError if its states are lost."""

    @property
    def ready(self) -> bool:
        """Whether it can take a block now."""
        return True

    def _make_room(self) -> bool:
        return self.pool.available > 0

    def _host_slot(self, block: Block) -> int | None:
        return None

    def _used(self, block: Block, data: PendingBytes | None) -> None:  # noqa: B027
        """The block was used just now. It comes with `data` if it is new and has no host slot."""

    def timed(self, seconds: float) -> None:
        self.seconds_per_block += 0.1 * (seconds - self.seconds_per_block)

    @property
    def offloads(self) -> list[Offload]:
        """Those that have been begun and not finished."""
        return [arrival.offload for arrival in self._arrivals if arrival.offload]

    def begin_offload(self, source: int) -> bool:
        """Take a block that is due, if there is room. Returns whether its states have to be copied."""
        original = self.due.pop(source)
        block, _ = self.pool.closest(original.parent, original.tokens)
        if block and block.tokens.startswith(original.tokens):
            self._arrivals.append(_Arrival(self.pool.acquire(block), original, None))
            return False
        if not (self.ready and self._make_room()):
            return False
        block = self.pool.allocate()
        offload = Offload(self.kind, source, self._host_slot(block), len(original.tokens) // TOKEN_BYTES)
        self._arrivals.append(_Arrival(block, original, offload))
        return True

    def finish_offloads(self, offloaded: Offloaded) -> None:
        for block, original, offload in self._arrivals:
            data = None
            if offload and offload in offloaded:
                self.pool.commit(block, original.scope, original.parent, original.tokens, None)
                data = offloaded[offload]
            block.lifetime = max(block.lifetime, original.lifetime)
            self.pool.release(block, original.used_at)
            if block.tokens:
                self._used(block, data)
        self._arrivals.clear()


class HostTier(Tier):
    """Blocks in host memory. The model runner holds that memory, and a block's id is its slot there."""

    name = "host"
    writes_through = False

    def _host_slot(self, block: Block) -> int:
        return block.id

    def fetch(self, block: Block) -> Future[int | Bytes]:
        slot: Future[int | Bytes] = Future()
        slot.set_result(block.id)
        return slot


class LowerTiers:
    """The tiers below one pool. A block is offloaded just before its memory is written again, or sooner."""

    def __init__(self, device: BlockPool, tiers: Sequence[Tier]) -> None:
        self.tiers = tiers
        device.on_evict = lambda block: self._note(block, writing_through=False)

    def released(self, block: Block) -> None:
        """A sequence has let go of this block of the device."""
        self._note(block, writing_through=True)

    def _note(self, block: Block, *, writing_through: bool) -> None:
        for tier in self.tiers:
            if tier.writes_through == writing_through and block.tokens and block.lifetime != EXPENDABLE:
                tier.due.pop(block.id, None)
                tier.due[block.id] = copy(block)

    def before_writing(self, block_ids: Collection[int]) -> None:
        """The next step overwrites these blocks of the device."""
        for tier in self.tiers:
            for block_id in block_ids:
                if block_id in tier.due:
                    tier.begin_offload(block_id)

    def offload_some(self, copies: int) -> None:
        for tier in self.tiers:
            left = copies
            while tier.due and left and tier.ready:
                left -= tier.begin_offload(next(iter(tier.due)))

    def clear(self, api_key: str | None) -> None:
        for tier in self.tiers:
            tier.due = {block_id: block for block_id, block in tier.due.items() if not block.belongs_to(api_key)}
            tier.pool.clear(api_key)
