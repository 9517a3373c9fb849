"""The engine's cache as a whole: a pool for each kind of layer, the tiers below them, and how long states are kept."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hotzone.kernels.spans import BLOCK_SIZE, LayerKind, Span
from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import HashedTokens
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.managers.attention import AttentionManager
from hotzone.server.cache.managers.base import CacheManager
from hotzone.server.cache.managers.recurrent import RecurrentManager
from hotzone.server.cache.tiers.tier import Tier
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.output.request_state import RequestState
from hotzone.server.engine.scheduling.scheduler import Scheduler

_MOVED_IN_A_STEP = 4
_RESTORED_IN_A_STEP = 16


class Occupancy(NamedTuple):
    """Of one tier, in blocks. A snapshot counts as a block."""

    total: int
    in_use: int
    cached: int
    hits: int
    """On the device, prompts of which some part was reused. Below it, blocks that were brought back."""
    evictions: int

    @classmethod
    def sum(cls, parts: Iterable["Occupancy"]) -> "Occupancy":
        return cls(*map(sum, zip(*parts, strict=True)))


class Holding(NamedTuple):
    in_use: int
    cached: int


class Store:
    def __init__(
        self, runner: ModelRunner, tiers: Mapping[LayerKind, Sequence[Tier]], token_budget: int, ttl: float | None
    ) -> None:
        self.managers: dict[LayerKind, Any] = {}
        for kind, memory in runner.pools.items():
            common = BlockPool(memory.shape[1]), BLOCK_SIZE, tiers[kind]
            if kind is LayerKind.RECURRENT:
                self.managers[kind] = RecurrentManager(*common)
            elif kind is LayerKind.WINDOW:
                self.managers[kind] = AttentionManager(*common, runner.model.config.window, max(2, token_budget))
            else:
                self.managers[kind] = AttentionManager(*common)
        self._managers: list[CacheManager[Any]] = list(self.managers.values())
        self._tiers = {tier: manager.tiers for manager in self._managers for tier in manager.tiers.tiers}
        self.cache = KVCache(self._managers, BLOCK_SIZE, runner.model.identity)
        self.ttl = ttl
        self.hits: Counter[str | None] = Counter()
        self._runner = runner

    @property
    def busy(self) -> bool:
        return any(tier.due for tier in self._tiers)

    def span(self, chain: HashedTokens, tokens: Sequence[int], start: int, outputs: int = 1) -> Span:
        """For a step that is about to run, and for which room has been made."""
        places = {kind: manager.place(chain, start, start + len(tokens)) for kind, manager in self.managers.items()}
        blocks, window_blocks = places.get(LayerKind.FULL, ()), places.get(LayerKind.WINDOW, ())
        return Span(tokens, start, blocks, outputs, window_blocks, places.get(LayerKind.RECURRENT, {}))

    def transfer(self, scheduler: Scheduler[RequestState]) -> bool:
        """The copies that fall between two steps. Returns whether any waiting generation got on."""
        for kind, manager in self.managers.items():
            if manager.copies:
                manager.tiers.before_writing([copy.target for copy in manager.copies])
                self._runner.copy_blocks(kind, manager.copies)
                manager.copies.clear()
            manager.tiers.move_some(_MOVED_IN_A_STEP)
        left = _RESTORED_IN_A_STEP
        for generation, restore in [(one, one.restore) for one in scheduler.running if one.restore]:
            while left and (arrived := restore.next_arrived()):
                (tier, _, target), arrive = arrived
                self._tiers[tier].before_writing([target])
                arrive(target)
                tier.hits[generation.chain.scope.api_key] += 1
                left -= 1
            if not restore.pieces:
                scheduler.restored(generation)
        return left < _RESTORED_IN_A_STEP

    def expire(self, used_before: float) -> None:
        for pool in [*(manager.pool for manager in self._managers), *(tier.pool for tier in self._tiers)]:
            pool.expire(used_before)

    def settle(self) -> None:
        for tier in self._tiers:
            tier.settle()

    def save(self) -> None:
        while self.busy:
            for manager in self._managers:
                manager.tiers.move_some(_RESTORED_IN_A_STEP)
            self.settle()
        self.settle()

    def occupancy(
        self, running: Sequence[RequestState], api_keys: Sequence[str | None] | None
    ) -> dict[str, dict[LayerKind, Occupancy]]:
        """By tier and kind, of these keys alone or of all."""

        def own(counts: Mapping[str | None, int]) -> int:
            return sum(count for key, count in counts.items() if api_keys is None or key in api_keys)

        def of(pool: BlockPool, in_use: int, hits: Counter[str | None]) -> Occupancy:
            cached = own({key: labels.total() for key, labels in pool.cached_by.items()})
            return Occupancy(pool.size, in_use, cached, own(hits), own(pool.evictions))

        running = [one for one in running if api_keys is None or one.chain.scope.api_key in api_keys]
        fetching = {(tier, block) for one in running if one.restore for tier, block, _ in one.restore.held}
        result: dict[str, dict[LayerKind, Occupancy]] = {"device": {}}
        for kind, manager in self.managers.items():
            hits = Counter() if result["device"] else self.hits  # a prompt counts once, with the first kind
            result["device"][kind] = of(manager.pool, _in_use(manager, running).total(), hits)
            for tier in manager.tiers.tiers:
                in_use = sum(source is tier for source, _ in fetching)
                result.setdefault(tier.name, {})[kind] = of(tier.pool, in_use, tier.hits)
        return result

    def holdings(self, running: Sequence[RequestState], api_key: str | None) -> dict[LayerKind, dict[str, Holding]]:
        """One key's part of the device, by kind and label."""
        running, result = [one for one in running if one.chain.scope.api_key == api_key], {}
        for kind, manager in self.managers.items():
            in_use, cached = _in_use(manager, running), manager.pool.cached_by[api_key]
            result[kind] = {label: Holding(in_use[label], cached[label]) for label in (*in_use, *cached)}
        return result


def _in_use(manager: CacheManager[Any], running: Sequence[RequestState]) -> Counter[str]:
    """By label. A block that several use counts for the oldest."""
    seen: set[int] = set()
    counts: Counter[str] = Counter()
    for generation in running:
        before = len(seen)
        seen.update(manager.held(generation.chain))
        counts[generation.chain.label] += len(seen) - before
    return counts
