"""The blocks of one pool: which are free, which are in use, and what the written ones hold."""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass
from operator import attrgetter

from hotzone.server.cache.chain import Scope, common_tokens

_by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Block:
    number: int
    users: int = 0
    tokens: bytes = b""
    """The packed tokens whose states are written and published."""
    parent: bytes = b""
    """The key of everything before this block."""
    key: bytes | None = None
    """Set once the block is full."""
    scope: Scope | None = None


class BlockPool:
    def __init__(self, size: int) -> None:
        self.blocks = [Block(number) for number in range(size)]
        self.evictions = 0
        self._free = self.blocks[::-1]
        self._idle: OrderedDict[Block, None] = OrderedDict()  # published but unused, least recently used first
        self._by_key: dict[bytes, Block] = {}
        self._children: dict[bytes, list[Block]] = {}  # by parent, sorted by tokens

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._idle)

    def find(self, key: bytes) -> Block | None:
        return self._by_key.get(key)

    def closest(self, parent: bytes, tokens: bytes) -> tuple[Block | None, int]:
        """The child of `parent` that starts with the most of `tokens`, and how many that is."""
        children = self._children.get(parent, [])
        place = bisect_left(children, tokens, key=_by_tokens)
        # In sorted order, the longest common prefix is with a neighbour.
        matches = [(block, common_tokens(block.tokens, tokens)) for block in children[max(0, place - 1) : place + 1]]
        return max((match for match in matches if match[1]), key=lambda match: match[1], default=(None, 0))

    def allocate(self) -> Block:
        if not self._free:
            self.forget(next(iter(self._idle)))
            self.evictions += 1
        return self.acquire(self._free.pop())

    def acquire(self, block: Block) -> Block:
        self._idle.pop(block, None)
        block.users += 1
        return block

    def release(self, block: Block) -> None:
        block.users -= 1
        if block.users:
            return
        if block.tokens:
            self._idle[block] = None
        else:
            self._free.append(block)

    def publish(self, block: Block, scope: Scope, parent: bytes, tokens: bytes, key: bytes | None) -> None:
        """Say what a block in use now holds. It replaces an unused block that holds only the start of that."""
        self.forget(block)
        siblings = self._children.get(parent, [])
        place = bisect_left(siblings, tokens, key=_by_tokens)
        for other in siblings[max(0, place - 1) : place + 1]:
            if not other.users and tokens.startswith(other.tokens):
                self.forget(other)
        block.scope, block.parent, block.tokens, block.key = scope, parent, tokens, key
        insort(self._children.setdefault(parent, []), block, key=_by_tokens)
        if key is not None:
            self._by_key[key] = block

    def forget(self, block: Block) -> None:
        """Unpublish a block. It is free at once, or when its last user releases it."""
        if not block.tokens:
            return
        siblings = self._children[block.parent]
        del siblings[siblings.index(block, bisect_left(siblings, block.tokens, key=_by_tokens))]
        if not siblings:
            del self._children[block.parent]
        if block.key is not None:
            del self._by_key[block.key]
        block.scope, block.parent, block.tokens, block.key = None, b"", b"", None
        if not block.users:
            del self._idle[block]
            self._free.append(block)
