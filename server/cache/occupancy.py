"""How full the cache is, and who holds it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import HashedTokens
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.managers.base import CacheManager
from hotzone.server.cache.tiers.restore import Restore


class Occupancy(NamedTuple):
    """The state of one pool, in blocks. A snapshot counts as a block."""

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
    """The blocks of one label."""

    in_use: int
    cached: int


def occupancy(
    cache: KVCache, running: Mapping[HashedTokens, Restore | None], api_keys: Collection[str | None] | None
) -> dict[str, dict[LayerKind, Occupancy]]:
    """By tier and kind of layer, for these keys alone or for all."""

    def own(counts: Mapping[str | None, int]) -> int:
        return sum(count for key, count in counts.items() if api_keys is None or key in api_keys)

    def of(pool: BlockPool, in_use: int, hits: Counter[str | None]) -> Occupancy:
        cached = own({key: labels.total() for key, labels in pool.cached_by.items()})
        return Occupancy(pool.size, in_use, cached, own(hits), own(pool.evictions))

    sequences = [tokens for tokens in running if api_keys is None or tokens.scope.api_key in api_keys]
    restores = filter(None, (running[tokens] for tokens in sequences))
    loading = Counter(tier for tier, _ in {piece[:2] for restore in restores for piece in restore.pieces})
    result: dict[str, dict[LayerKind, Occupancy]] = {"device": {}}
    for manager in cache.managers:
        hits = Counter() if result["device"] else cache.hits  # A prompt counts once, with the first kind.
        result["device"][manager.kind] = of(manager.pool, _in_use(manager, sequences).total(), hits)
        for tier in manager.lower.tiers:
            result.setdefault(tier.name, {})[manager.kind] = of(tier.pool, loading[tier], tier.hits)
    return result


def holdings(
    cache: KVCache, running: Iterable[HashedTokens], api_key: str | None
) -> dict[LayerKind, dict[str, Holding]]:
    """One key's part of the device, by kind of layer and by label."""
    sequences, result = [tokens for tokens in running if tokens.scope.api_key == api_key], {}
    for manager in cache.managers:
        in_use, cached = _in_use(manager, sequences), manager.pool.cached_by[api_key]
        result[manager.kind] = {label: Holding(in_use[label], cached[label]) for label in (*in_use, *cached)}
    return result


def _in_use(manager: CacheManager[Any], sequences: Sequence[HashedTokens]) -> Counter[str]:
    """By label. A block that several sequences use counts for the oldest."""
    seen: set[int] = set()
    counts: Counter[str] = Counter()
    for tokens in sequences:
        before = len(seen)
        seen.update(manager.held(tokens))
        counts[tokens.label] += len(seen) - before
    return counts
