"""The blocks of one tier: which are free, which are in use, and what the written ones hold."""

import time
from bisect import bisect_left, insort
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from hotzone.server.cache.hashing import Scope, common_tokens

EXPENDABLE = -1
"""The lifetime of a block that is first in line for eviction, and that no lower tier takes."""
SHARED = "shared"
_by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Block:
    id: int
    ref_count: int = 0
    tokens: bytes = b""
    """The packed tokens whose states are written and committed."""
    parent: bytes = b""
    """The hash of everything before this block."""
    hash: bytes | None = None
    """Set once the block is full."""
    scope: Scope | None = None
    used_at: float = 0.0
    lifetime: int = 0
    """For this many seconds after each use, it is last in line for eviction."""
    at_fork: bool = False
    """It serves a place where two sequences have parted, so it is never expendable."""
    label: str | None = None
    """The label of the sequences that have used it, or SHARED if they had several."""

    @property
    def api_key(self) -> str | None:
        return self.scope.api_key if self.scope else None

    def belongs_to(self, api_key: str | None) -> bool:
        return self.scope is not None and self.scope.api_key == api_key


def _ignore(block: Block) -> None:
    pass


class BlockPool:
    """A block is free, in use, or cached: committed but unused, and so evicted when a free one is needed."""

    def __init__(self, size: int, clock: Callable[[], float] = time.time) -> None:
        self.size = size
        self.blocks: list[Block] = []
        """By id. Each is made when it is first needed: a tier may have room for millions."""
        self.evictions: Counter[str | None] = Counter()  # by API key
        self.cached_by: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
        """The blocks that are committed but unused, by API key and label."""
        self.on_evict: Callable[[Block], None] = _ignore
        self.on_forget: Callable[[Block], None] = _ignore
        self._clock = clock
        self._free: list[Block] = []
        # Committed but unused: for each lifetime, least recently used first.
        self._idle: dict[int, OrderedDict[Block, None]] = {0: OrderedDict()}
        self._by_hash: dict[bytes, Block] = {}
        self._children: dict[bytes, list[Block]] = {}  # by parent, sorted by tokens

    @property
    def available(self) -> int:
        return self.size - self.occupied + self.cached

    @property
    def occupied(self) -> int:
        """The blocks that are in use or cached."""
        return len(self.blocks) - len(self._free)

    @property
    def cached(self) -> int:
        return sum(map(len, self._idle.values()))

    def find(self, hash: bytes) -> Block | None:
        return self._by_hash.get(hash)

    def children(self, parent: bytes) -> list[Block]:
        return self._children.get(parent, [])

    def closest(self, parent: bytes, tokens: bytes) -> tuple[Block | None, int]:
        """The child of `parent` that starts with the most of `tokens`, and how many that is."""
        matches = [(block, common_tokens(block.tokens, tokens)) for block in self._neighbours(parent, tokens)]
        return max((match for match in matches if match[1]), key=lambda match: match[1], default=(None, 0))

    def _neighbours(self, parent: bytes, tokens: bytes) -> list[Block]:
        """In sorted order, the longest common prefix is with one of these."""
        children = self.children(parent)
        place = bisect_left(children, tokens, key=_by_tokens)
        return children[max(0, place - 1) : place + 1]

    def allocate(self) -> Block:
        if not self._free and len(self.blocks) < self.size:
            self.blocks.append(Block(len(self.blocks)))
            self._free.append(self.blocks[-1])
        elif not self._free:
            self.evict()
        block = self._free.pop()
        block.ref_count, block.lifetime, block.at_fork, block.label = 1, 0, False, None
        return block

    def next_to_evict(self) -> Block | None:
        now = self._clock()

        def place_in_line(block: Block) -> float:
            if block.lifetime == EXPENDABLE:
                return 0
            deadline = block.used_at + block.lifetime
            return deadline if deadline > now else block.used_at

        oldest = (next(iter(queue)) for _, queue in sorted(self._idle.items()) if queue)
        return min(oldest, key=place_in_line, default=None)

    def evict(self) -> None:
        victim = self.next_to_evict()
        assert victim, "every block is in use"
        self.evictions[victim.api_key] += 1
        self.on_evict(victim)
        self.forget(victim)

    def acquire(self, block: Block) -> Block:
        if not block.ref_count:
            self._leave_line(block)
            if block.lifetime and block.used_at + block.lifetime <= self._clock():
                block.lifetime = 0
        block.ref_count += 1
        return block

    def release(self, block: Block, used_at: float | None = None) -> None:
        block.ref_count -= 1
        block.used_at = self._clock() if used_at is None else used_at
        if block.ref_count:
            return
        if block.tokens:
            self._idle.setdefault(block.lifetime, OrderedDict())[block] = None
            self.cached_by[block.api_key][block.label or ""] += 1
        else:
            self._free.append(block)

    def _leave_line(self, block: Block) -> None:
        del self._idle[block.lifetime][block]
        counts, label = self.cached_by[block.api_key], block.label or ""
        counts[label] -= 1
        if not counts[label]:
            del counts[label]

    def commit(self, block: Block, scope: Scope | None, parent: bytes, tokens: bytes, hash: bytes | None) -> None:
        """Say what a block in use now holds. It replaces an unused block that holds only the start of that."""
        self.forget(block)
        for other in self._neighbours(parent, tokens):
            if not other.ref_count and tokens.startswith(other.tokens):
                block.at_fork |= other.at_fork
                self.forget(other)
        block.scope, block.parent, block.tokens, block.hash = scope, parent, tokens, hash
        insort(self._children.setdefault(parent, []), block, key=_by_tokens)
        if hash is not None:
            self._by_hash[hash] = block

    def forget(self, block: Block) -> None:
        """Take a block out of the cache. It is free at once, or when its last user releases it."""
        if not block.tokens:
            return
        self.on_forget(block)
        siblings = self._children[block.parent]
        del siblings[siblings.index(block, bisect_left(siblings, block.tokens, key=_by_tokens))]
        if not siblings:
            del self._children[block.parent]
        if block.hash is not None:
            del self._by_hash[block.hash]
        if not block.ref_count:
            self._leave_line(block)
            self._free.append(block)
        block.scope, block.parent, block.tokens, block.hash = None, b"", b"", None

    def clear(self, api_key: str | None) -> None:
        for block in self.blocks:
            if block.belongs_to(api_key):
                self.forget(block)

    def expire(self, used_before: float) -> None:
        for queue in self._idle.values():
            while queue and (oldest := next(iter(queue))).used_at < used_before:
                self.forget(oldest)
