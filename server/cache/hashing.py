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


def root_hash(model_identity: str, scope: Scope) -> bytes:
    """The parent of a sequence's first block. Stored blocks descend from it, so its form must never change."""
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
    """A sequence as the cache knows it: its token ids, their block hashes, and hints on what is worth keeping.

    `ids` may grow, but what is in it never changes.
    """

    def __init__(self, ids: Iterable[int], root: bytes, block_size: int, scope: Scope) -> None:
        self.ids = array("I", ids)
        self.scope = scope
        self.label = ""
        self.cacheable = True
        """False once its owner has cleared the cache. Its states are then never offered to others."""
        self.lifetimes: Mapping[int, int] = {}
        """By seconds: how many of the leading tokens are last in line for eviction for that long."""
        self.resume_points: set[int] = set()
        """Where later requests are expected to resume. Only there is a window or a recurrent state worth keeping."""
        self.forks: set[int] = set()
        """The resume points at which two sequences have parted."""
        self._block_size = block_size
        self._hashes = [root]

    def __len__(self) -> int:
        return len(self.ids)

    def fork_at(self, position: int) -> None:
        self.forks.add(position)
        self.resume_points.add(position)

    def block(self, index: int, limit: int) -> bytes:
        """The packed tokens of one block, as far as position `limit`."""
        return self.ids[index * self._block_size : min(limit, (index + 1) * self._block_size)].tobytes()

    def block_hash(self, blocks: int) -> bytes:
        """The hash of the first `blocks` full blocks together. For none, it is the root."""
        hashes = self._hashes
        while len(hashes) <= blocks:
            assert len(hashes) * self._block_size <= len(self), "only a full block has a hash"
            hashes.append(hashlib.sha256(hashes[-1] + self.block(len(hashes) - 1, len(self))).digest())
        return hashes[blocks]

    def shared_with(self, other: "HashedTokens") -> int:
        """How many leading tokens the two could share states for."""
        return common_tokens(self.ids.tobytes(), other.ids.tobytes()) if self.scope == other.scope else 0
