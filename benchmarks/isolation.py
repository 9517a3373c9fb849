"""What one client can do to the others, on the default model: python benchmarks/isolation.py [NAME ...]"""

import asyncio
import json
import random
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from statistics import median

import httpx
import servers
from workloads import CHAT

from hotzone.server.api.limits import MAX_BODY_BYTES
from hotzone.server.client import Remote
from hotzone.server.engine.settings import DEFAULT_MODEL

MEMORY_CAP = 3 * 10**9


def fresh(length: int) -> list[int]:
    return random.choices(range(100, 30_000), k=length)


async def first_token_seconds(remote: Remote, prompt: list[int]) -> float:
    timing = await remote.complete(prompt, 1)
    return timing.first_token - timing.sent


async def fairness(server: servers.Server, remote: Remote) -> bool:
    """A 1,500-token prompt, alone and among 8 clients that keep sending 450."""

    async def busy(tokens: int) -> None:
        while True:
            await remote.complete(fresh(450), tokens)

    ratios = []
    for tokens in (1, 16):
        alone = median([await first_token_seconds(remote, fresh(1500)) for _ in range(3)])
        clients = [asyncio.create_task(busy(tokens)) for _ in range(8)]
        await asyncio.sleep(3)
        ratios.append(max([await first_token_seconds(remote, fresh(1500)) for _ in range(2)]) / alone)
        for client in clients:
            client.cancel()
        await asyncio.sleep(1)
        print(f"fairness: {alone:.1f} s alone, and {ratios[-1]:.1f} times that among clients with replies of {tokens}")
    return max(ratios) <= 12


async def overtaking(server: servers.Server, remote: Remote) -> bool:
    """A warm turn beside a long cold prefill, and one token beside a request for 64 choices."""
    history = fresh(2000)
    await remote.complete(history, 1)
    alone = await first_token_seconds(remote, history + fresh(600))
    cold = asyncio.create_task(first_token_seconds(remote, fresh(16_000)))
    await asyncio.sleep(2)
    warm = await first_token_seconds(remote, history + fresh(600))
    print(f"overtaking: 600 new tokens take {alone:.1f} s alone, and {warm:.1f} s beside a {await cold:.0f} s prefill")

    body = {"prompt": fresh(50), "n": 64, "max_tokens": 2000, "ignore_eos": True, "temperature": 1}
    many = asyncio.create_task(remote.post("/v1/completions", body))
    await asyncio.sleep(3)
    single = await first_token_seconds(remote, fresh(8))
    many.cancel()
    print(f"overtaking: one token takes {single:.2f} s beside n=64")
    return warm < 3 * alone and single < 2


def tool_result(command: str, text: str) -> dict:
    call = {"id": "1", "function": {"name": "bash", "arguments": json.dumps({"command": command})}}
    return {
        "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}],
        "max_tokens": 1,
    }


