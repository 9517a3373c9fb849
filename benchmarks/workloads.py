"""What `make bench` measures. Servers take turns within each workload, so that a noisy machine hits all alike."""

import asyncio
import json
import math
import random
import subprocess
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from servers import Server

from hotzone.server.client import Remote
from hotzone.server.measure.sessions import Session
from hotzone.server.measure.speed import Speed, measure, warm_up

CHAT = "/v1/chat/completions"


class Figure(NamedTuple):
    name: str
    unit: str
    ours: float
    theirs: float | None = None
    peer: str = "vLLM"

    @property
    def ratio(self) -> float:
        """Above 1 where hotzone is faster."""
        return self.ours / self.theirs if self.unit == "tokens/s" else self.theirs / self.ours


async def in_turn[T](servers: list[Server], runs: int, work: Callable[[Remote], Awaitable[T]]) -> list[list[T]]:
    results: list[list[T]] = [[] for _ in servers]
    for _ in range(runs):
        for server, own in zip(servers, results, strict=True):
            with server.awake() as target:
                await warm_up(target)
                own.append(await work(target))
    return results


async def speeds(ours: Server, theirs: Server, context: int, runs: int) -> list[Figure]:
    pair = list(map(Speed.median, await in_turn([ours, theirs], runs, lambda target: measure(target, context, 48, 8))))
    return [
        Figure(f"Prefill at {context:,}", "tokens/s", *(speed.prefill for speed in pair)),
        Figure(f"Decode at {context:,}, no drafting", "tokens/s", *(speed.decode for speed in pair)),
        Figure(f"8 streams sharing {context:,}", "tokens/s", *(speed.concurrent_decode for speed in pair)),
        Figure(f"First token, {context:,} cached", "ms", *(speed.cached_first_token_ms for speed in pair)),
    ]


async def play_sessions(
    steered: Mapping[str, Server], free: Mapping[str, Server], sessions: list[Session], lengths: list[int]
) -> tuple[dict[str, float], dict[str, float]]:
    """By the server's name, the seconds of prefill and of the whole.

    `steered` servers produce the recorded replies. `free` ones sample as many tokens at temperature 0.7.
    """
    whole, prefill, remaining = defaultdict(float), defaultdict(float), iter(lengths)
    for session in sessions:
        tools = {"tools": session.tools} if session.tools else {}
        for end in session.turns():
            body = {"messages": session.messages[:end], "max_tokens": next(remaining), "temperature": 0.7, **tools}
            for name, server in {**steered, **free}.items():
                # Told to make no calls, vLLM shows the tools to the model all the same, and streams without parsing.
                extra = {"tool_choice": "none"} if tools and name == "vLLM" else {}
                with server.awake() as target:
                    await target.model()
                    timing, _ = await target.generate(CHAT, body | extra | {"ignore_eos": name in free})
                    if name in free:  # untimed: it must not pay for a recorded reply that it did not write
                        recorded = {"messages": session.messages[: end + 1], "add_generation_prompt": False}
                        await target.post(CHAT, body | extra | recorded | {"max_tokens": 1})
                whole[name] += timing.last_token - timing.sent
                prefill[name] += timing.first_token - timing.sent
    return prefill, whole


async def whole_sessions(
    steered: Mapping[str, Server], free: Server, theirs: Server, sessions: list[Session], lengths: list[int]
) -> list[Figure]:
    prefill, whole = await play_sessions(steered, {"free": free, "vLLM": theirs}, sessions, lengths)
    return [
        Figure("Prefill of recorded sessions", "s", prefill["free"], prefill["vLLM"]),
        *(Figure(name, "s", whole[name], whole["vLLM"]) for name in steered),
        Figure("Whole sessions, freely sampled", "s", whole["free"], whole["vLLM"]),
    ]


