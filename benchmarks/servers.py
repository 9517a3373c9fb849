"""Starts the servers that are compared. Only one is ever running: the others are suspended, not stopped."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from hotzone.server.client import Remote

SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
"""The model that the figures in the manual were taken with."""


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    start_seconds: float
    """From the command to the first answer."""

    @property
    def memory(self) -> int:
        """The resident bytes of all its processes. Files that several of them map count once."""
        leader = psutil.Process(self.process.pid)
        sizes = [process.memory_info() for process in (leader, *leader.children(recursive=True))]
        return sum(size.rss - size.shared for size in sizes) + max(size.shared for size in sizes)

    @contextmanager
    def awake(self) -> Iterator[Remote]:
        os.killpg(self.process.pid, signal.SIGCONT)
        time.sleep(0.2)
        try:
            yield Remote(self.url)
        finally:
            os.killpg(self.process.pid, signal.SIGSTOP)


@contextmanager
def _started(command: Sequence[str | Path], env: Mapping[str, str], name: str = "model") -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    with tempfile.TemporaryFile() as log:
        line = [*command, "--host", "127.0.0.1", "--port", str(port), "--served-model-name", name]
        process = subprocess.Popen(line, env={**os.environ, **env}, stdout=log, stderr=log, start_new_session=True)
        try:
            while not _answers(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read().decode()[-3000:]}")
                time.sleep(0.1)
            server = Server(url, process, time.perf_counter() - began)
            os.killpg(process.pid, signal.SIGSTOP)
            yield server
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _answers(url: str) -> bool:
    try:
        with socket.create_connection((httpx.URL(url).host, httpx.URL(url).port)):
            pass  # much cheaper than an HTTP client, which would take time from the server's start
        body = {"model": "model", "prompt": "Hello", "max_tokens": 1}
        return httpx.post(f"{url}/v1/completions", json=body, timeout=600).is_success
    except (OSError, httpx.TransportError):
        return False


@contextmanager
def hotzone(
    model: Path | str, *options: str, scripts: Path | None = None, name: str = "model", checkout: Path | None = None
) -> Iterator[Server]:
    """With `scripts`, a JSON list of lists of tokens, its replies are those, in order.

    A `checkout` is run in place of this one. It needs `make build/hotzone`.
    """
    steered = (checkout / "benchmarks" if checkout else Path(__file__).parent) / "steered_serve.py"
    program = [str(steered), str(scripts)] if scripts else ["-m", "hotzone.server.cli"]
    command = [sys.executable, *program, "serve", str(model), "--dtype", "bfloat16", *options]
    with _started(command, {"PYTHONPATH": str(checkout / "build")} if checkout else {}, name) as server:
        yield server


@contextmanager
def vllm(environment: Path, model: Path, *options: str) -> Iterator[Server]:
    """vLLM's CPU build, from a virtual environment of its own."""
    command = [str(environment / "bin" / "python"), "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
    env = {
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{len(os.sched_getaffinity(0)) - 1}",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "LD_PRELOAD": str(environment / "lib" / "libiomp5.so"),
    }
    with _started([*command, "--dtype", "bfloat16", "--enable-prompt-tokens-details", *options], env) as server:
        yield server
