"""The checks that pass or fail."""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from hotzone.kernels import trials
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE
from hotzone.server.engine.loading import Loaded, load
from hotzone.server.engine.output.grammar import GrammarCompiler, Matcher
from hotzone.server.engine.request import Grammar, Logprob, Request, Sampling
from hotzone.server.engine.scheduling.costs import CostMeter
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.rig import Rig
from hotzone.server.gpu_check.shapes import MODELS
from hotzone.server.gpu_check.step import Check, Skipped
from hotzone.server.gpu_check.timing import SAMPLING, random_tokens
from hotzone.server.sizes import GIB
from hotzone.server.testing.driver import generate_together
from hotzone.server.testing.oracle import Oracle
from hotzone.server.testing.tiny_models import save_random_model, tiny_config

_FLOAT32_LIMIT = 1e-3
"""Of a log-probability's distance from transformers'."""
_ONE_HEAD = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
"""The interpreter is slow, so a toy's checks of the engine alone take the least model that will do."""


def kernel(
    rig: Rig, trial: Callable[..., Any], shape: object, batches: Mapping[str, trials.Sequences], *, float16: bool
) -> Iterator[Check]:
    """Against the reference. `float16` asks for what cards before Ampere run, whichever card this is."""
    if float16 and rig.half == torch.float16:
        raise Skipped("the other steps run in float16 on this card")
    dtype = torch.float16 if float16 else rig.half
    for label, batch in batches.items():
        for name, error in trials.errors(trial, rig.kernels(dtype), shape, batch).items():
            yield Check(f"{name}, {label}", error, trials.TOLERANCE[dtype])


def _tiny(rig: Rig, family: str, **changes: Any) -> EngineSettings:
    folder = save_random_model(rig.scratch / family, family, **changes)
    return EngineSettings(str(folder), kv_cache_memory=2**22, token_budget=48 if rig.toy else 256, max_running=8)


def _prompts(rig: Rig) -> list[list[int]]:
    """A stem, and forks of it in mid-block."""
    rng = random.Random(0)
    stem = rng.choices(range(256), k=70 if rig.toy else 700)
    return [stem, *(stem[:cut] + rng.choices(range(256), k=5) for cut in (len(stem) - 3, 20))]


def _replies(loaded: Loaded, prompts: list[list[int]], tokens: int, temperature: float = 1) -> list[list[Logprob]]:
    """Generated together, with equal seeds."""
    sampling = Sampling(max_tokens=tokens, temperature=temperature, seed=0, logprobs=5, ignore_eos=True)
    outputs = generate_together(loaded.core, [Request(prompt, sampling) for prompt in prompts])
    return [output.logprobs for output in outputs]


def _tokens(loaded: Loaded, requests: Sequence[Request]) -> list[list[int]]:
    return [output.tokens for output in generate_together(loaded.core, requests)]


def family(rig: Rig, name: str, *, thorough: bool) -> Iterator[Check]:
    """Against transformers, without graphs and with, so that each stands against the other too."""
    settings, prompts, tokens = _tiny(rig, name), _prompts(rig), 3 if rig.toy else 80
    oracle, replies = Oracle(settings.model), {}
    for graphs in (False, True)[: 1 + thorough]:
        loaded = rig.load(replace(settings, graphs=graphs, overlap=graphs), torch.float32)
        replies[graphs] = _replies(loaded, prompts, tokens)
        errors = torch.cat([oracle.errors(*pair) for pair in zip(prompts, replies[graphs], strict=True)])
        yield Check(f"float32 against transformers, graphs={graphs}", errors.max().item(), _FLOAT32_LIMIT)
    if not thorough:
        return
    seconds = [torch.tensor([reply[1].value for reply in replies[graphs]]) for graphs in (False, True)]
    yield Check("graphs against eager", (seconds[0] - seconds[1]).abs().max().item(), 1e-4)

    (reply,) = _replies(rig.load(replace(settings, graphs=not rig.toy), rig.half), prompts[:1], tokens)
    sequence, start = [*prompts[0], *(logprob.token for logprob in reply)], len(prompts[0])
    theirs = Oracle(settings.model, rig.half).distributions(sequence, start) - oracle.distributions(sequence, start)
    ours = oracle.errors(prompts[0], reply).mean().item()
    yield Check(f"{rig.half}, against twice transformers' error", ours, 2 * theirs.abs().mean().item())


