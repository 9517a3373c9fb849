"""Trials of a real server that take too long for the tests: python benchmarks/trials.py [NAME ...]

`router` needs vllm-router on PATH.
"""

import asyncio
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from timeit import repeat

import httpx
import servers

from hotzone.compression.conversation import Message, ToolCall
from hotzone.compression.elisions.choice import Level
from hotzone.compression.folds.catalogue import FOLDS
from hotzone.compression.forms import Shown
from hotzone.compression.pipeline import Result, compress_result
from hotzone.compression.policy import Policy
from hotzone.models.loading.hub import locate
from hotzone.server.chat.reply.parsing import ReplyParser, Syntax
from hotzone.server.chat.reply.tool_formats import format_of
from hotzone.server.client import Remote
from hotzone.server.testing.oracle import Oracle
from hotzone.server.testing.tiny_models import save_random_model

FP32 = ("--dtype", "float32")


def started(stack: ExitStack, model: Path, *options: object) -> servers.Server:
    server = stack.enter_context(servers.hotzone(model, *FP32, *map(str, options)))
    os.killpg(server.process.pid, signal.SIGCONT)
    return server


async def restore(scratch: Path) -> bool:
    """A 4k conversation's next turn: cold, after eviction, and after a restart."""
    model, chat = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True), "/v1/chat/completions"
    words = random.Random(0).choices(["red", "tree", "river", "stone", "light", "small", "north"], k=4000)
    first = [{"role": "user", "content": " ".join(words)}]
    second = [*first, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Which word came first?"}]

    async def turn(server: servers.Server, messages: list[dict], salt: str) -> tuple[float, dict, list[float]]:
        remote = Remote(server.url, "model")
        body = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
        began = time.perf_counter()
        reply = await remote.post(chat, body | {"cache_salt": salt})
        scores = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
        return time.perf_counter() - began, reply["hotzone"], scores

    with ExitStack() as stack:
        options = ("--kv-cache-memory", "200MB", "--host-cache-memory", "1GB", "--cache-dir", scratch / "cache")
        server = started(stack, model, *options)
        await turn(server, first, "a")
        await turn(server, first, "b")
        cold, _, expected = await turn(server, second, "c")
        await asyncio.sleep(2)  # an agent runs a tool between turns, and meanwhile the disk catches up
        results = {"eviction": await turn(server, second, "a")}
        server.process.terminate()
        server.process.wait()
        results["a restart"] = await turn(started(stack, model, *options), second, "b")
    passed = True
    for name, (seconds, report, scores) in results.items():
        share = min(report["reused_tokens"], report["hot_tokens"]) / report["hot_tokens"]
        error = max(abs(a - b) for a, b in zip(scores, expected, strict=True))
        print(
            f"after {name}: {share:.1%} reused, log-probabilities within {error:.1g}, {cold / seconds:.0f} times sooner"
        )
        passed &= share >= 0.95 and error < 1e-3 and cold > 10 * seconds
    return passed


async def kills(scratch: Path) -> bool:
    """SIGKILL at 20 random moments under load. Every answer is checked against transformers."""
    model = save_random_model(scratch / "model", "llama", hidden_size=384, intermediate_size=2048)
    oracle, rng, answers, hits = Oracle(model), random.Random(0), [], 0
    stems = [rng.choices(range(256), k=500) for _ in range(12)]

    async def load(remote: Remote) -> None:
        with suppress(ConnectionError):
            while True:
                prompt = rng.choice(stems)[: rng.randrange(100, 500)] + rng.choices(range(256), k=40)
                reply = await remote.post(
                    "/v1/completions", {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0}
                )
                answers.append((prompt, reply["choices"][0]["logprobs"]["token_logprobs"][0]))

    for _ in range(20):
        with ExitStack() as stack:
            server = started(stack, model, "--kv-cache-memory", "3MB", "--cache-dir", scratch / "cache")
            clients = [asyncio.create_task(load(Remote(server.url, "model"))) for _ in range(4)]
            await asyncio.sleep(0.3)
            hits += httpx.get(f"{server.url}/cache").json()["tiers"]["disk"]["hits"]
            await asyncio.sleep(rng.random())
        await asyncio.gather(*clients)
    wrong = sum(abs(oracle.distributions([*prompt, 0], len(prompt)).max() - score) > 1e-3 for prompt, score in answers)
    print(f"20 kills: {len(answers)} answers, {wrong} wrong; at least {hits} blocks came back from disk")
    return hits > 0 and not wrong


async def soak(scratch: Path) -> bool:
    """2,000 requests from 32 clients in all three dialects, some of which leave or read slowly, on a tiny pool."""
    model, rng, outcomes, memory = save_random_model(scratch / "model", "qwen3"), random.Random(0), Counter(), []
    remaining = iter(range(2000))

    async def client(http: httpx.AsyncClient) -> None:
        messages: list[dict] = []
        for number in remaining:
            messages = messages if len(json.dumps(messages)) < 600 and rng.random() < 0.8 else []
            messages = [*messages, {"role": "user", "content": "".join(rng.choices("ab c", k=rng.randrange(1, 150)))}]
            path = rng.choice(["/v1/chat/completions", "/v1/messages", "/v1/responses"])
            limit, manner = rng.randrange(1, 60), rng.choice(["whole", "stream", "stream", "leave", "slow"])
            body = {"messages": messages, "input": messages, "max_tokens": limit, "max_output_tokens": limit}
            async with http.stream("POST", path, json=body | {"stream": manner != "whole"}) as response:
                outcomes[response.status_code] += 1
                async for data in response.aiter_bytes():
                    outcomes["errors in streams"] += b"server_error" in data or b"api_error" in data
                    if manner == "leave":
                        break
                    await asyncio.sleep(0.05 * (manner == "slow"))
            messages.append({"role": "assistant", "content": "Fine."})
            if number % 200 == 199:
                memory.append(server.memory >> 20)

    with ExitStack() as stack:
        tiers = ("--host-cache-memory", "2MB", "--cache-dir", scratch / "cache", "--disk-cache-size", "8MB")
        server = started(stack, model, "--kv-cache-memory", "2MB", *tiers)
        async with httpx.AsyncClient(base_url=server.url, timeout=60) as http:
            await asyncio.gather(*(client(http) for _ in range(32)))
            await asyncio.sleep(1)
            held = sum(tier["blocks"]["in_use"] for tier in (await http.get("/cache")).json()["tiers"].values())
    print(f"soak: {dict(outcomes)}, {held} blocks in use at the end, MiB every 200 requests: {memory}")
    return +outcomes == {200: 2000} and not held and memory[-1] < 1.05 * memory[2]


async def router(scratch: Path) -> bool:
    """Eight conversations through two replicas, one of which is then killed."""
    model, reports = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True), []
    with ExitStack() as stack:
        replicas = [started(stack, model, "--kv-cache-memory", "200MB") for _ in range(2)]
        ports = []
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                ports.append(str(probe.getsockname()[1]))
        command = ["vllm-router", "--policy", "consistent_hash", "--host", "127.0.0.1", "--port", ports[0]]
        command += ["--cb-failure-threshold", "2"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", ports[1], "--worker-urls"]
        process = subprocess.Popen(command + [replica.url for replica in replicas], stdout=subprocess.DEVNULL)
        stack.callback(process.kill)
        http = httpx.Client(
            base_url=f"http://127.0.0.1:{ports[0]}", timeout=60, transport=httpx.HTTPTransport(retries=8)
        )
        conversations: list[list[dict]] = [[] for _ in range(8)]
        for turn in range(6):
            if turn == 4:
                worked = [httpx.get(f"{one.url}/cache").json()["tiers"]["device"]["hits"] for one in replicas]
                replicas[0].process.kill()
            for number, messages in enumerate(conversations):
                messages.append({"role": "user", "content": f"Conversation {number}, turn {turn}."})
                body = {"model": "model", "messages": messages, "max_tokens": 5}
                reply = (
                    http.post("/v1/chat/completions", json=body, headers={"X-Session-ID": f"s{number}"})
                    .raise_for_status()
                    .json()
                )
                messages.append(reply["choices"][0]["message"])
                reports += [reply["hotzone"]] * (turn not in (0, 4))
    kept = sum(min(r["reused_tokens"], r["hot_tokens"]) for r in reports) / sum(r["hot_tokens"] for r in reports)
    print(f"router: hits on each replica {worked}, hot zone {kept:.1%}, and all 8 conversations went on after the kill")
    return min(worked) > 0 and kept == 1


async def growth(scratch: Path) -> bool:
    """Random patterns, repeated, through every compressor and reply parser. Time must grow with the text."""
    pieces = [
        "\n",
        "\n",
        " ",
        "\t",
        "\r",
        *'{}[]",:\\/|(',
        '{"a": 1}',
        "12\t",
        "src/a.py",
        "a.py:3:",
        "a long line",
        "def f():",
    ]
    pieces += [
        "<tool_call>",
        "<function=f>",
        "<parameter=a>",
        '{"name": "f", "arguments": ',
        "[TOOL_CALLS]",
        "<|tool_call>call:f",
    ]

    def compressing(command: str, level: Level, text: str) -> None:
        call, shown = ToolCall("", "bash", json.dumps({"command": command})), Shown()
        shown.add(Message.of("tool", text), call, None)
        assert not compress_result(Result(text, call, level, 2, shown.sources), Policy(added=FOLDS), len).failed

    def parsing(sign: str, text: str) -> None:
        parser = ReplyParser(Syntax((), None, False, format_of(sign), {}))
        for start in range(0, len(text), 5):
            parser.feed(text[start : start + 5])

    commands = ["cat -n a.py", "grep --color x a.py", "ls -R", "curl api", "make"]
    works = [partial(compressing, command, level) for command in commands for level in (Level.FOLDED, Level.STALE)]
    signs = ["<function=", "<|tool_call>call:", "[ARGS]", "[TOOL_CALLS]", '<tool_call>\n{"', '"parameters": {']
    works += [partial(parsing, sign) for sign in signs]
    rng, worst = random.Random(0), (0.0, "")
    for _ in range(60):
        head, unit = ("".join(rng.choices(pieces, k=rng.randrange(1, 6))) for _ in range(2))
        for work in works:
            small, large = (
                min(repeat(partial(work, head + unit * (size // len(unit))), number=1, repeat=2))
                for size in (4000, 32000)
            )
            worst = max(worst, (large / max(small, 0.001), f"{work.args} on {head!r} + {unit!r}"))
    print(f"growth: 8 times the text took at most {worst[0]:.1f} times as long, for {worst[1]}")
    return worst[0] < 24


failures = 0
for trial in (restore, kills, soak, router, growth):
    if trial.__name__ in (sys.argv[1:] or [trial.__name__]):
        with tempfile.TemporaryDirectory() as folder:
            failures += not asyncio.run(trial(Path(folder)))
sys.exit(failures)
