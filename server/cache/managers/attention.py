"""The cache manager for attention layers, whether they see every earlier token or a window of them."""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import TOKEN_BYTES, HashedTokens
from hotzone.server.cache.managers.base import CacheManager, Match
from hotzone.server.cache.tiers.restore import Piece
from hotzone.server.cache.tiers.tier import Tier

_ALL = sys.maxsize
_GONE = -1


@dataclass(slots=True)
class _Table:
    ids: list[int]
    first: int
    """The blocks before this one have left the window."""
    scheduled: int
    """The tokens that steps have been given so far, with those of a step that has not finished."""
    committed: int


class AttentionManager(CacheManager[_Table]):
    """Full blocks are shared. A block that is still being written has one user, and others copy it."""

    def __init__(
        self, pool: BlockPool, block_size: int, tiers: Sequence[Tier] = (), *, window: int = _ALL, step: int = _ALL
    ) -> None:
        """With a `window`, a sequence holds only that and room for its next `step` tokens."""
        super().__init__(LayerKind.FULL if window == _ALL else LayerKind.WINDOW, pool, block_size, tiers)
        self._window, self._step = window, step

    def block_table(self, tokens: HashedTokens, start: int, stop: int) -> list[int]:
        """The sequence's block ids, for a step that writes these positions."""
        ids = self._tables[tokens].ids
        self._tables[tokens].scheduled = stop
        self.lower.before_writing(ids[start // self._block_size : self._blocks_for(stop)])
        return ids

    def held(self, tokens: HashedTokens) -> list[int]:
        table = self._tables[tokens]
        return table.ids[table.first :]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _oldest(self, position: int) -> int:
        """The first block that the token at `position` reads."""
        return max(0, position + 1 - self._window) // self._block_size

    def _serves(self, end: int, point: int) -> bool:
        return self._oldest(point) < self._blocks_for(end) <= self._blocks_for(point)

    def _find(self, tokens: HashedTokens, index: int, limit: int, below: bool) -> Match | None:
        """The block that holds most of the sequence's block `index`, from the highest tier that has it."""
        start = index * self._block_size
        if start + self._block_size <= limit and (block := self.pool.find(tokens.block_hash(index + 1))):
            return Match(None, block, start + self._block_size)
        best, wanted = None, tokens.block(index, limit)
        for tier, pool in self._pools(below):
            block, matched = pool.closest(tokens.block_hash(index), wanted)
            if block and (best is None or start + matched > best.end):
                best = Match(tier, block, start + matched)
        return best

    def cached(self, tokens: HashedTokens, limit: int) -> Iterator[Match]:
        return filter(None, (self._find(tokens, index, limit, False) for index in range(self._blocks_for(limit))))

    def resumable(self, tokens: HashedTokens, limit: int, *, below: bool = False) -> int:
        longest = unbroken_from = 0
        for index in range(self._blocks_for(limit)):
            match = self._find(tokens, index, limit, below)
            if match and self._oldest(match.end) >= unbroken_from:
                longest = match.end
            if not match or match.end % self._block_size:
                unbroken_from = index + 1
                if self._oldest(limit) < unbroken_from:
                    break
        return longest

    def needed(self, tokens: HashedTokens, start: int) -> list[Match]:
        indices = range(self._oldest(start), self._blocks_for(start))
        return [match for index in indices if (match := self._find(tokens, index, start, True))]

    def can_allocate(self, tokens: HashedTokens, start: int, without: Collection[HashedTokens] = ()) -> bool:
        freed = self._held_only_by(without)
        already_held = sum(
            not tier and block.ref_count > 0 and block.id not in freed and end % self._block_size == 0
            for tier, block, end in self.needed(tokens, start)
        )
        wanted = self._blocks_for(min(len(tokens), start + self._step)) - self._oldest(start)
        return wanted - already_held <= self.pool.available + len(freed)

    def allocate(self, tokens: HashedTokens, start: int) -> list[Piece]:
        first, needed, pieces = self._oldest(start), self.needed(tokens, start), []
        if first:
            self._rank_earlier(tokens, first * self._block_size)
        # All that is here is taken before anything is allocated, which might evict it.
        taken = {
            block: self.pool.acquire(block)
            for tier, block, end in needed
            if not tier and self._may_take(block.ref_count, len(block.tokens) // TOKEN_BYTES, end % self._block_size)
        }
        table = self._tables[tokens] = _Table([_GONE] * first, first, start, start)
        for tier, block, end in needed:
            table.ids.append((taken.get(block) or self.pool.allocate()).id)
            if tier:
                pieces.append(Piece(tier, block, table.ids[-1]))
                table.committed = min(table.committed, (end - 1) // self._block_size * self._block_size)
            elif block not in taken:
                self.copies[table.ids[-1]] = block.id
        self.extend(tokens, len(tokens))
        return pieces

    @staticmethod
    def _may_take(ref_count: int, holds: int, next_place: int) -> bool:
        """A block that will not be written can be shared. Writing after an unused one's last token loses nothing."""
        return not next_place or (not ref_count and holds == next_place)

    def extend(self, tokens: HashedTokens, length: int, slack: int = 0) -> bool:
        table = self._tables[tokens]
        missing = self._blocks_for(min(length, table.scheduled + self._step)) - len(table.ids)
        if missing > self.pool.available:
            return False
        table.ids += [self.pool.allocate().id for _ in range(missing)]
        return True

    def commit(self, tokens: HashedTokens, length: int) -> None:
        table = self._tables[tokens]
        if tokens.cacheable:
            for index in range(max(table.first, table.committed // self._block_size), self._blocks_for(length)):
                table.ids[index] = self._commit_block(tokens, index, table.ids[index], length)
        table.committed = length
        while table.first < self._oldest(length):
            block_id, table.ids[table.first] = table.ids[table.first], _GONE
            table.first += 1
            self._release(tokens, self.pool.blocks[block_id], table.first * self._block_size)

    def _commit_block(self, tokens: HashedTokens, index: int, block_id: int, length: int) -> int:
        block = self.pool.blocks[block_id]
        block_hash = tokens.block_hash(index + 1) if (index + 1) * self._block_size <= length else None
        twin = self.pool.find(block_hash) if block_hash else None
        if twin is None:
            self.pool.commit(block, tokens.scope, tokens.block_hash(index), tokens.block(index, length), block_hash)
        elif twin is not block:  # The same states were computed twice, so only one copy is kept.
            self.pool.acquire(twin)
            self.pool.forget(block)
            self.pool.release(block)
        return (twin or block).id

    def free(self, tokens: HashedTokens) -> None:
        table = self._tables.pop(tokens)
        # Tails first, so that they are evicted before the parents without which they are useless.
        for index in reversed(range(table.first, len(table.ids))):
            self._release(tokens, self.pool.blocks[table.ids[index]], (index + 1) * self._block_size, wanted=True)
