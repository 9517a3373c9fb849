"""The manager for recurrent layers, whose state can be resumed only where a snapshot of it was taken.

A step never changes a state: it reads one slot and writes others. So resuming copies nothing, a rejected draft
or a failed step leaves nothing to undo, and a snapshot is only a slot that is not given back.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from hotzone.server.cache.block_pool import Block
from hotzone.server.cache.hashing import TOKEN_BYTES, HashedTokens
from hotzone.server.cache.managers.base import CacheManager, Found
from hotzone.server.cache.tiers.tier import Piece

SLOTS_FOR_A_CHAIN = 3
"""The state that a step reads, the one that it writes, and one for the step that is launched behind it."""
_DRAFT_SHARE = 4  # drafts evict cached snapshots, so they get only one slot in this many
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
    def place(self, chain: HashedTokens, start: int, stop: int) -> dict[int, int]:
        """By position, the slot that a step over these positions reads, and those that it writes."""
        table = self._tables[chain]
        table.spares += table.steps.pop(start, {}).values()  # of a launch that failed
        step = {end: table.spares.pop() for end in range(max(start + 1, min(stop, len(chain))), stop + 1)}
        while table.spares:
            self.pool.release(table.spares.pop())
        for point in sorted(chain.resume_points - step.keys()):
            if start < point < stop and self.pool.available:
                step[point] = self.pool.allocate()
        source = table.current if start == table.position else table.steps[table.position][start]
        table.steps[start] = step
        slots = {end: block.number for end, block in step.items()}
        self.tiers.before_writing(slots.values())
        return slots | ({start: source.number} if source else {})

    def held(self, chain: HashedTokens) -> list[int]:
        table = self._tables[chain]
        return [block.number for block in (table.current, *table.unwritten) if block]

    def _serves(self, end: int, point: int) -> bool:
        return end == point

    def _snapshots(self, chain: HashedTokens, limit: int, below: bool) -> Iterator[Found]:
        """The latest first, and of equal ones that of the highest tier."""
        places = self._places(below)
        for index in reversed(range(-(-limit // self._block_size))):
            found = [
                Found(tier, block, index * self._block_size + len(block.tokens) // TOKEN_BYTES - 1)
                for tier, pool in places
                for block in pool.children(chain.key(index))
                if chain.block(index, limit).startswith(block.tokens[: -len(_END)])
            ]
            yield from sorted(found, key=lambda one: -one.end)

    def cached(self, chain: HashedTokens, limit: int) -> Iterator[Found]:
        return self._snapshots(chain, limit, False)

    def resumable(self, chain: HashedTokens, limit: int, *, below: bool = False) -> int:
        return next((found.end for found in self._snapshots(chain, limit, below)), 0)

    def needed(self, chain: HashedTokens, start: int) -> list[Found]:
        return [next(self._snapshots(chain, start, True))] if start else []

    def can_open(self, chain: HashedTokens, start: int) -> bool:
        return SLOTS_FOR_A_CHAIN * (len(self._tables) + 1) <= self.pool.size and self.pool.available >= 2

    def open(self, chain: HashedTokens, start: int) -> list[Piece]:
        table, pieces = self._tables.setdefault(chain, _Table()), []
        self._rank_earlier(chain, start)
        for tier, block, _ in self.needed(chain, start):
            if tier:
                table.steps[0] = {start: self.pool.allocate()}
                pieces.append(Piece(tier, block, table.steps[0][start].number))
            else:
                table.position, table.current = start, self.pool.acquire(block)
        self.extend(chain, len(chain))
        return pieces

    def extend(self, chain: HashedTokens, length: int) -> bool:
        """Any of a draft's tokens may be the last that is kept, so each needs a slot."""
        table = self._tables[chain]
        drafted = max(0, length - len(chain) - (table.position in table.steps))
        missing = 1 + drafted - len(table.spares)
        if drafted:
            others = sum(max(0, len(other.unwritten) - 1) for other in self._tables.values() if other is not table)
            if others + drafted > self.pool.size // _DRAFT_SHARE:
                return False
        if missing > self.pool.available:
            return False
        table.spares += [self.pool.allocate() for _ in range(missing)]
        return True

    def publish(self, chain: HashedTokens, length: int) -> None:
        table = self._tables[chain]
        if length == table.position:  # only other kinds of state had to come from a lower tier
            return
        step = table.steps.pop(table.position)
        if table.current:
            self._release(chain, table.current, table.position)
        for end, block in step.items():
            if end in chain.resume_points and end <= length:
                self._name(chain, block, end)
            if end != length:
                self._release(chain, block, end)
        table.position, table.current = length, step[length]

    def _name(self, chain: HashedTokens, block: Block, end: int) -> None:
        """It replaces an unused snapshot of the same tokens."""
        if chain not in self._cleared and not block.tokens:
            index = (end - 1) // self._block_size
            self.pool.publish(block, chain.scope, chain.key(index), chain.block(index, end) + _END, None)

    def close(self, chain: HashedTokens) -> None:
        table = self._tables.pop(chain)
        for block in table.unwritten:
            self.pool.release(block)
        if table.current:
            self._name(chain, table.current, table.position)
            self._release(chain, table.current, table.position, wanted=True)
        self._cleared.discard(chain)