def rows(size: int, indent: int | None = 2) -> str:
    first, row_bytes = random.randrange(10**8), 70 if indent else 50
    hosts = [{"id": n, "name": f"host{n}", "up": True} for n in range(first, first + size // row_bytes)]
    return json.dumps(hosts, indent=indent)


async def compression(server: servers.Server, remote: Remote) -> bool:
    """A stream, alone and beside three compressions of 1 MB each. They are only counted, so they cost no prefill."""
    arrivals: list[float] = []

    async def listen() -> None:
        body = {"prompt": "Once", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
        async for _ in remote.events("/v1/completions", body):
            arrivals.append(time.perf_counter())

    def pace(start: float) -> tuple[float, float]:
        times = [start, *(one for one in arrivals if one > start), time.perf_counter()]
        return (len(times) - 2) / (times[-1] - start), max(later - earlier for earlier, later in pairwise(times))

    log = "".join(f"12:{n % 60:02} worker {n * 7919 % 97} finished job {n} in time\n" for n in range(22_000))
    rounds = [[tool_result("curl api", rows(10**6)) for _ in range(3)] for _ in range(3)]
    rounds += [[tool_result("make", f"{n}\n{log}") for n in range(3)]]
    stream, passed = asyncio.create_task(listen()), True
    for bodies in rounds:
        await asyncio.sleep(1)
        start = time.perf_counter()
        await asyncio.sleep(3)
        (alone, _), start = pace(start), time.perf_counter()
        await asyncio.gather(*(remote.post("/context", body) for body in bodies))
        (beside, gap), seconds = pace(start), time.perf_counter() - start
        print(f"compression: for {seconds:.1f} s, {beside / alone:.0%} of the speed; longest gap {1000 * gap:.0f} ms")
        passed &= beside >= 0.4 * alone and gap <= 0.25
    stream.cancel()
    return passed


def largest_bodies() -> Iterator[tuple[str, dict]]:
    """For each way to be large: at the limit on bodies, and just under the limit on text."""
    for size in (MAX_BODY_BYTES - 1000, 19_900_000):
        texts = {"words": "some words here " * (size // 16), "newlines": "\n" * (size // 2), "one word": "a" * size}
        texts |= {"markers": "<|end_of_text|>" * (size // 15), "CJK and an emoji": "月曜" * (size // 6 - 9) + "😀"}
        texts["words and an emoji"] = texts["words"] + "😀"
        for name, text in texts.items():
            messages = [{"role": "user", "content": text}]
            yield f"{name}, {size >> 20} MiB", {"messages": messages}
            yield f"{name} as a prompt, {size >> 20} MiB", {"prompt": text, "return_token_strs": True}
            yield f"{name} as input, {size >> 20} MiB", {"input": text}
        results = {
            "JSON": ("curl api", rows(size * 3 // 4, None)),
            "short lines": ("cat a", "a\nb\nc\n" * (size // 60)),
        }
        for name, result in results.items():
            for mode in ("cache", "token"):
                yield f"{name} in {mode}, {size >> 20} MiB", tool_result(*result) | {"compression": mode}
    count = MAX_BODY_BYTES // 2 - 99
    for name, items in {"ids": [1] * count, "objects": [{}] * (count // 2), "a million ids": [1] * 1_900_000}.items():
        for field in ("prompt", "tokens", "messages", "input"):
            yield f"{name} in {field}", {field: items}
    yield "many messages", {"messages": [{"role": role, "content": "a"} for role in ["user", "assistant"] * 24_999]}


async def memory(server: servers.Server, remote: Remote) -> bool:
    """Every large body goes to each route that would read its field."""
    routes = {
        "messages": [CHAT, f"{CHAT}/render", "/context", "/tokenize", "/v1/messages", "/v1/messages/count_tokens"],
        "prompt": ["/v1/completions", "/tokenize"],
        "input": ["/v1/responses"],
        "tokens": ["/detokenize"],
    }
    peak, passed = 0, True

    async def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, server.memory)
            await asyncio.sleep(0.01)

    watcher = asyncio.create_task(watch())
    print(f"memory: {server.memory / 1e9:.2f} GB at rest")
    async with httpx.AsyncClient(
        base_url=server.url, timeout=600, headers={"content-type": "application/json"}
    ) as http:
        for name, body in largest_bodies():
            content = json.dumps(body | {"max_tokens": 1}, separators=(",", ":"), ensure_ascii=False).encode()
            peak, start, statuses = 0, time.perf_counter(), []
            for path in routes[next(iter(body))]:
                async with http.stream("POST", path, content=content) as response:
                    statuses.append(response.status_code)
                    async for _ in response.aiter_raw():
                        pass
            print(f"memory: {name}: {statuses}, {peak / 1e9:.2f} GB, {time.perf_counter() - start:.1f} s", flush=True)
            passed &= peak < MEMORY_CAP and set(statuses) <= {200, 400}
    watcher.cancel()
    return passed


async def main() -> int:
    failures = 0
    with (
        servers.hotzone(DEFAULT_MODEL, "--kv-cache-memory", "512MB", "--no-speculation") as server,
        server.awake() as remote,
    ):
        for trial in (fairness, overtaking, compression, memory):
            if trial.__name__ in (sys.argv[1:] or [trial.__name__]):
                failures += not await trial(server, remote)
    return failures


with suppress(KeyboardInterrupt):
    sys.exit(asyncio.run(main()))
