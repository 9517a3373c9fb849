"""Replay block traces of agent sessions through the production cache and scheduler.

    python benchmarks/traces.py FOLDER [POOL_BLOCKS ...]

FOLDER holds trace_*.json files of callanjfox/kv-cache-tester. They start 120 s apart, in name order.
"""

import json
import sys
from pathlib import Path

import numpy as np

from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.managers.attention import AttentionManager
from hotzone.server.engine.scheduling.scheduler import Scheduler
from hotzone.server.engine.scheduling.sequence import Sequence

BLOCK = 64


def read_prompts(folder: Path) -> list[list[int]]:
    """Each request's block ids, made distinct between files, in order of arrival."""
    arrivals = [
        (120 * number + request["t"], [number << 24 | block for block in request["hash_ids"]])
        for number, file in enumerate(sorted(folder.glob("trace_*.json")))
        for request in json.loads(file.read_bytes())["requests"]
        if request.get("hash_ids")
    ]
    return [blocks for _, blocks in sorted(arrivals, key=lambda arrival: arrival[0])]


def computed_tokens(prompts: list[list[int]], pool_blocks: int) -> tuple[int, int]:
    """Tokens that were not cached, and last tokens of wholly cached prompts, which are computed for their logits."""
    cache = KVCache([AttentionManager(BlockPool(pool_blocks), BLOCK)], BLOCK)
    scheduler: Scheduler[Sequence] = Scheduler(cache, token_budget=8192, max_running=1)
    computed = repeated = 0
    for blocks in prompts:
        sequence = Sequence(cache.hashed(np.repeat(blocks, BLOCK).tolist(), Scope()))
        repeated += cache.resumable(sequence.tokens, len(sequence.tokens)) == len(sequence.tokens)
        scheduler.add(sequence)
        while sequence.pending:
            tokens = scheduler.schedule()[sequence]
            scheduler.advance(sequence, tokens)
            computed += tokens
        scheduler.remove(sequence)
    return computed - repeated, repeated


if __name__ == "__main__":
    prompts = read_prompts(Path(sys.argv[1]))
    for size in map(int, sys.argv[2:] or ["4096", "8192", "16384", "32768", "131072"]):
        missed, repeated = computed_tokens(prompts, size)
        print(f"pool of {size:,} blocks: {missed / BLOCK:,.2f} blocks computed, and {repeated} last tokens")
