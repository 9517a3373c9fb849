"""The engine's cache as a whole: a pool for each kind of layer, the tiers below them, and how long states are kept."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hotzone.kernels.batch import BLOCK_SIZE, Kind, Span
from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import Chain
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.managers.attention import AttentionKeeper
from hotzone.server.cache.managers.base import Keeper
from hotzone.server.cache.managers.recurrent import SnapshotKeeper
from hotzone.server.cache.tiers.tier import Tier
from hotzone.server.engine.execution.runner import Runner
from hotzone.server.engine.output.request_state import Generation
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
        self, runner: Runner, tiers: Mapping[Kind, Sequence[Tier]], token_budget: int, ttl: float | None
    ) -> None:
        self.keepers: dict[Kind, Any] = {}
        for kind, memory in runner.pools.items():
            common = BlockPool(memory.shape[1]), BLOCK_SIZE, tiers[kind]
            if kind is Kind.RECURRENT:
                self.keepers[kind] = SnapshotKeeper(*common)
            elif kind is Kind.WINDOW:
                self.keepers[kind] = AttentionKeeper(*common, runner.model.config.window, max(2, token_budget))
            else:
                self.keepers[kind] = AttentionKeeper(*common)
        self._keepers: list[Keeper[Any]] = list(self.keepers.values())
        self._tiers = {tier: keeper.tiers for keeper in self._keepers for tier in keeper.tiers.tiers}
        self.cache = KVCache(self._keepers, BLOCK_SIZE, runner.model.identity)
        self.ttl = ttl
        self.hits: Counter[str | None] = Counter()
        self._runner = runner

    @property
    def busy(self) -> bool:
        return any(tier.due for tier in self._tiers)

    def span(self, chain: Chain, tokens: Sequence[int], start: int, outputs: int = 1) -> Span:
        """For a step that is about to run, and for which room has been made."""
        places = {kind: keeper.place(chain, start, start + len(tokens)) for kind, keeper in self.keepers.items()}
        blocks, window_blocks = places.get(Kind.FULL, ()), places.get(Kind.WINDOW, ())
        return Span(tokens, start, blocks, outputs, window_blocks, places.get(Kind.RECURRENT, {}))

    def transfer(self, scheduler: Scheduler[Generation]) -> bool:
        """The copies that fall between two steps. Returns whether any waiting generation got on."""
        for kind, keeper in self.keepers.items():
            if keeper.copies:
                keeper.tiers.before_writing([copy.target for copy in keeper.copies])
                self._runner.copy_blocks(kind, keeper.copies)
                keeper.copies.clear()
            keeper.tiers.move_some(_MOVED_IN_A_STEP)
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
        for pool in [*(keeper.pool for keeper in self._keepers), *(tier.pool for tier in self._tiers)]:
            pool.expire(used_before)

    def settle(self) -> None:
        for tier in self._tiers:
            tier.settle()

    def save(self) -> None:
        while self.busy:
            for keeper in self._keepers:
                keeper.tiers.move_some(_RESTORED_IN_A_STEP)
            self.settle()
        self.settle()

    def occupancy(
        self, running: Sequence[Generation], api_keys: Sequence[str | None] | None
    ) -> dict[str, dict[Kind, Occupancy]]:
        """By tier and kind, of these keys alone or of all."""

        def own(counts: Mapping[str | None, int]) -> int:
            return sum(count for key, count in counts.items() if api_keys is None or key in api_keys)

        def of(pool: BlockPool, in_use: int, hits: Counter[str | None]) -> Occupancy:
            cached = own({key: labels.total() for key, labels in pool.cached_by.items()})
            return Occupancy(pool.size, in_use, cached, own(hits), own(pool.evictions))

        running = [one for one in running if api_keys is None or one.chain.scope.api_key in api_keys]
        fetching = {(tier, block) for one in running if one.restore for tier, block, _ in one.restore.held}
        result: dict[str, dict[Kind, Occupancy]] = {"device": {}}
        for kind, keeper in self.keepers.items():
            hits = Counter() if result["device"] else self.hits  # a prompt counts once, with the first kind
            result["device"][kind] = of(keeper.pool, _in_use(keeper, running).total(), hits)
            for tier in keeper.tiers.tiers:
                in_use = sum(source is tier for source, _ in fetching)
                result.setdefault(tier.name, {})[kind] = of(tier.pool, in_use, tier.hits)
        return result

    def holdings(self, running: Sequence[Generation], api_key: str | None) -> dict[Kind, dict[str, Holding]]:
        """One key's part of the device, by kind and label."""
        running, result = [one for one in running if one.chain.scope.api_key == api_key], {}
        for kind, keeper in self.keepers.items():
            in_use, cached = _in_use(keeper, running), keeper.pool.cached_by[api_key]
            result[kind] = {label: Holding(in_use[label], cached[label]) for label in (*in_use, *cached)}
        return result


def _in_use(keeper: Keeper[Any], running: Sequence[Generation]) -> Counter[str]:
    """By label. A block that several use counts for the oldest."""
    seen: set[int] = set()
    counts: Counter[str] = Counter()
    for generation in running:
        before = len(seen)
        seen.update(keeper.held(generation.chain))
        counts[generation.chain.label] += len(seen) - before
    return counts