async def rewrite(ours: Server, theirs: Server, runs: int) -> list[Figure]:
    """Each run has a file of its own, so that no earlier reply can be drafted from."""
    names = ["engine/scheduling/drafting.py", "inspect/recording.py", "cache/tiers/restore.py"]
    files = [(Path(__file__).parents[1] / "server" / name).read_text()[:1300].rpartition("\n")[0] for name in names]
    queue = iter(file for file in (files * runs)[:runs] for _ in range(2))

    async def work(target: Remote) -> float:
        file = next(queue)
        request = f"```python\n{file}\n```\nRewrite this whole file, with `Scope` renamed to `Tenant`."
        prompt = f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n```python\n"
        started = time.perf_counter()
        reply = await target.post(
            "/v1/completions", {"prompt": prompt, "temperature": 0, "max_tokens": 400, "stop": "```"}
        )
        seconds, lines = time.perf_counter() - started, reply["choices"][0]["text"].split("\n")
        if len(set(lines) & set(file.split("\n"))) < len(set(file.split("\n"))) / 2 or len(set(lines)) < len(lines) / 2:
            raise ValueError("the model did not rewrite the file, or it looped")
        return reply["usage"]["completion_tokens"] / seconds

    rates = await in_turn([ours, theirs], runs, work)
    return [Figure("Rewriting a file", "tokens/s", *map(median, rates), "vLLM, n-gram drafts")]


async def drafting_in_vain(drafting: Server, plain: Server) -> list[Figure]:
    async def work(target: Remote) -> float:
        noise = {"temperature": 50, "max_tokens": 40, "ignore_eos": True}
        timing, _ = await target.generate("/v1/completions", {"prompt": random.choices(range(49152), k=512), **noise})
        return (timing.generated - 1) / (timing.last_token - timing.first_token)

    rates = await in_turn([drafting, plain], 9, work)
    return [Figure("Decode where nothing matches", "tokens/s", *map(median, rates), "no drafting")]


async def responsiveness(server: Server, pool_bytes: int, weight_bytes: int) -> list[Figure]:
    with server.awake() as target:
        arrivals: list[float] = []

        async def listen() -> None:
            body = {"prompt": "Hello", "max_tokens": 4000, "ignore_eos": True, "stream": True}
            async for _ in target.events("/v1/completions", body):
                arrivals.append(time.perf_counter())

        stream = asyncio.create_task(listen())
        await asyncio.sleep(1)
        long = await target.complete(random.choices(range(100, 250), k=4096), 1)
        stream.cancel()
    pause = max(later - earlier for earlier, later in pairwise(arrivals)) / (long.first_token - long.sent)
    extra = server.memory - pool_bytes - weight_bytes
    return [
        Figure("A stream's longest pause during a 4k prefill", "% of it", 100 * pause),
        Figure("Memory beyond weights and pool", "MB", extra / 1e6),
    ]


async def int8(quantised: Server, plain: Server, llama: list[str | Path] | None, runs: int) -> list[Figure]:
    text = "\n".join(file.read_text() for file in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))[:7000]

    async def perplexity(target: Remote) -> float:
        reply = await target.post("/v1/completions", {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0})
        scores = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
        return math.exp(-sum(scores) / len(scores))

    ours, bf16 = map(Speed.median, await in_turn([quantised, plain], runs, lambda target: measure(target, 4096, 48, 1)))
    figures = [
        Figure("int8 decode at 4,096", "tokens/s", ours.decode, bf16.decode, "our bf16"),
        Figure(
            "int8 perplexity of this manual",
            "",
            *map(median, await in_turn([quantised, plain], 1, perplexity)),
            "our bf16",
        ),
    ]
    if llama:
        prefill, decode = json.loads(subprocess.check_output([*llama, "4096"]))
        figures.append(Figure("int8 prefill at 4,096", "tokens/s", ours.prefill, prefill, "llama.cpp Q8_0"))
        figures.append(Figure("int8 decode at 4,096", "tokens/s", ours.decode, decode, "llama.cpp Q8_0"))
    return figures
