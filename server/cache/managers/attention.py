"""The manager for attention layers, whether they see every earlier token or a window of them."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import TOKEN_BYTES, HashedTokens
from hotzone.server.cache.managers.base import CacheManager, Copy, Found
from hotzone.server.cache.tiers.tier import Piece, Tier

_ALL = sys.maxsize
_GONE = -1


@dataclass(slots=True)
class _Table:
    numbers: list[int]
    first: int
    """The blocks before this one have left the window."""
    scheduled: int
    """The tokens that steps have been given so far, with those of a step that has not finished."""
    published: int


class AttentionManager(CacheManager[_Table]):
    """Full blocks are shared. A block that is still being written has one user, and others copy it."""

    def __init__(
        self, pool: BlockPool, block_size: int, tiers: Sequence[Tier] = (), window: int = _ALL, step: int = _ALL
    ) -> None:
        """With a `window`, a chain holds only that and room for its next `step` tokens."""
        super().__init__(pool, block_size, tiers)
        self._window, self._step = window, step

    def place(self, chain: HashedTokens, start: int, stop: int) -> list[int]:
        """The chain's block numbers, for a step that writes these positions."""
        numbers = self._tables[chain].numbers
        self._tables[chain].scheduled = stop
        self.tiers.before_writing(numbers[start // self._block_size : self._blocks_for(stop)])
        return numbers

    def held(self, chain: HashedTokens) -> list[int]:
        table = self._tables[chain]
        return table.numbers[table.first :]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _oldest(self, position: int) -> int:
        """The first block that the token at `position` reads."""
        return max(0, position + 1 - self._window) // self._block_size

    def _serves(self, end: int, point: int) -> bool:
        return self._oldest(point) < self._blocks_for(end) <= self._blocks_for(point)

    def _find(self, chain: HashedTokens, index: int, limit: int, below: bool) -> Found | None:
        """The block that holds most of the chain's block `index`, from the highest tier that has it."""
        start = index * self._block_size
        if start + self._block_size <= limit and (block := self.pool.find(chain.key(index + 1))):
            return Found(None, block, start + self._block_size)
        best, tokens = None, chain.block(index, limit)
        for tier, pool in self._places(below):
            block, matched = pool.closest(chain.key(index), tokens)
            if block and (best is None or start + matched > best.end):
                best = Found(tier, block, start + matched)
        return best

    def cached(self, chain: HashedTokens, limit: int) -> Iterator[Found]:
        return filter(None, (self._find(chain, index, limit, False) for index in range(self._blocks_for(limit))))

    def resumable(self, chain: HashedTokens, limit: int, *, below: bool = False) -> int:
        longest = unbroken_from = 0
        for index in range(self._blocks_for(limit)):
            found = self._find(chain, index, limit, below)
            if found and self._oldest(found.end) >= unbroken_from:
                longest = found.end
            if not found or found.end % self._block_size:
                unbroken_from = index + 1
                if self._oldest(limit) < unbroken_from:
                    break
        return longest

    def needed(self, chain: HashedTokens, start: int) -> list[Found]:
        indices = range(self._oldest(start), self._blocks_for(start))
        return [found for index in indices if (found := self._find(chain, index, start, True))]

    def can_open(self, chain: HashedTokens, start: int) -> bool:
        already_held = sum(
            not tier and block.users > 0 and end % self._block_size == 0
            for tier, block, end in self.needed(chain, start)
        )
        wanted = self._blocks_for(min(len(chain), start + self._step)) - self._oldest(start)
        return wanted - already_held <= self.pool.available

    def open(self, chain: HashedTokens, start: int) -> list[Piece]:
        first, needed, pieces = self._oldest(start), self.needed(chain, start), []
        if first:
            self._rank_earlier(chain, first * self._block_size)
        # All that is here is taken before anything is allocated, which might evict it.
        taken = {
            block: self.pool.acquire(block)
            for tier, block, end in needed
            if not tier and self._may_take(block.users, len(block.tokens) // TOKEN_BYTES, end % self._block_size)
        }
        table = self._tables[chain] = _Table([_GONE] * first, first, start, start)
        for tier, block, end in needed:
            table.numbers.append((taken.get(block) or self.pool.allocate()).number)
            if tier:
                pieces.append(Piece(tier, block, table.numbers[-1]))
                table.published = min(table.published, (end - 1) // self._block_size * self._block_size)
            elif block not in taken:
                self.copies.append(Copy(block.number, table.numbers[-1]))
        self.extend(chain, len(chain))
        return pieces

    @staticmethod
    def _may_take(users: int, holds: int, next_place: int) -> bool:
        """A block that will not be written can be shared. Writing after an unused one's last token loses nothing."""
        return not next_place or (not users and holds == next_place)

    def extend(self, chain: HashedTokens, length: int) -> bool:
        table = self._tables[chain]
        missing = self._blocks_for(min(length, table.scheduled + self._step)) - len(table.numbers)
        if missing > self.pool.available:
            return False
        table.numbers += [self.pool.allocate().number for _ in range(missing)]
        return True

    def publish(self, chain: HashedTokens, length: int) -> None:
        table = self._tables[chain]
        if chain not in self._cleared:
            for index in range(max(table.first, table.published // self._block_size), self._blocks_for(length)):
                table.numbers[index] = self._publish_block(chain, index, table.numbers[index], length)
        table.published = length
        while table.first < self._oldest(length):
            number, table.numbers[table.first] = table.numbers[table.first], _GONE
            table.first += 1
            self._release(chain, self.pool.blocks[number], table.first * self._block_size)

    def _publish_block(self, chain: HashedTokens, index: int, number: int, length: int) -> int:
        block = self.pool.blocks[number]
        key = chain.key(index + 1) if (index + 1) * self._block_size <= length else None
        twin = self.pool.find(key) if key else None
        if twin is None:
            self.pool.publish(block, chain.scope, chain.key(index), chain.block(index, length), key)
        elif twin is not block:  # the same states were computed twice: keep one
            self.pool.acquire(twin)
            self.pool.forget(block)
            self.pool.release(block)
        return (twin or block).number

    def close(self, chain: HashedTokens) -> None:
        table = self._tables.pop(chain)
        self._cleared.discard(chain)
        # Tails first, so that they are evicted before the parents without which they are useless.
        for index in reversed(range(table.first, len(table.numbers))):
            self._release(chain, self.pool.blocks[table.numbers[index]], (index + 1) * self._block_size, wanted=True)
