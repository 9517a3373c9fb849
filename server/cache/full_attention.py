"""The keeper for layers that attend to every earlier token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hotzone.server.cache.chain import TOKEN_BYTES, Chain
from hotzone.server.cache.pool import Block, BlockPool


class Copy(NamedTuple):
    source: int
    target: int


@dataclass(slots=True)
class _Table:
    numbers: list[int]
    published: int
    """Tokens."""
    cleared: bool = False


class FullAttentionKeeper:
    """Full blocks are shared. A block that is still being written has one user, and others copy it."""

    def __init__(self, pool: BlockPool, block_size: int, on_release: Callable[[list[Block]], object] = len) -> None:
        self.pool = pool
        self._on_release = on_release
        self._block_size = block_size
        self._tables: dict[Chain, _Table] = {}
        self._copies: list[Copy] = []

    def block_numbers(self, chain: Chain) -> list[int]:
        return self._tables[chain].numbers

    def take_copies(self) -> list[Copy]:
        """Copies to make before the next step. Read every source first: one may have become a target since."""
        copies, self._copies = self._copies, []
        return copies

    def _match(self, chain: Chain, limit: int) -> tuple[list[Block], Block | None, int]:
        """The chain's cached full blocks, then the block that best continues them, and by how many tokens."""
        full: list[Block] = []
        while len(full) < limit // self._block_size and (block := self.pool.find(chain.key(len(full) + 1))):
            full.append(block)
        return full, *self.pool.closest(chain.key(len(full)), chain.block(len(full), limit))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def resumable(self, chain: Chain, limit: int) -> int:
        full, _, more = self._match(chain, limit)
        return len(full) * self._block_size + more

    def can_open(self, chain: Chain, start: int) -> bool:
        already_held = sum(block.users > 0 for block in self._match(chain, start)[0])
        return self._blocks_for(len(chain)) - already_held <= self.pool.available

    def open(self, chain: Chain, start: int) -> None:
        full, partial, matched = self._match(chain, start)
        numbers = [self.pool.acquire(block).number for block in full]
        if partial and not partial.users and len(partial.tokens) == matched * TOKEN_BYTES:
            numbers.append(self.pool.acquire(partial).number)  # writing after its last token loses nothing
        elif partial:
            numbers.append(self.pool.allocate().number)
            self._copies.append(Copy(partial.number, numbers[-1]))
        self._tables[chain] = _Table(numbers, start)
        self.extend(chain, len(chain))

    def extend(self, chain: Chain, length: int) -> bool:
        numbers = self._tables[chain].numbers
        missing = self._blocks_for(length) - len(numbers)
        if missing > self.pool.available:
            return False
        numbers += [self.pool.allocate().number for _ in range(missing)]
        return True

    def publish(self, chain: Chain, length: int) -> None:
        table = self._tables[chain]
        if table.cleared:
            return
        for index in range(table.published // self._block_size, self._blocks_for(length)):
            block = self.pool.blocks[table.numbers[index]]
            key = chain.key(index + 1) if (index + 1) * self._block_size <= length else None
            twin = self.pool.find(key) if key else None
            if twin is None:
                self.pool.publish(block, chain.scope, chain.key(index), chain.block(index, length), key)
            else:  # the same states were computed twice: keep one
                table.numbers[index] = self.pool.acquire(twin).number
                self.pool.forget(block)
                self.pool.release(block)
        table.published = length

    def close(self, chain: Chain) -> None:
        # Tails first, so that they are evicted before the parents without which they are useless.
        blocks = [self.pool.blocks[number] for number in reversed(self._tables.pop(chain).numbers)]
        for index, block in zip(reversed(range(len(blocks))), blocks, strict=True):
            marked = (seconds for seconds, tokens in chain.lifetimes.items() if tokens > index * self._block_size)
            block.lifetime = max([block.lifetime, *marked])
            self.pool.release(block)
        self._on_release(blocks)

    def clear(self, api_key: str | None) -> None:
        for chain, table in self._tables.items():
            table.cleared |= chain.scope.api_key == api_key
        self.pool.clear(api_key)
