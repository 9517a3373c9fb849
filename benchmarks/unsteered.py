"""Codex, opencode and pi against `hotzone serve`, with nothing steered: `make agents`, with all three on PATH.

Each is given a task and then, in the same session, a second. It passes if the server's log shows no refusal, and every
turn but the first as warm. What the model achieves is reported, and does not decide that.
"""

import argparse
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from agents import Agent

from hotzone.server.cli.connect import CLIENTS, Client
from hotzone.server.engine.settings import DEFAULT_MODEL

HOTZONE = [sys.executable, "-m", "hotzone.server.cli"]
WORD = "heron"
TASKS = [
    "Use a tool to run `cat notes.txt`, and tell me the word that it prints.",
    "Now use a tool to run `cp notes.txt answer.txt`.",
]
_TURN = re.compile(r"([\d,]+) prompt tokens.*?; (warm|cold|changed)\b")


@contextmanager
def running(command: Sequence[str], log: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for[T](process: subprocess.Popen[bytes], found: Callable[[], T]) -> T | None:
    """None if the process ends first."""
    while process.poll() is None:
        if result := found():
            return result
        time.sleep(0.2)
    return None


def start_replica(stack: ExitStack, log: Path) -> str:
    limit = f'{{"max_new_tokens": {arguments.reply_tokens}}}'
    options = ["--port", "0", "--kv-cache-memory", "2GiB", "--override-generation-config", limit]
    process = stack.enter_context(running([*HOTZONE, "serve", arguments.model, *options], log))
    address = wait_for(process, lambda: re.search(r"(http://\S+)/v1", log.read_text()))
    return address[1] if address else sys.exit(log.read_text())


def start_router(stack: ExitStack, replicas: list[str], log: Path) -> str:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, metrics_port = (str(probe.getsockname()[1]) for probe in (first, second))
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        metrics_port,
    ]
    command = [arguments.router, "--policy", "consistent_hash", *options, "--worker-urls", *replicas]
    url = f"http://127.0.0.1:{port}"

    def answers() -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/v1/models").is_success
        return False

    return url if wait_for(stack.enter_context(running(command, log)), answers) else sys.exit(log.read_text())


def run(client: Client, url: str, logs: list[Path], scratch: Path) -> bool:
    work, starts = scratch / "work", [len(log.read_text()) for log in logs]
    work.mkdir(parents=True)
    (work / "notes.txt").write_text(f"{WORD}\n")
    printed = subprocess.check_output([*HOTZONE, "connect", client, "--url", url], text=True)
    _, *sections = re.split(r"^# In (.*):\n", printed, flags=re.MULTILINE)
    agent = Agent(client, dict(zip(sections[::2], sections[1::2], strict=True)), scratch / "home")

    def lines() -> list[tuple[str, int]]:
        """What the replicas have logged about this client, each line with its replica's number."""
        texts = (log.read_text()[start:] for log, start in zip(logs, starts, strict=True))
        return sorted((line, number) for number, text in enumerate(texts) for line in text.splitlines())

    def turns() -> list[tuple[str, int]]:
        """A request for a title is a conversation of its own, and is known by being far shorter than the agent's."""
        found = ((match, number) for line, number in lines() if (match := _TURN.search(line)))
        return [
            (match[2], number) for match, number in found if 2 * int(match[1].replace(",", "")) > CLIENTS[client][0]
        ]

    for number, task in enumerate(TASKS):
        command, most = agent.command(task, resume=number > 0), len(turns()) + arguments.turns
        deadline = time.monotonic() + arguments.seconds
        with running(command, scratch / "output", cwd=work, env=agent.environment) as process:
            wait_for(process, lambda most=most, end=deadline: len(turns()) >= most or time.monotonic() > end)

    output, later = (scratch / "output").read_text(), [verdict for verdict, _ in turns()[1:]]
    refused = sum("refused with" in line for line, _ in lines())
    passed = bool(later) and set(later) == {"warm"} and not refused
    print(
        f"{'ok  ' if passed else 'FAIL'} {client}: {refused} refused, {later.count('warm')} of {len(later)} later "
        f"turns warm, on replica {' and '.join(sorted({str(number + 1) for _, number in turns()}))}; "
        f"the word was {'' if WORD in output else 'not '}found, "
        f"and the file was {'' if (work / 'answer.txt').is_file() else 'not '}copied",
        flush=True,
    )
    if arguments.verbose or not passed:
        print(*(line for line, _ in lines()), output[-3000:], sep="\n", flush=True)
    return passed


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clients", nargs="*", type=Client, default=[Client.CODEX, Client.OPENCODE, Client.PI])
parser.add_argument("--model", default=DEFAULT_MODEL)
parser.add_argument("--router", help="the vllm-router command, to run two replicas behind it")
parser.add_argument("--turns", type=int, default=5, help="for each task, since a model may go round in circles")
parser.add_argument("--reply-tokens", type=int, default=200)
parser.add_argument("--seconds", type=int, default=900, help="for each task")
parser.add_argument("--verbose", action="store_true", help="show the server's log and the client's output")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
    replica_logs = [Path(folder, f"replica-{number}") for number in range(2 if arguments.router else 1)]
    urls = [start_replica(processes, log) for log in replica_logs]
    entrance = start_router(processes, urls, Path(folder, "router")) if arguments.router else urls[0]
    results = [run(client, entrance, replica_logs, Path(folder, client)) for client in arguments.clients]
sys.exit(not all(results))
