"""The cache as the scheduler sees it: every kind of layer state, kept in step."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hotzone.server.cache.hashing import HashedTokens, Scope, root_key
from hotzone.server.cache.managers.base import CacheManager
from hotzone.server.cache.tiers.tier import Piece


class Opening(NamedTuple):
    resident: int
    """The tokens that could be reused from the device alone."""
    start: int
    """Those that can once the pieces have arrived."""
    pieces: list[Piece]


class KVCache:
    def __init__(self, managers: Sequence[CacheManager[Any]], block_size: int, model_identity: str = "") -> None:
        self._managers = managers
        self._block_size = block_size
        self._model_identity = model_identity

    def chain(self, tokens: Iterable[int], scope: Scope) -> HashedTokens:
        return HashedTokens(tokens, root_key(self._model_identity, scope), self._block_size, scope)

    def resumable(self, chain: HashedTokens, limit: int, *, below: bool = False) -> int:
        """The longest prefix that every kind of layer can resume from. Asking changes nothing."""
        while True:
            lengths = {manager.resumable(chain, limit, below=below) for manager in self._managers}
            limit = min(lengths)
            if len(lengths) == 1:
                return limit

    def open(self, chain: HashedTokens, limit: int, seconds_per_token: float = math.inf) -> Opening | None:
        """Reuse at most `limit` tokens and reserve room to go on. None if there is no room."""
        resident = start = self.resumable(chain, limit)
        if not self._can_open(chain, resident):
            return None
        if any(manager.tiers.tiers for manager in self._managers):
            further = self.resumable(chain, limit, below=True)
            if further > resident and self._fetching_pays(chain, further, (further - resident) * seconds_per_token):
                start = further
        # Where this chain leaves one that was seen before, another may well leave it too.
        if len(self._managers) > 1 and (seen := max(one.resumable(chain, limit) for one in self._managers)) > start:
            chain.fork_at(seen)
        chain.resume_points.add(start)
        return Opening(resident, start, [piece for manager in self._managers for piece in manager.open(chain, start)])

    def _can_open(self, chain: HashedTokens, start: int) -> bool:
        return all(manager.can_open(chain, start) for manager in self._managers)

    def _fetching_pays(self, chain: HashedTokens, start: int, seconds_saved: float) -> bool:
        tiers = [found.tier for manager in self._managers for found in manager.needed(chain, start) if found.tier]
        if sum(tier.seconds_per_block for tier in tiers) <= seconds_saved:
            return self._can_open(chain, start)
        for tier in set(tiers):
            tier.timed(0)  # or one slow moment would rule it out for good
        return False

    def extend(self, chain: HashedTokens, length: int) -> bool:
        return all(manager.extend(chain, length) for manager in self._managers)

    def publish(self, chain: HashedTokens, length: int) -> None:
        for manager in self._managers:
            manager.publish(chain, length)

    def close(self, chain: HashedTokens) -> None:
        for manager in self._managers:
            manager.close(chain)

    def clear(self, api_key: str | None) -> None:
        for manager in self._managers:
            manager.clear(api_key)