def full_width(rig: Rig, model: str) -> Iterator[Check]:
    """A few layers of a model that is timed, against the reference kernels. It also compiles what the timing needs.

    The error is relative to how much the log-probabilities vary, so a kernel that gives nonsense scores about 1.
    """
    name, settings = MODELS[model].save(rig, **MODELS[model].few_layers)
    settings = replace(settings, kv_cache_memory=2**22 if rig.toy else GIB // 2, host_cache_memory=0)
    prompts = [random_tokens(rig.scaled(length), 256, length) for length in (3000, 700, 90, 20)]
    # At this temperature any token may come, and not only the few to which random weights give nearly everything.
    replies = _replies(rig.load(settings, rig.half), prompts, 3 if rig.toy else 24, temperature=100)
    rig.collect()
    reference = load(replace(settings, graphs=False, token_budget=256, max_running=4), Kernels(rig.device, rig.half))
    requests = [
        Request([*prompt, *(logprob.token for logprob in reply)], Sampling(max_tokens=1), score_from=len(prompt))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    scored = [output.prompt_logprobs for output in generate_together(reference.core, requests)]
    ours, expected = (torch.tensor([one.value for reply in side for one in reply]) for side in (replies, scored))
    yield Check(f"{name} against the reference kernels", ((ours - expected).abs().mean() / expected.std()).item(), 0.15)


class _NoThirdRepeat(Matcher):
    """Stands in for llguidance, which may not be installed. It allows no multiple of 3, and no token thrice running."""

    def __init__(self, vocabulary: int, reply: Sequence[int] = ()) -> None:
        self._vocabulary, self._reply = vocabulary, list(reply)

    def fork(self) -> Matcher:
        return _NoThirdRepeat(self._vocabulary, self._reply)

    def allowed(self) -> bytes:
        tokens = np.arange(math.ceil(self._vocabulary / 32) * 32)
        allowed = (tokens % 3 > 0) & (tokens < self._vocabulary)
        if len(self._reply) > 1 and self._reply[-1] == self._reply[-2]:
            allowed[self._reply[-1]] = False
        return np.packbits(allowed, bitorder="little").tobytes()

    def accept(self, token: int) -> None:
        self._reply.append(token)

    def undo(self, tokens: int) -> None:
        del self._reply[len(self._reply) - tokens :]

    @staticmethod
    def breaches(reply: Sequence[int]) -> int:
        return sum(token % 3 == 0 or list(reply[max(0, n - 2) : n]) == [token] * 2 for n, token in enumerate(reply))


def overlap(rig: Rig, name: str) -> Iterator[Check]:
    """Overlap, graphs and drafts together must give the very tokens that plain steps give."""
    settings, grammar = _tiny(rig, name, **(_ONE_HEAD if rig.toy else {})), Grammar("", frozenset([0]))
    plain = replace(SAMPLING, max_tokens=5 if rig.toy else 48, seed=0)
    penalised = replace(plain, presence_penalty=0.5, frequency_penalty=0.3, repetition_penalty=1.2)
    # A reply that can hardly leave two tokens is drafted from its prompt, and some of the guesses are wrong.
    prompt, repetitive, bias = _prompts(rig)[-1], [7] * 20 + [8, 7, 8, 8, 7, 7] * 2, {7: 100.0, 8: 99.0}
    cases = {
        "right drafts": Request([7] * 24, replace(plain, logit_bias={7: 100.0})),
        "plain sampling": Request(prompt, plain),
        "wrong drafts": Request(repetitive, replace(plain, logit_bias=bias)),
        "penalties": Request(prompt, penalised),
        "masks": Request(prompt, plain, grammar=grammar),
        "drafts with masks and penalties": Request(repetitive, replace(penalised, logit_bias=bias), grammar=grammar),
    }
    batches = {label: [request] for label, request in cases.items()} | {"all in one batch": list(cases.values())}
    if rig.toy:
        batches = {label: batches[label] for label in ("right drafts", "all in one batch")}
    with patch.object(GrammarCompiler, "_compile", return_value=_NoThirdRepeat(tiny_config(name).vocab_size)):
        slow = rig.load(replace(settings, overlap=False, graphs=False, speculation=False), torch.float32)
        fast = rig.load(replace(settings, overlap=True), torch.float32)
    with _waits_in_launches(rig, fast) as waits:
        for label, requests in batches.items():
            ours, expected = _tokens(fast, requests), _tokens(slow, requests)
            yield Check(f"replies that overlap changed, {label}", sum(map(list.__ne__, ours, expected)), 0)
    masked = [reply for reply, request in zip(ours, requests, strict=True) if request.grammar]
    yield Check("tokens that a mask forbade", sum(map(_NoThirdRepeat.breaches, masked)), 0)
    yield Check("no draft was ever accepted", not fast.core.counters.accepted_tokens, 0)
    if not rig.toy:
        yield Check(" ".join(["places where a launch waited for the card", *sorted(waits)]), len(waits), 0)


@contextmanager
def _waits_in_launches(rig: Rig, loaded: Loaded) -> Iterator[set[str]]:
    """A launch that waits gives right answers, but leaves the card idle until the host has caught up."""
    places: set[str] = set()
    launch = loaded.runner.launch

    def watched(*arguments: Any) -> object:
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return launch(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                waits = [one for one in caught if "called a synchronizing" in str(one.message)]
                places.update(f"{Path(one.filename).name}:{one.lineno}" for one in waits)

    with patch.object(loaded.runner, "launch", launch if rig.toy else watched):
        yield places


def sampling(rig: Rig) -> Iterator[Check]:
    """Against an engine on the CPU, which has torch's sampler. Rounding may move a rare draw to the next token."""
    settings = _tiny(rig, "qwen3", **(_ONE_HEAD if rig.toy else {"vocab_size": 5000}))
    ours = rig.load(replace(settings, graphs=not rig.toy), torch.float32)
    reference = load(settings, Kernels(torch.device("cpu"), torch.float32))
    cases = {
        "greedy": Sampling(temperature=0),
        "top-k and top-p": SAMPLING,
        "no filter": Sampling(),
        "top-p": Sampling(top_p=0.8),
        "a large top-k": Sampling(top_k=200, temperature=1.5),
        "min-p": Sampling(min_p=0.1),
        "penalties and a bias": Sampling(top_k=20, repetition_penalty=1.5, presence_penalty=2, logit_bias={5: 4.0}),
    }
    seeds = range(1 if rig.toy else 32)
    # Neighbours differ in their settings, so that every batch is mixed.
    requests = [
        Request(random_tokens(9, 256, seed), replace(case, max_tokens=3, seed=seed, ignore_eos=True))
        for seed in seeds
        for case in cases.values()
    ]
    differs = list(map(list.__ne__, _tokens(ours, requests), _tokens(reference, requests)))
    for number, label in enumerate(cases):
        yield Check(f"share of replies that differ, {label}", sum(differs[number :: len(cases)]) / len(seeds), 0.1)


def tiers(rig: Rig, name: str) -> Iterator[Check]:
    """Other prompts push one off the card and overwrite its blocks, and it comes back."""
    settings, prompt = _tiny(rig, name), _prompts(rig)[-1 if rig.toy else 0]
    for tier, (host, disk) in {"host": (2**26, None), "disk": (0, rig.scratch / "cache")}.items():
        loaded = rig.load(replace(settings, host_cache_memory=host, cache_dir=disk, graphs=not rig.toy), torch.float32)
        core, cache = loaded.core, loaded.core.cache
        _replies(loaded, [prompt], 1)
        others = 0 if rig.toy else cache.managers[0].pool.size * BLOCK_SIZE // len(prompt) + 1
        _replies(loaded, [random_tokens(len(prompt), 256, ("other", number)) for number in range(others)], 1)
        for manager in cache.managers:
            while manager.pool.cached:
                manager.pool.evict()
        _replies(loaded, [[1]], 1)
        # A tiny model computes a prompt faster than it loads one, so the engine must forget what it has measured.
        core.planner.meter, core.scheduler.seconds_per_token = CostMeter(), math.inf
        (reply,) = _replies(loaded, [prompt], rig.scaled(8))
        yield Check(f"nothing came back from the {tier} tier", not any(one.hits.total() for one in cache.tiers), 0)
        cache.close()
        error = Oracle(settings.model).errors(prompt, reply).max().item()
        yield Check(f"restored from the {tier} tier, against transformers", error, _FLOAT32_LIMIT)


def bytes_against_allocator(rig: Rig) -> Iterator[Check]:
    """What the engine reports for its pool, and for one cached prompt, is memory that really exists."""
    loaded = rig.load(replace(_tiny(rig, "qwen3", **(_ONE_HEAD if rig.toy else {})), graphs=False), rig.half)
    (pool,), (manager,) = loaded.runner.pools.values(), loaded.core.cache.managers
    block_bytes = loaded.ready.block_bytes[manager.kind]
    with torch.inference_mode():
        pool.zero_()  # Warming up has written to it.
    _replies(loaded, _prompts(rig)[:1], 1)
    written = pool.transpose(0, 1).flatten(1).any(dim=1).sum().item() * pool[:, 0].nbytes
    yield Check("cached bytes against blocks written", abs(manager.pool.cached * block_bytes - written), 0)

    allocated = pool.untyped_storage().nbytes()
    if not rig.toy:
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        pool.untyped_storage().resize_(0)
        allocated = before - torch.cuda.memory_stats()["requested_bytes.all.current"]
    yield Check("pool bytes against the allocator", abs(manager.pool.size * block_bytes - allocated), 0)
