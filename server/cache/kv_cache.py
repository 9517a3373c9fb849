"""The cache as the scheduler sees it: every kind of layer state, kept in step."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hotzone.server.cache.hashing import Chain, Scope, root_key
from hotzone.server.cache.managers.base import Keeper
from hotzone.server.cache.tiers.tier import Piece


class Opening(NamedTuple):
    resident: int
    """The tokens that could be reused from the device alone."""
    start: int
    """Those that can once the pieces have arrived."""
    pieces: list[Piece]


class KVCache:
    def __init__(self, keepers: Sequence[Keeper[Any]], block_size: int, model_identity: str = "") -> None:
        self._keepers = keepers
        self._block_size = block_size
        self._model_identity = model_identity

    def chain(self, tokens: Iterable[int], scope: Scope) -> Chain:
        return Chain(tokens, root_key(self._model_identity, scope), self._block_size, scope)

    def resumable(self, chain: Chain, limit: int, *, below: bool = False) -> int:
        """The longest prefix that every kind of layer can resume from. Asking changes nothing."""
        while True:
            lengths = {keeper.resumable(chain, limit, below=below) for keeper in self._keepers}
            limit = min(lengths)
            if len(lengths) == 1:
                return limit

    def open(self, chain: Chain, limit: int, seconds_per_token: float = math.inf) -> Opening | None:
        """Reuse at most `limit` tokens and reserve room to go on. None if there is no room."""
        resident = start = self.resumable(chain, limit)
        if not self._can_open(chain, resident):
            return None
        if any(keeper.tiers.tiers for keeper in self._keepers):
            further = self.resumable(chain, limit, below=True)
            if further > resident and self._fetching_pays(chain, further, (further - resident) * seconds_per_token):
                start = further
        # Where this chain leaves one that was seen before, another may well leave it too.
        if len(self._keepers) > 1 and (seen := max(one.resumable(chain, limit) for one in self._keepers)) > start:
            chain.fork_at(seen)
        chain.resume_points.add(start)
        return Opening(resident, start, [piece for keeper in self._keepers for piece in keeper.open(chain, start)])

    def _can_open(self, chain: Chain, start: int) -> bool:
        return all(keeper.can_open(chain, start) for keeper in self._keepers)

    def _fetching_pays(self, chain: Chain, start: int, seconds_saved: float) -> bool:
        tiers = [found.tier for keeper in self._keepers for found in keeper.needed(chain, start) if found.tier]
        if sum(tier.seconds_per_block for tier in tiers) <= seconds_saved:
            return self._can_open(chain, start)
        for tier in set(tiers):
            tier.timed(0)  # or one slow moment would rule it out for good
        return False

    def extend(self, chain: Chain, length: int) -> bool:
        return all(keeper.extend(chain, length) for keeper in self._keepers)

    def publish(self, chain: Chain, length: int) -> None:
        for keeper in self._keepers:
            keeper.publish(chain, length)

    def close(self, chain: Chain) -> None:
        for keeper in self._keepers:
            keeper.close(chain)

    def clear(self, api_key: str | None) -> None:
        for keeper in self._keepers:
            keeper.clear(api_key)
