"""The checks that pass or fail."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hotzone.kernels import trials
from hotzone.kernels.batch_builder import BatchBuilder
from hotzone.kernels.parameters import DeltaShape
from hotzone.kernels.spans import Span
from hotzone.kernels.trials import TOLERANCE, Heads
from hotzone.server.engine.loading import Loaded
from hotzone.server.engine.request import Logprob, Request, Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.rig import Rig
from hotzone.server.testing.driver import generate_together
from hotzone.server.testing.oracle import Oracle
from hotzone.server.testing.tiny_models import TINY_MODELS, save_random_model

_ONE_OF_EACH_KIND = "qwen3_5_moe_text", "gemma4_text"
"""Between them, they have every kind of layer."""


class Check(NamedTuple):
    name: str
    error: float
    limit: float


def kernels_against_reference(rig: Rig, scratch: Path) -> Iterator[Check]:
    cases: list[tuple[Any, Any]]
    if rig.toy:
        batches = [[(70, 1)], [(0, 45), (260, 7), (260, 1)]]
        cases = [
            (trials.by_token, 144),
            (trials.attention, Heads(6, 2, 24, normed=True)),
            (trials.attention, Heads(2, 1, 16, window=70)),
            (trials.recurrence, DeltaShape(1, 2, 24, 40, 4)),
        ]
    else:
        batches = [
            [(9000, 1)],
            [(3000, 1 + n % 9) for n in range(20)],
            [(37 * n, 1) for n in range(70)],
            [(0, 2500), (700, 1), (333, 3), (4100, 190)],
        ]
        heads = [Heads(15, 5, 64), Heads(32, 32, 64), Heads(28, 4, 128), Heads(32, 8, 128, normed=True)]
        heads += [Heads(16, 2, 256, True), Heads(8, 4, 256, True, window=1024), Heads(8, 1, 512, True)]
        cases = [(trials.by_token, 960), (trials.by_token, 4096), *((trials.attention, one) for one in heads)]
        cases += [(trials.recurrence, DeltaShape(16, values, 128, 128, 4)) for values in (16, 48)]
    for results, shape in cases:
        runs = [trials.errors(results, rig.kernels(rig.half), shape, batch) for batch in batches]
        for name in runs[0]:
            yield Check(f"{name}, {shape}", max(run[name] for run in runs), TOLERANCE[rig.half])


def _prompts(rig: Rig) -> list[list[int]]:
    """A stem, and forks of it in mid-block."""
    rng = random.Random(0)
    stem = rng.choices(range(256), k=70 if rig.toy else 700)
    return [stem, *(stem[:cut] + rng.choices(range(256), k=5) for cut in (len(stem) - 3, 20))]


def _replies(loaded: Loaded, prompts: list[list[int]], tokens: int) -> list[list[Logprob]]:
    """Generated together, with equal seeds."""
    sampling = Sampling(max_tokens=tokens, seed=0, logprobs=5, ignore_eos=True)
    outputs = generate_together(loaded.core, [Request(prompt, sampling) for prompt in prompts])
    return [output.logprobs for output in outputs]


def _saved(scratch: Path, family: str) -> Path:
    return scratch / family if (scratch / family).exists() else save_random_model(scratch / family, family)


def engine_against_transformers(rig: Rig, scratch: Path) -> Iterator[Check]:
    """Without graphs and with, so that each stands against the other too. A toy is too slow to do all for all."""
    prompts, tokens = _prompts(rig), 3 if rig.toy else 80
    for family in rig.families or TINY_MODELS:
        folder, thorough = _saved(scratch, family), not rig.toy or family == _ONE_OF_EACH_KIND[0]
        oracle, replies = Oracle(folder), {}
        settings = EngineSettings(
            str(folder), kv_cache_memory=2**22, token_budget=48 if rig.toy else 256, max_running=8
        )
        for graphs in (False, True)[: 1 + thorough]:
            loaded = rig.load(replace(settings, graphs=graphs, overlap=graphs), torch.float32)
            replies[graphs] = _replies(loaded, prompts, tokens)
            error = max(oracle.errors(*pair).max().item() for pair in zip(prompts, replies[graphs], strict=True))
            yield Check(f"{family} in float32 against transformers, graphs={graphs}", error, 1e-3)
        if not thorough:
            continue
        firsts = [torch.tensor([reply[1].value for reply in replies[graphs]]) for graphs in (False, True)]
        yield Check(f"{family}, graphs against eager", (firsts[0] - firsts[1]).abs().max().item(), 1e-4)

        (reply,) = _replies(rig.load(replace(settings, graphs=not rig.toy), rig.half), prompts[:1], tokens)
        sequence, start = [*prompts[0], *(logprob.token for logprob in reply)], len(prompts[0])
        theirs = Oracle(folder, rig.half).distributions(sequence, start) - oracle.distributions(sequence, start)
        ours = oracle.errors(prompts[0], reply).mean().item()
        yield Check(f"{family} in {rig.half}, against twice transformers' error", ours, 2 * theirs.abs().mean().item())


def bytes_against_allocator(rig: Rig, scratch: Path) -> Iterator[Check]:
    """What the engine reports for its pool, and for one cached prompt, is memory that really exists."""
    settings = EngineSettings(str(_saved(scratch, "qwen3")), kv_cache_memory=2**24, graphs=False)
    loaded = rig.load(settings, rig.half)
    (pool,), (manager,) = loaded.runner.pools.values(), loaded.core.cache.managers
    block_bytes = loaded.ready.block_bytes[manager.kind]
    _replies(loaded, _prompts(rig)[:1], 1)
    written = pool.transpose(0, 1).flatten(1).any(dim=1).sum().item() * pool[:, 0].nbytes
    yield Check("cached bytes against blocks written", abs(manager.pool.cached * block_bytes - written), 0)

    allocated = pool.untyped_storage().nbytes()
    if not rig.toy:
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        pool.untyped_storage().resize_(0)
        allocated = before - torch.cuda.memory_stats()["requested_bytes.all.current"]
    yield Check("pool bytes against the allocator", abs(manager.pool.size * block_bytes - allocated), 0)


def lower_tiers(rig: Rig, scratch: Path) -> Iterator[Check]:
    """A prompt is pushed off the device, and comes back."""
    prompt, tiers = _prompts(rig)[-1 if rig.toy else 0], {"host": (2**24, None), "disk": (0, scratch / "cache")}
    for family, (name, (host, disk)) in product(_ONE_OF_EACH_KIND[: 1 if rig.toy else None], tiers.items()):
        folder = _saved(scratch, family)
        settings = EngineSettings(str(folder), kv_cache_memory=2**22, host_cache_memory=host, cache_dir=disk)
        loaded = rig.load(replace(settings, graphs=False), torch.float32)
        cache = loaded.core.cache
        _replies(loaded, [prompt], 1)
        for manager in cache.managers:
            while manager.pool.cached:
                manager.pool.evict()
        _replies(loaded, [[1]], 1)
        (reply,) = _replies(loaded, [prompt], 1)
        restored = sum(tier.hits.total() for tier in cache.tiers)
        cache.close()
        error = Oracle(folder).errors(prompt, reply).max().item() if restored else 1
        yield Check(f"{family} restored from {name}, against transformers", error, 1e-3)


def forward_never_waits(rig: Rig, scratch: Path) -> Iterator[Check]:
    """A mixed step, which no graph covers, with torch set to raise at any wait for the device."""
    spans = [Span([1] * 90, 0, [0, 1], 1, [0, 1], {90: 0}), Span([1], 70, [2, 3], 1, [2, 3], {70: 1, 71: 2})]
    for family in () if rig.toy else _ONE_OF_EACH_KIND:
        settings = EngineSettings(str(_saved(scratch, family)), kv_cache_memory=2**22, graphs=False)
        (core, runner, _), waits = rig.load(settings, rig.half), 0
        core.warm_up()
        with torch.inference_mode():
            batch = BatchBuilder(spans, runner.model.tiling).batch(runner.device)
            torch.cuda.set_sync_debug_mode("error")
            try:
                runner.model.forward(batch, runner.caches)
            except RuntimeError:
                waits = 1
            finally:
                torch.cuda.set_sync_debug_mode("default")
        yield Check(f"{family}, waits for the device in a forward pass", waits, 0)


STEPS = (
    kernels_against_reference,
    engine_against_transformers,
    bytes_against_allocator,
    lower_tiers,
    forward_never_waits,
)
