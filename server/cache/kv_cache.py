"""The cache as the scheduler sees it: every kind of layer's states, kept in step."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from hotzone.kernels.spans import Continuation, LayerKind, Span
from hotzone.server.cache.hashing import HashedTokens, Scope, root_hash
from hotzone.server.cache.managers.attention import AttentionManager
from hotzone.server.cache.managers.recurrent import RecurrentManager
from hotzone.server.cache.tiers.directory import CacheDirectory
from hotzone.server.cache.tiers.restore import Restore
from hotzone.server.cache.transfers import Copy, Load, Offloaded, Transfers

# Blocks move a few at a time, so that no stream waits for a whole conversation to be copied.
_OFFLOADS_IN_A_STEP = 4
_LOADS_IN_A_STEP = 16


class Allocation(NamedTuple):
    computed: int
    """The leading tokens whose states are on the device already."""
    restore: Restore | None
    """More of them that are on their way from lower tiers."""


class KVCache:
    """Prefix caching over paged pools. It holds block ids and never tensors, and only one thread may use it."""

    def __init__(
        self,
        managers: Sequence[AttentionManager | RecurrentManager],
        block_size: int,
        model_identity: str = "",
        directory: CacheDirectory | None = None,
    ) -> None:
        self.managers, self.block_size, self.directory = managers, block_size, directory
        self.tiers = [tier for manager in managers for tier in manager.lower.tiers]
        self.hits: Counter[str | None] = Counter()
        """By API key, the prompts of which some part was reused."""
        self._model_identity = model_identity
        self._by_kind = {manager.kind: manager for manager in managers}

    def hashed(self, ids: Iterable[int], scope: Scope) -> HashedTokens:
        return HashedTokens(ids, root_hash(self._model_identity, scope), self.block_size, scope)

    def resumable(self, tokens: HashedTokens, limit: int, *, below: bool = False) -> int:
        """The longest prefix that every kind of layer can resume from. Asking changes nothing."""
        while True:
            lengths = {manager.resumable(tokens, limit, below=below) for manager in self.managers}
            limit = min(lengths)
            if len(lengths) == 1:
                return limit

    def allocate(self, tokens: HashedTokens, limit: int, seconds_per_token: float = math.inf) -> Allocation | None:
        """Reuse at most `limit` tokens, and reserve room to go on. Returns None if there is no room.

        Lower tiers are used only if that is quicker than computing their tokens at `seconds_per_token`.
        """
        resident = start = self.resumable(tokens, limit)
        if not self._can_allocate(tokens, resident):
            return None
        if self.tiers:
            further = self.resumable(tokens, limit, below=True)
            if further > resident and self._loading_pays(tokens, further, (further - resident) * seconds_per_token):
                start = further
        # Where this sequence leaves one that was seen before, another may well leave it too.
        if len(self.managers) > 1 and (seen := max(one.resumable(tokens, limit) for one in self.managers)) > start:
            tokens.fork_at(seen)
        tokens.resume_points.add(start)
        pieces = [piece for manager in self.managers for piece in manager.allocate(tokens, start)]
        return Allocation(resident, Restore(pieces, start)) if pieces else Allocation(start, None)

    def would_fit(self, tokens: HashedTokens, limit: int, without: Collection[HashedTokens]) -> bool:
        """Whether `allocate` would find room if those running sequences were freed."""
        return self._can_allocate(tokens, self.resumable(tokens, limit), without)

    def _can_allocate(self, tokens: HashedTokens, start: int, without: Collection[HashedTokens] = ()) -> bool:
        return all(manager.can_allocate(tokens, start, without) for manager in self.managers)

    def _loading_pays(self, tokens: HashedTokens, start: int, seconds_saved: float) -> bool:
        tiers = [match.tier for manager in self.managers for match in manager.needed(tokens, start) if match.tier]
        if sum(tier.seconds_per_block for tier in tiers) <= seconds_saved:
            return self._can_allocate(tokens, start)
        for tier in set(tiers):
            tier.timed(0)  # Otherwise one slow moment would rule the tier out for good.
        return False

    def extend(self, tokens: HashedTokens, length: int, slack: int = 0) -> bool:
        return all(manager.extend(tokens, length, slack) for manager in self.managers)

    def span(
        self,
        tokens: HashedTokens,
        ids: Sequence[int],
        start: int,
        outputs: int = 1,
        follows: Continuation | None = None,
    ) -> Span:
        """Where the states of these tokens go, in a step that is about to run and for which room has been made."""
        span = Span(ids, start, outputs=outputs, follows=follows)
        for manager in self.managers:
            if isinstance(manager, RecurrentManager):
                follows = follows and follows._replace(states=manager.outcomes(tokens, start))
                span = span._replace(follows=follows, snapshots=manager.slots(tokens, start, span.stop))
            elif manager.kind is LayerKind.FULL:
                span = span._replace(block_table=manager.block_table(tokens, start, span.reach))
            else:
                span = span._replace(window_block_table=manager.block_table(tokens, start, span.reach))
        return span

    def commit(self, tokens: HashedTokens, length: int) -> None:
        for manager in self.managers:
            manager.commit(tokens, length)

    def free(self, tokens: HashedTokens) -> None:
        for manager in self.managers:
            manager.free(tokens)

    @property
    def has_offloads_due(self) -> bool:
        return any(tier.due for tier in self.tiers)

    def transfers(self, restores: Iterable[Restore]) -> Transfers:
        """What must be moved before the next step, once its spans are made. `finish_offloads` must follow."""
        copies: list[Copy] = []
        loads: list[Load] = []
        for restore in restores:
            loads += restore.take_arrived(_LOADS_IN_A_STEP - len(loads))
        for load in loads:
            self._by_kind[load.kind].lower.before_writing([load.target])
        for manager in self.managers:
            manager.lower.before_writing(manager.copies)
            manager.lower.offload_some(_OFFLOADS_IN_A_STEP)
            copies += [Copy(manager.kind, source, target) for target, source in manager.copies.items()]
            manager.copies.clear()
        return Transfers([offload for tier in self.tiers for offload in tier.offloads], copies, loads)

    def finish_offloads(self, offloaded: Offloaded) -> None:
        for tier in self.tiers:
            tier.finish_offloads(offloaded)

    def expire(self, used_before: float) -> None:
        for holder in (*self.managers, *self.tiers):
            holder.pool.expire(used_before)
        if self.directory:
            self.directory.expire(used_before)

    def clear(self, api_key: str | None) -> Future[None] | None:
        """Forget one key's states. With a cache directory, the future says when their files are gone."""
        for manager in self.managers:
            manager.clear(api_key)
        return self.directory.clear(api_key) if self.directory else None

    def close(self) -> None:
        if self.directory:
            self.directory.close()
