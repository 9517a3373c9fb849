"""The cache manager for recurrent layers, whose state can be resumed only where a snapshot of it was taken.

A step never changes a state: it reads one slot and writes others. So resuming copies nothing, a rejected draft
or a failed step leaves nothing to undo, and a snapshot is only a slot that is not given back.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.block_pool import Block, BlockPool
from hotzone.server.cache.hashing import TOKEN_BYTES, HashedTokens
from hotzone.server.cache.managers.base import CacheManager, Match
from hotzone.server.cache.tiers.restore import Piece
from hotzone.server.cache.tiers.tier import Tier

SLOTS_FOR_A_SEQUENCE = 3
"""The state that a step reads, the one that it writes, and one for the step that is launched behind it."""
_DRAFT_SHARE = 4  # Drafts evict cached snapshots, so they get only one slot in this many.
# A snapshot is named like a block, by its parent and its last tokens. With this after them, no name starts another.
_END = b"\xff" * TOKEN_BYTES


@dataclass(slots=True)
class _Table:
    position: int = 0
    current: Block | None = None
    spares: list[Block] = field(default_factory=list)
    steps: dict[int, dict[int, Block]] = field(default_factory=dict)
    """By the position that each unfinished step starts from, what it writes for each later position."""

    @property
    def unwritten(self) -> list[Block]:
        return [*self.spares, *(block for step in self.steps.values() for block in step.values())]


class RecurrentManager(CacheManager[_Table]):
    """Its pool's blocks are slots, each of which holds one snapshot of every recurrent layer's state."""

    def __init__(self, pool: BlockPool, block_size: int, tiers: Sequence[Tier] = ()) -> None:
        super().__init__(LayerKind.RECURRENT, pool, block_size, tiers)

    def slots(self, tokens: HashedTokens, start: int, stop: int) -> dict[int, int]:
        """By position, the slot that a step over these positions reads, and those that it writes."""
        table = self._tables[tokens]
        step = {end: table.spares.pop() for end in range(max(start + 1, min(stop, len(tokens))), stop + 1)}
        while table.spares:
            self.pool.release(table.spares.pop())
        for point in sorted(tokens.resume_points - step.keys()):
            if start < point < stop and self.pool.available:
                step[point] = self.pool.allocate()
        source = table.current if start == table.position else table.steps[table.position][start]
        table.steps[start] = step
        slots = {end: block.id for end, block in step.items()}
        self.lower.before_writing(slots.values())
        return slots | ({start: source.id} if source else {})

    def outcomes(self, tokens: HashedTokens, first: int) -> list[int]:
        """The slots of the states that the running step may end with, from that of position `first` on."""
        table = self._tables[tokens]
        return [block.id for end, block in sorted(table.steps[table.position].items()) if end >= first]

    def held(self, tokens: HashedTokens) -> list[int]:
        table = self._tables[tokens]
        return [block.id for block in (table.current, *table.unwritten) if block]

    def _serves(self, end: int, point: int) -> bool:
        return end == point

    def _snapshots(self, tokens: HashedTokens, limit: int, below: bool) -> Iterator[Match]:
        """The latest first, and of equal ones that of the highest tier."""
        pools = self._pools(below)
        for index in reversed(range(-(-limit // self._block_size))):
            match = [
                Match(tier, block, index * self._block_size + len(block.tokens) // TOKEN_BYTES - 1)
                for tier, pool in pools
                for block in pool.children(tokens.block_hash(index))
                if tokens.block(index, limit).startswith(block.tokens[: -len(_END)])
            ]
            yield from sorted(match, key=lambda one: -one.end)

    def cached(self, tokens: HashedTokens, limit: int) -> Iterator[Match]:
        return self._snapshots(tokens, limit, False)

    def resumable(self, tokens: HashedTokens, limit: int, *, below: bool = False) -> int:
        return next((match.end for match in self._snapshots(tokens, limit, below)), 0)

    def needed(self, tokens: HashedTokens, start: int) -> list[Match]:
        return [next(self._snapshots(tokens, start, True))] if start else []

    def can_allocate(self, tokens: HashedTokens, start: int, without: Collection[HashedTokens] = ()) -> bool:
        sequences = len(self._tables) - len(without) + 1
        available = self.pool.available + len(self._held_only_by(without))
        return SLOTS_FOR_A_SEQUENCE * sequences <= self.pool.size and available >= 2

    def allocate(self, tokens: HashedTokens, start: int) -> list[Piece]:
        table, pieces = self._tables.setdefault(tokens, _Table()), []
        self._rank_earlier(tokens, start)
        for tier, block, _ in self.needed(tokens, start):
            if tier:
                table.steps[0] = {start: self.pool.allocate()}
                pieces.append(Piece(tier, block, table.steps[0][start].id))
            else:
                table.position, table.current = start, self.pool.acquire(block)
        self.extend(tokens, len(tokens))
        return pieces

    def extend(self, tokens: HashedTokens, length: int, slack: int = 0) -> bool:
        """Any of a draft's tokens may be the last that is kept, so each needs a slot."""
        table = self._tables[tokens]
        drafted = max(0, length - slack - len(tokens) - (table.position in table.steps))
        missing = 1 + drafted - len(table.spares)
        if drafted:
            others = sum(max(0, len(other.unwritten) - 1) for other in self._tables.values() if other is not table)
            if others + drafted > self.pool.size // _DRAFT_SHARE:
                return False
        if missing > self.pool.available:
            return False
        table.spares += [self.pool.allocate() for _ in range(missing)]
        return True

    def commit(self, tokens: HashedTokens, length: int) -> None:
        table = self._tables[tokens]
        if length == table.position:  # Only other kinds of state had to come from a lower tier.
            return
        step = table.steps.pop(table.position)
        if table.current:
            self._release(tokens, table.current, table.position)
        for end, block in step.items():
            if end in tokens.resume_points and end <= length:
                self._name(tokens, block, end)
            if end != length:
                self._release(tokens, block, end)
        table.position, table.current = length, step[length]
        # The step behind this one was planned as if no drafted token were right, and the device has moved it on.
        if table.steps:
            start, later = table.steps.popitem()
            table.steps[length] = {end + length - start: block for end, block in later.items()}

    def _name(self, tokens: HashedTokens, block: Block, end: int) -> None:
        """It replaces an unused snapshot of the same tokens."""
        if tokens.cacheable and not block.tokens:
            index = (end - 1) // self._block_size
            self.pool.commit(block, tokens.scope, tokens.block_hash(index), tokens.block(index, end) + _END, None)

    def free(self, tokens: HashedTokens) -> None:
        table = self._tables.pop(tokens)
        for block in table.unwritten:
            self.pool.release(block)
        if table.current:
            self._name(tokens, table.current, table.position)
            self._release(tokens, table.current, table.position, wanted=True)
