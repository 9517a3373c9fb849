"""The body of `GET /cache`."""

from collections.abc import Sequence
from typing import Any

from hotzone.kernels.spans import BLOCK_SIZE
from hotzone.server.cache.occupancy import Occupancy
from hotzone.server.engine.engine import Engine

_STATES = "total", "in_use", "cached", "free"


def _amounts(pool: Occupancy, block_bytes: int) -> dict[str, dict[str, int]]:
    counts = pool.total, pool.in_use, pool.cached, pool.total - pool.in_use - pool.cached
    blocks = dict(zip(_STATES, counts, strict=True))
    return {"blocks": blocks, "bytes": {state: count * block_bytes for state, count in blocks.items()}}


def cache_state(engine: Engine, api_keys: Sequence[str | None] | None = None) -> dict[str, Any]:
    """To one key, what others hold looks free."""
    tiers = {}
    for name, kinds in engine.stats(api_keys).pools.items():
        pools = {kind: _amounts(pool, engine.info.block_bytes[kind]) for kind, pool in kinds.items()}
        sums = {
            unit: {state: sum(pool[unit][state] for pool in pools.values()) for state in _STATES}
            for unit in ("blocks", "bytes")
        }
        tier = Occupancy.sum(kinds.values())
        tiers[name] = sums | {"hits": tier.hits, "evictions": tier.evictions, "pools": pools}
    return {
        "device": engine.info.device,
        "block_size": BLOCK_SIZE,
        "block_bytes": next(iter(engine.info.block_bytes.values())),
        "tiers": tiers,
    }
