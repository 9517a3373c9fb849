"""What several test files use."""

import asyncio
import json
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

import anthropic
import httpx
import openai
from transformers import AutoTokenizer

from hotzone.compression import compress
from hotzone.compression.openai_format import read_conversation
from hotzone.models.loading.hub import locate
from hotzone.server.chat.types import ChatRequest
from hotzone.server.engine.request import Request, Sampling
from hotzone.server.testing import driver
from hotzone.server.testing.tiny_models import save_random_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOTZONE = [str(Path(sys.executable).with_name("hotzone"))]
PLAIN_MARKERS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
SPECIAL_MARKERS = """
<|start_header_id|> <|end_header_id|> <|eot_id|> <|python_tag|>
[INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [THINK] [/THINK]
<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|tool> <tool|> <|"|>
"""


def save_chat_model(folder, family, **sizes):
    """Tiny random weights behind SmolLM2's tokenizer with every family's markers added, and a long context."""
    sizes |= {"vocab_size_per_layer_input": 49216} if family == "gemma4_text" else {}
    save_random_model(folder, family, vocab_size=49216, max_position_embeddings=49152, eos_token_id=2, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(locate(SMOL, weights=False))
    tokenizer.add_tokens(PLAIN_MARKERS.split())
    tokenizer.add_tokens(SPECIAL_MARKERS.split(), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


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


def generate_together(loaded, requests):
    return driver.generate_together(loaded.core, requests)


@dataclass
class Served:
    url: str
    process: subprocess.Popen | None = None
    log: Path | None = None

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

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


def source_file(functions, name="step"):
    body = (
        "def {name}_{n}(values, weights):\n"
        "    total_{n} = sum(value * weight for value, weight in zip(values, weights))\n"
        "    if total_{n} < 0:\n"
        "        raise ValueError('the total of {name} {n} is negative, which no caller expects')\n"
        "    return total_{n} / len(values)\n\n"
    )
    return "".join(body.format(n=n, name=name) for n in range(functions))


def numbered(text):
    return "\n".join(f"{number:6}\t{line}" for number, line in enumerate(text.split("\n"), 1))


def agent_session(*exchanges, system="Be brief.", task="Fix the bug."):
    """Each exchange is a shell command, or a tool's name and arguments, and then its result."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    for number, (call, result) in enumerate(exchanges):
        name, arguments = ("bash", {"command": call}) if isinstance(call, str) else call
        made = {"id": f"c{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": f"Step {number}.", "tool_calls": [made]})
        messages.append({"role": "tool", "tool_call_id": made["id"], "content": result})
    return messages


def results(*exchanges, mode="cache", **options):
    """The tool results of such a session, as the model gets them."""
    messages = compress(agent_session(*exchanges), mode, **options)
    return [message["content"] for message in messages if message["role"] == "tool"]


def tool(name, **properties):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def take_turn(chat, messages, tools=None, *, sampling=None, **options):
    """One turn of a `Chat`: the turn as prepared, and its events."""

    async def events():
        return [event async for event in chat.run(turn)]

    turn = chat.prepare(ChatRequest(read_conversation(messages, tools), sampling or Sampling(max_tokens=1), **options))
    return turn, asyncio.run(events())
