"""An agent's workloads through the real engine, with sampling, as a share of what the card can do."""

import json
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from statistics import median

from torch.nn import functional

from hotzone.kernels.spans import BLOCK_SIZE, Span, blocks_for
from hotzone.kernels.trials import Heads, attention_metadata
from hotzone.models.footprint import Footprint
from hotzone.server.cache.hashing import Scope
from hotzone.server.engine.messages import Abort, Add, Event, StepOutputs
from hotzone.server.engine.request import Finish, Request, Sampling
from hotzone.server.gpu_check.rig import Rig
from hotzone.server.gpu_check.shapes import MODELS, Work
from hotzone.server.gpu_check.step import Figure, Skipped
from hotzone.server.sizes import GIB
from hotzone.server.testing.driver import generate_together

SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95, ignore_eos=True)
"""What Qwen3's makers recommend."""
BATCHES, BATCH_PROMPT, BATCH_REPLY = (1, 16), 1024, 64
"""The workload that a peer runs too: this many requests at once, each with a cold prompt and a reply of that length."""

_REPLY, _SHORT, _PROMPT, _TOOL_RESULT = 128, 1024, 8192, 200
_RUNS = 3
_USUAL_MATMUL_SHARE = 0.5
_MOST_OF_TIME_LEFT = 1 / 3


def random_tokens(length: int, vocabulary: int, seed: object) -> list[int]:
    """With the same seed, a longer list goes on from a shorter one."""
    return random.Random(str(seed)).choices(range(vocabulary), k=length)


