"""The checks that pass or fail."""

import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from hotzone.kernels.batch import Span
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Logprob, Request, Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.kernels import TOLERANCE, Heads, kernel_errors, paged_batch
from hotzone.server.gpu_check.oracle import TINY_MODELS, Oracle, save_random_model
from hotzone.server.gpu_check.rig import Rig


class Check(NamedTuple):
    name: str
    error: float
    limit: float


def kernels_against_reference(rig: Rig, scratch: Path) -> Iterator[Check]:
    if rig.toy:
        shapes, batches = [Heads(6, 2, 24, normed=True)], [[(70, 1)], [(0, 45), (260, 7), (260, 1)]]
    else:
        shapes = [Heads(15, 5, 64), Heads(32, 32, 64), Heads(28, 4, 128), Heads(32, 8, 128, normed=True)]
        batches = [
            [(9000, 1)],
            [(3000, 1 + n % 9) for n in range(20)],
            [(37 * n, 1) for n in range(70)],
            [(0, 2500), (700, 1), (333, 3), (4100, 190)],
        ]
    for heads in shapes:
        runs = [kernel_errors(rig.kernels(rig.half), heads, batch) for batch in batches]
        for name in runs[0]:
            yield Check(f"{name}, {heads}", max(run[name] for run in runs), TOLERANCE[rig.half])


def _prompts(rig: Rig) -> list[list[int]]:
    """A stem, and forks of it in mid-block."""
    rng = random.Random(0)
    stem = rng.choices(range(256), k=70 if rig.toy else 700)
    return [stem, *(stem[:cut] + rng.choices(range(256), k=5) for cut in (len(stem) - 3, 20))]


def _replies(engine: Engine, prompts: list[list[int]], tokens: int) -> list[list[Logprob]]:
    """Generated together, with equal seeds."""
    sampling = Sampling(max_tokens=tokens, seed=0, logprobs=5, ignore_eos=True)

    def reply(prompt: list[int]) -> list[Logprob]:
        return [logprob for output in engine.generate(Request(prompt, sampling)) for logprob in output.logprobs]

    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(reply, prompts))


def engine_against_transformers(rig: Rig, scratch: Path) -> Iterator[Check]:
    """With graphs and without, so that each stands against the other too."""
    prompts, tokens = _prompts(rig), 3 if rig.toy else 80
    for family in TINY_MODELS:
        folder = save_random_model(scratch / family, family)
        oracle = Oracle(folder)
        settings = EngineSettings(
            str(folder), kv_cache_memory=2**22, token_budget=48 if rig.toy else 256, max_running=8
        )
        replies = {}
        for graphs in (False, True):
            with rig.engine(replace(settings, graphs=graphs, overlap=graphs), torch.float32) as engine:
                replies[graphs] = _replies(engine, prompts, tokens)
            error = max(oracle.errors(*pair).max().item() for pair in zip(prompts, replies[graphs], strict=True))
            yield Check(f"{family} in float32 against transformers, graphs={graphs}", error, 1e-3)
        firsts = [torch.tensor([reply[1].value for reply in replies[graphs]]) for graphs in (False, True)]
        yield Check(f"{family}, graphs against eager", (firsts[0] - firsts[1]).abs().max().item(), 1e-4)

        with rig.engine(settings, rig.half) as engine:
            (reply,) = _replies(engine, prompts[:1], tokens)
        sequence, start = [*prompts[0], *(logprob.token for logprob in reply)], len(prompts[0])
        theirs = Oracle(folder, rig.half).distributions(sequence, start) - oracle.distributions(sequence, start)
        ours = oracle.errors(prompts[0], reply).mean().item()
        yield Check(f"{family} in {rig.half}, against twice transformers' error", ours, 2 * theirs.abs().mean().item())


def bytes_against_allocator(rig: Rig, scratch: Path) -> Iterator[Check]:
    """What the engine reports for its pool, and for one cached prompt, is memory that really exists."""
    settings = EngineSettings(str(save_random_model(scratch / "bytes", "qwen3")), graphs=False)
    with rig.engine(replace(settings, kv_cache_memory=2**24), rig.half) as engine:
        pool = engine.core.runner.pool
        with torch.inference_mode():
            pool.zero_()
        _replies(engine, _prompts(rig)[:1], 1)
        stats = engine.stats().tiers["device"]
        written = pool.transpose(0, 1).flatten(1).any(dim=1).sum().item() * pool[:, 0].nbytes
        yield Check("cached bytes against blocks written", abs(stats.cached * engine.block_bytes - written), 0)

        allocated = pool.untyped_storage().nbytes()
        if not rig.toy:
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            pool.untyped_storage().resize_(0)
            allocated = before - torch.cuda.memory_stats()["requested_bytes.all.current"]
        yield Check("pool bytes against the allocator", abs(stats.total * engine.block_bytes - allocated), 0)


def lower_tiers(rig: Rig, scratch: Path) -> Iterator[Check]:
    """A prompt is pushed out of a pool of a few blocks, and comes back."""
    folder, (prompt, *_) = scratch / "qwen3", _prompts(rig)
    settings = EngineSettings(str(folder), kv_cache_memory=2**16 * (len(prompt) // 64 + 1), graphs=False)
    tiers = {
        "host": replace(settings, host_cache_memory=2**24),
        "disk": replace(settings, host_cache_memory=0, cache_dir=scratch / "cache"),
    }
    for name, chosen in tiers.items():
        with rig.engine(chosen, torch.float32) as engine:
            _replies(engine, [prompt], 1)
            _replies(engine, [prompt[::-1]], 1)
            (reply,) = _replies(engine, [prompt], 1)
            restored = engine.stats().tiers[name].hits
        yield Check(
            f"restored from {name}, against transformers",
            Oracle(folder).errors(prompt, reply).max().item() if restored else 1,
            1e-3,
        )


def forward_never_waits(rig: Rig, scratch: Path) -> Iterator[Check]:
    """A mixed step, which no graph covers, with torch set to raise at any wait for the device."""
    if rig.toy:
        return
    with rig.engine(EngineSettings(str(scratch / "qwen3"), kv_cache_memory=2**22, graphs=False), rig.half) as engine:
        runner = engine.core.runner
        batch = paged_batch(runner.model.kernels, Heads(6, 2, 32), [Span([1] * 90, 0, [0, 1]), Span([1], 70, [2, 3])])
        waits = 0
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.inference_mode():
                runner.model.forward(batch, runner.pool.unbind())
        except RuntimeError:
            waits = 1
        finally:
            torch.cuda.set_sync_debug_mode("default")
        yield Check("waits for the device in a forward pass", waits, 0)


STEPS = (
    kernels_against_reference,
    engine_against_transformers,
    bytes_against_allocator,
    lower_tiers,
    forward_never_waits,
)
