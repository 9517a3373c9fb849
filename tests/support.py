"""What several test files use."""

import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import httpx
import openai

from hotzone.server.engine.request import Request, Sampling

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOTZONE = [str(Path(sys.executable).with_name("hotzone"))]


def real_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 256), k=count)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


@dataclass
class Reply:
    tokens: list
    text: str
    logprobs: list
    prompt_logprobs: list
    finish: object


def joined(outputs):
    outputs = list(outputs)
    return Reply(
        [token for output in outputs for token in output.tokens],
        "".join(output.text for output in outputs),
        [logprob for output in outputs for logprob in output.logprobs],
        outputs[0].prompt_logprobs,
        outputs[-1].finish,
    )


def generate(engine, prompt, **sampling):
    return joined(engine.generate(Request(prompt, Sampling(**sampling))))


def generate_together(core, requests):
    """All arrive before the first step, so the batches are the same on every run."""
    outputs = [[] for _ in requests]
    for request, own in zip(requests, outputs, strict=True):
        core.add(request, own.append)
    while core.scheduler.busy:
        core.step()
    return [joined(own) for own in outputs]


@dataclass
class Served:
    url: str
    process: subprocess.Popen
    log: Path

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def device_cache(self):
        return self.http.get("/cache").json()["tiers"]["device"]

    def metric(self, sample):
        found = re.search(rf"^{re.escape(sample)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0


@contextmanager
def serving(*arguments, env=None, command=None):
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        line = [*(command or HOTZONE), "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(line, stdout=output, stderr=output, env=env)

        def url():
            assert process.poll() is None, log.read_text()
            return re.search(r"(http://\S+)/v1", log.read_text())

        try:
            yield Served(eventually(url, 300)[1], process, log)
        finally:
            process.terminate()
            process.wait(60)
