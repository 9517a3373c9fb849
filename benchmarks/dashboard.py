"""What an open dashboard costs, and the README's picture of it. It needs Chromium on PATH."""

import argparse
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import truediv
from pathlib import Path
from statistics import median, quantiles

import httpx
import psutil
import servers
from playwright.sync_api import Browser, Page, sync_playwright

from hotzone.models.loading.hub import locate
from hotzone.server.measure.sessions import SAMPLE, read_sessions
from hotzone.server.testing.tiny_models import save_random_model

CHAT = "/v1/chat/completions"
SMALLEST = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        # Nothing but this machine can be reached, whatever the browser would like to look up.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[only_loopback])


@contextmanager
def served(model: Path, *options: str, name: str = "model") -> Iterator[httpx.Client]:
    with (
        servers.hotzone(model, *options, name=name) as server,
        server.awake(),
        httpx.Client(base_url=server.url, timeout=600) as http,
    ):
        yield http


def play_sample(http: httpx.Client, turns: int, changed_at: int = 0) -> None:
    (session,) = read_sessions(SAMPLE)
    for number, end in enumerate(session.turns()[:turns], 1):
        system, *rest = session.messages[:end]
        day = "Tuesday" if changed_at and number >= changed_at else "Monday"
        messages = [system | {"content": f"{system['content']} Today is {day}."}, *rest]
        http.post(CHAT, json={"messages": messages, "tools": session.tools, "max_tokens": 1}).raise_for_status()


def picture(browser: Browser) -> None:
    with served(locate(servers.SMOLLM2, weights=True), "--kv-cache-memory", "1GiB", name=servers.SMOLLM2) as http:
        http.post(CHAT, json={"messages": [{"role": "user", "content": "What is a KV cache?"}], "max_tokens": 200})
        play_sample(http, 7, changed_at=6)
        page = browser.new_page(viewport={"width": 1280, "height": 1040})
        page.goto(str(http.base_url))
        page.locator(".row", has_text="changed").click()
        page.wait_for_selector("ins")
        page.evaluate("scrollTo(0, 0)")
        page.screenshot(path=Path(__file__).parent.parent / "docs" / "dashboard.png")


def decode(browser: Browser, pairs: int = 20) -> None:
    """One long reply after another, with the page open or closed. CPU time shows what timing is too noisy to."""
    with served(locate(servers.SMOLLM2, weights=True), "--no-speculation") as http:
        play_sample(http, 6)
        page, body = browser.new_page(), {"prompt": "Once", "max_tokens": 320, "ignore_eos": True, "temperature": 0}
        seconds: dict[bool, list[float]] = {True: [], False: []}
        browser_seconds = dict.fromkeys(seconds, 0.0)
        for number, is_open in enumerate([True, False, False, True] * (pairs // 2)):
            page.goto(str(http.base_url) if is_open else "about:blank")
            page.wait_for_timeout(2000)
            used, started = _browser_seconds(), time.perf_counter()
            http.post("/v1/completions", json=body | {"cache_salt": str(number)}).raise_for_status()
            seconds[is_open].append(time.perf_counter() - started)
            browser_seconds[is_open] += _browser_seconds() - used
        low, middle, high = quantiles(map(truediv, seconds[True], seconds[False]))
        print(
            f"decoding takes {middle:.3f} times as long when open (quartiles {low:.3f} and {high:.3f}; {pairs} pairs)"
        )
        for is_open, own in browser_seconds.items():
            print(f"{'open' if is_open else 'closed'}, the browser uses {own / sum(seconds[is_open]):.2%} of one core")


def _browser_seconds() -> float:
    own = (process for process in psutil.Process().children(recursive=True) if "chrom" in process.name())
    return sum(sum(process.cpu_times()[:2]) for process in own)


def large(browser: Browser, turns: int = 1000, blocks: int = 100_000) -> None:
    """On the smallest model that there can be, so that the pool can really be filled."""
    with tempfile.TemporaryDirectory() as scratch:
        model = save_random_model(
            Path(scratch), "mistral", sliding_window=64, max_position_embeddings=32768, **SMALLEST
        )
        with served(model, "--kv-cache-memory", str(blocks * 64 * 2 * 8 * 2)) as http:
            for number in range(turns):
                if number % 10 == 0:
                    messages = [{"role": "user", "content": f"Task {number}"}]
                messages += [{"role": "assistant", "content": "On."}, {"role": "user", "content": _noise(700)}]
                http.post(CHAT, json={"messages": messages, "max_tokens": 1}).raise_for_status()
            while http.get("/cache").json()["tiers"]["device"]["blocks"]["free"]:
                http.post("/v1/completions", json={"prompt": _noise(32000), "max_tokens": 1}).raise_for_status()
            print(http.get("/cache").json()["tiers"]["device"]["blocks"])
            page: Page = browser.new_page()
            timings = {
                "a poll": lambda: http.get(f"/dashboard/overview?after={turns}").raise_for_status(),
                "the page, to its first turn's details": lambda: (
                    page.goto(str(http.base_url)),
                    page.wait_for_selector(".kinds"),
                ),
                "another turn's details": lambda: http.get(f"/dashboard/turns/{turns - 10}").raise_for_status(),
            }
            for name, work in timings.items():
                times = [(started := time.perf_counter(), work(), time.perf_counter() - started)[2] for _ in range(9)]
                print(f"{name}: {1000 * median(times):.1f} ms")


def _noise(length: int) -> str:
    return random.randbytes(length // 2).hex()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (decode, large, picture)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with chromium() as launched:
        parts[parser.parse_args().part](launched)
