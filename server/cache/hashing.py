"""A sequence's tokens, and the chain of hashes that names each of its blocks."""

import hashlib
from array import array
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

TOKEN_BYTES = array("I").itemsize


class Scope(NamedTuple):
    """Who may share states: only requests with the same API key and salt."""

    api_key: str | None = None
    """Any name for the key. It is written to the cache directory, so the server gives a digest."""
    salt: str | None = None


def root_key(model_identity: str, scope: Scope) -> bytes:
    digest = hashlib.sha256()
    for tag, value in ((b"M", model_identity), (b"K", scope.api_key), (b"S", scope.salt)):
        if value is not None:
            field = value.encode(errors="surrogatepass")
            digest.update(tag + len(field).to_bytes(8, "little") + field)
    return digest.digest()


def common_tokens(first: bytes, second: bytes) -> int:
    """The length of the common prefix of two runs of packed tokens."""
    length = min(len(first), len(second)) // TOKEN_BYTES
    if first == second:
        return length
    differing = np.flatnonzero(np.frombuffer(first, np.uint32, length) != np.frombuffer(second, np.uint32, length))
    return int(differing[0]) if len(differing) else length


class HashedTokens:
    """`tokens` may grow, but never changes."""

    def __init__(self, tokens: Iterable[int], root: bytes, block_size: int, scope: Scope) -> None:
        self.tokens = array("I", tokens)
        self.scope = scope
        self.label = ""
        self.lifetimes: Mapping[int, int] = {}
        """By seconds: how many of the leading tokens are last in line for eviction for that long."""
        self.resume_points: set[int] = set()
        """Where later requests are expected to resume. Only there is a window or a recurrent state worth keeping."""
        self.forks: set[int] = set()
        """Those of them where two chains have parted."""
        self._block_size = block_size
        self._keys = [root]

    def __len__(self) -> int:
        return len(self.tokens)

    def fork_at(self, position: int) -> None:
        self.forks.add(position)
        self.resume_points.add(position)

    def block(self, index: int, limit: int) -> bytes:
        """The packed tokens of one block, as far as position `limit`."""
        return self.tokens[index * self._block_size : min(limit, (index + 1) * self._block_size)].tobytes()

    def key(self, blocks: int) -> bytes:
        """The name of the first `blocks` full blocks together; of none, the root."""
        while len(self._keys) <= blocks:
            self._keys.append(hashlib.sha256(self._keys[-1] + self.block(len(self._keys) - 1, len(self))).digest())
        return self._keys[blocks]

    def shared_with(self, other: "HashedTokens") -> int:
        """How many leading tokens the two could share states for."""
        return common_tokens(self.tokens.tobytes(), other.tokens.tobytes()) if self.scope == other.scope else 0