class Bench:
    """A loaded model, with the pool and the budgets that a server would choose."""

    def __init__(self, rig: Rig, model: str) -> None:
        started = time.perf_counter()
        self.rig, (self.shape, settings) = rig, MODELS[model].save(rig)
        self.core, self.runner, self.ready = rig.load(settings, rig.half)
        self.seconds_to_load = time.perf_counter() - started
        self.work, self._seeds = Work(self.runner.model.config), count()

    @classmethod
    def of(cls, rig: Rig, model: str) -> "Bench":
        rig.kept = rig.kept or cls(rig, model)
        return rig.kept

    def cold(self, length: int) -> list[int]:
        return random_tokens(length, self.ready.vocabulary, next(self._seeds))

    def conversation(self, length: int) -> list[int]:
        """The start of one long conversation, whose cached part all timings share. It is cached on return."""
        tokens, cache = random_tokens(length, self.ready.vocabulary, "conversation"), self.core.cache
        cached = cache.resumable(cache.hashed(tokens, Scope()), length)
        flops = self.work.prefill_flops(length) - self.work.prefill_flops(cached)
        seconds = flops / (_USUAL_MATMUL_SHARE * self.rig.machine.matmul)
        if seconds > _MOST_OF_TIME_LEFT * (self.rig.deadline - time.monotonic()):
            raise Skipped(f"its prompt would take about {seconds:.0f} s of the time that is left: raise --minutes")
        self.generate([tokens], 1)
        return tokens

    def require_room(self, lengths: Sequence[int]) -> None:
        """For sequences of these lengths at once, with their replies. It counts the first kind of layer's blocks."""
        lengths = [length + self.rig.scaled(_REPLY) for length in lengths]
        blocks = self.core.cache.managers[0].pool.size
        if max(lengths) >= self.ready.context or sum(blocks_for(length) + 1 for length in lengths) > blocks:
            raise Skipped(f"beside {self.shape}, the pool holds only {blocks * BLOCK_SIZE:,} tokens")

    def generate(self, prompts: Sequence[list[int]], tokens: int, scope: Scope | None = None) -> list[Finish]:
        requests = [Request(prompt, replace(SAMPLING, max_tokens=tokens), scope or Scope()) for prompt in prompts]
        return [output.finish for output in generate_together(self.core, requests) if output.finish]

    def seconds(self, prompts: Sequence[list[int]], tokens: int) -> float:
        """From their arrival to the last token."""
        started = time.perf_counter()
        self.generate(prompts, tokens)
        return time.perf_counter() - started

    def decode(self, name: str, prompts: Sequence[list[int]]) -> Iterator[Figure]:
        """The prompts are cached first, so that the streams start together."""
        tokens, runs = self.rig.scaled(_REPLY), []
        self.generate(prompts, self.rig.scaled(8))
        for _ in range(self.rig.scaled(_RUNS)):
            finishes = self.generate(prompts, tokens)
            runs.append(max(one.total_seconds for one in finishes) - min(one.first_token_seconds for one in finishes))
        step = median(runs) / (tokens - 1)
        read = self.work.decode_bytes([len(prompt) + tokens // 2 for prompt in prompts])
        share = read and read / step / self.rig.machine.bandwidth
        yield Figure(f"{self.shape}, {name}", len(prompts) / step, "tokens/s", share, "bandwidth")
        yield Figure("a step", 1000 * step, "ms")

    def prefill_figure(self, name: str, tokens: int, seconds: float) -> Figure:
        skips_layers = self.runner.model.shares_kv
        share = None if skips_layers else self.work.prefill_flops(tokens) / seconds / self.rig.machine.matmul
        return Figure(f"{self.shape}, {name}", tokens / seconds, "tokens/s", share, "matmul")


def start(rig: Rig, model: str) -> Iterator[Figure]:
    bench = Bench.of(rig, model)
    config, pool = bench.runner.model.config, sum(pool.nbytes for pool in bench.runner.pools.values())
    yield Figure(f"{bench.shape} in {bench.ready.dtype}, with its kernels' trials", bench.seconds_to_load, "s")
    yield Figure("context", bench.ready.context, "tokens")
    yield Figure("pool", pool / GIB, "GiB")
    if not rig.toy:
        rest = rig.machine.facts["memory"] - pool - Footprint.of(config).size(rig.half, config.scheme)
        yield Figure("neither weights nor pool", rest / GIB, "GiB")


def decode(rig: Rig, model: str, context: int) -> Iterator[Figure]:
    bench, context = Bench.of(rig, model), rig.scaled(context)
    bench.require_room([context])
    yield from bench.decode(f"one stream at {context:,}", [bench.conversation(context)])


def streams(rig: Rig, model: str) -> Iterator[Figure]:
    bench, lengths = Bench.of(rig, model), [rig.scaled(_SHORT)] * rig.scaled(16)
    bench.require_room(lengths)
    yield from bench.decode(f"{len(lengths)} streams at {lengths[0]:,}", [bench.cold(length) for length in lengths])


def long_among_short(rig: Rig, model: str) -> Iterator[Figure]:
    bench, long, lengths = Bench.of(rig, model), rig.scaled(100_000), [rig.scaled(_SHORT)] * rig.scaled(16)
    bench.require_room([long, *lengths])
    prompts = [bench.conversation(long), *map(bench.cold, lengths)]
    yield from bench.decode(f"one stream at {long:,} among {len(lengths)} at {lengths[0]:,}", prompts)


def prefill(rig: Rig, model: str) -> Iterator[Figure]:
    bench, length = Bench.of(rig, model), rig.scaled(_PROMPT)
    bench.require_room([length])
    seconds = median(bench.seconds([bench.cold(length)], 1) for _ in range(rig.scaled(_RUNS)))
    yield bench.prefill_figure(f"a prompt of {length:,}", length, seconds)


def warm_turn(rig: Rig, model: str) -> Iterator[Figure]:
    """A tool's result is added to a cached conversation."""
    bench, new = Bench.of(rig, model), rig.scaled(_TOOL_RESULT)
    tokens = bench.conversation(min(rig.scaled(32768), bench.ready.context // 2))
    seconds = median(bench.seconds([tokens + bench.cold(new)], 1) for _ in range(rig.scaled(5)))
    yield Figure(f"{bench.shape}, first token after {len(tokens):,} cached and {new} new", 1000 * seconds, "ms")


def prefill_beside_stream(rig: Rig, model: str) -> Iterator[Figure]:
    """A cold prompt arrives while one reply streams. Both suffer, and the scheduler decides how much each."""
    bench, length = Bench.of(rig, model), rig.scaled(_PROMPT)
    bench.require_room([length, 2 * rig.scaled(_SHORT)])
    runs = [_interrupt_stream(bench, length) for _ in range(rig.scaled(_RUNS))]
    seconds = median(times[-1] - times[0] for times in runs)
    gaps = [[later - earlier for earlier, later in pairwise(times)] for times in runs]
    yield bench.prefill_figure(f"a prompt of {length:,} beside a stream", length, seconds)
    yield Figure("the stream's usual gap", 1000 * median(map(median, gaps)), "ms")
    yield Figure("the stream's longest gap", 1000 * median(map(max, gaps)), "ms")


def _interrupt_stream(bench: Bench, length: int) -> list[float]:
    """When the prompt arrived, and when each step gave tokens from then until the prompt's own."""
    core, stream, prompt = bench.core, 0, 1
    answered: set[int] = set()

    def note(event: Event) -> None:
        for id, output in event.outputs if isinstance(event, StepOutputs) else ():
            if isinstance(output, Exception):
                raise output
            answered.add(id)

    def add(id: int, tokens: list[int], max_tokens: int | None) -> list[float]:
        times = [time.perf_counter()]
        core.commands.put(Add(id, Request(tokens, replace(SAMPLING, max_tokens=max_tokens)), arrived=0))
        while id not in answered:
            generated = core.counters.generated_tokens
            core.step()
            if core.counters.generated_tokens > generated:
                times.append(time.perf_counter())
        return times

    core.emit, tokens = note, bench.cold(length)
    add(stream, bench.cold(bench.rig.scaled(_SHORT)), None)
    times = add(prompt, tokens, 1)
    core.commands.put(Abort(stream))
    while core.step() or core.busy:
        pass
    return times


def batch(rig: Rig, model: str) -> Iterator[Figure]:
    bench, length, tokens = Bench.of(rig, model), rig.scaled(BATCH_PROMPT), rig.scaled(BATCH_REPLY)
    for size in (min(size, rig.scaled(size)) for size in BATCHES):
        bench.require_room([length] * size)
        seconds = min(bench.seconds([bench.cold(length) for _ in range(size)], tokens) for _ in range(2))
        yield Figure(f"{bench.shape}, {size} x ({length:,} in, {tokens} out)", size * tokens / seconds, "tokens/s")


def sample_session(rig: Rig, model: str) -> Iterator[Figure]:
    """The prompts of `hotzone replay`'s sample, which were tokenised beforehand. A toy keeps every 256th token."""
    bench, stride = Bench.of(rig, model), 256 if rig.toy else 1
    for mode, turns in json.loads(Path(__file__).with_name("sample_tokens.json").read_bytes()).items():
        tokens: list[int] = []
        finishes: list[Finish] = []
        for turn in turns:
            tokens = tokens[: turn["kept"]] + [token % bench.ready.vocabulary for token in turn["new"]]
            bench.require_room([len(tokens) // stride])
            finishes += bench.generate([tokens[::stride]], 1, Scope(mode))
        yield Figure(f"{mode}, computed", sum(one.prompt_tokens - one.reused_tokens for one in finishes), "tokens")
        yield Figure(f"{mode}, prefill on {bench.shape}", 1000 * sum(one.prefill_seconds for one in finishes), "ms")


def attention(rig: Rig) -> Iterator[Figure]:
    """The kernel alone, with the 8B shape's heads, over scattered blocks."""
    heads, new, context = (Heads(2, 1, 16), 64, 128) if rig.toy else (Heads(32, 8, 128), _PROMPT, 32768)
    kernels, blocks = rig.kernels(rig.half), random.sample(range(context // BLOCK_SIZE), context // BLOCK_SIZE)
    kv = kernels.zeros(len(blocks), heads.kv, 2, BLOCK_SIZE, heads.size).normal_()
    queries = kernels.zeros(new, heads.queries, heads.size).normal_()

    def seconds(span: Span) -> float:
        metadata = attention_metadata(kernels.tile_sizes(heads.shape), [span], kernels.device)
        return rig.seconds(lambda: kernels.attention(queries[: len(span.tokens)], kv, metadata, heads.size**-0.5))

    flat = queries.transpose(0, 1)[None].contiguous()
    unpaged = partial(functional.scaled_dot_product_attention, flat, flat, flat, is_causal=True)
    prefills = {
        "paged": seconds(Span([0] * new, 0, blocks[: blocks_for(new)])),
        "torch's, unpaged": rig.seconds(unpaged),
    }
    for name, taken in prefills.items():
        share = 2 * queries.numel() * new / taken / rig.machine.matmul
        yield Figure(f"prefill of {new:,}, {name}", 1000 * taken, "ms", share, "matmul")
    taken = seconds(Span([0], context - 1, blocks))
    yield Figure(f"decode at {context:,}", 1e6 * taken, "us", kv.nbytes / taken / rig.machine.bandwidth, "bandwidth")
