"""What the default grammar for tool calls costs: in decode speed, and in the first request with 60 new tools.

One engine is steered to give the same replies with the grammar and without, in turns. It takes under three minutes.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

from steering import Steering

from hotzone.compression.openai_format import read_conversation
from hotzone.server.chat.reply.generation import RequestBuilder
from hotzone.server.chat.service import Chat
from hotzone.server.chat.types import ChatRequest
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.output.grammar import TriggeredMatcher
from hotzone.server.engine.request import Request, Sampling
from hotzone.server.engine.settings import EngineSettings

MODEL = "ibm-granite/granite-4.0-350m"
REPLIES = {
    "text": "The test fails because the parser reads one byte too many at the end of a block. I will look at the "
    "loop first, and then run the suite again to see whether anything else depends on that.",
    "call": '<tool_call>\n{"name": "bash", "arguments": {"command": "grep -rn \\"def read_block\\" src | head -n 20", '
    '"timeout": 30, "description": "Find the loop"}}\n</tool_call>',
}
_sets = count()


class Times(NamedTuple):
    wall: float
    cpu: float
    in_grammar: float


def new_tools() -> list[dict[str, Any]]:
    """Their names are new every time, so that no grammar is found in a cache."""
    number = next(_sets)
    properties = {key: {"type": "string"} for key in ("command", "description", "path")} | {
        "timeout": {"type": "integer"}
    }
    parameters = {"type": "object", "properties": properties, "required": ["command"]}
    names = ["bash", *(f"mcp__server{number}__action_{n}" for n in range(59))]
    return [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in names]


class Rig:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.chat, self.script = engine, Chat(engine), list[int]()
        self._builder = RequestBuilder(engine, self.chat.template)
        self._prompt = engine.tokenizer.encode("Why does the test fail? " * 20)
        self._in_grammar = 0.0

    def timed(self, method: Callable[..., object]) -> Callable[..., object]:
        def run(*arguments: object) -> object:
            began = time.thread_time()
            result = method(*arguments)
            self._in_grammar += time.thread_time() - began
            return result

        return run

    def requests(self, tokens: int) -> Callable[[bool], Request]:
        """They have a short prompt that is cached, so that no prefill hides the grammar's time."""
        conversation = read_conversation([{"role": "user", "content": "Go."}], new_tools())
        turn = self.chat.prepare(ChatRequest(conversation, Sampling(temperature=0, max_tokens=tokens)))
        short = {"prompt": self._prompt, "resume_points": ()}
        plain = replace(self._builder.request(turn, turn.prompt)[0], grammar=None, **short)
        return lambda is_held: replace(self._builder.request(turn, turn.prompt)[0], **short) if is_held else plain

    def first_token(self, is_held: bool) -> Times:
        make, self.script = self.requests(1), []
        wall, cpu = time.perf_counter(), time.process_time()
        list(self.engine.generate(make(is_held)))
        return Times(time.perf_counter() - wall, time.process_time() - cpu, 0)

    def decode(self, reply: str, is_held: bool) -> Times:
        """For each token after the first."""
        self.script = self.engine.tokenizer.encode(reply)
        outputs = self.engine.generate(self.requests(len(self.script))(is_held))
        next(outputs)
        wall, cpu, self._in_grammar = time.perf_counter(), time.process_time(), 0
        tokens = sum(len(output.tokens) for output in outputs)
        return Times(*(t / tokens for t in (time.perf_counter() - wall, time.process_time() - cpu, self._in_grammar)))


def in_turns(run: Callable[[bool], Times], seconds: float) -> Iterator[tuple[Times, Times]]:
    """Pairs of times, without the grammar and with it. Each side goes first in every other pair."""
    end = time.monotonic() + seconds
    for pair in count():
        times = {is_held: run(is_held) for is_held in ((False, True), (True, False))[pair % 2]}
        yield times[False], times[True]
        if pair and time.monotonic() > end:
            return


def report(rig: Rig, seconds: float) -> None:
    for _ in range(2):
        rig.first_token(False)
    pairs = list(in_turns(rig.first_token, seconds / 9))
    wall, cpu = ([1000 * (held[n] - plain[n]) for plain, held in pairs] for n in (0, 1))
    print(
        f"60 new tools add {median(wall):.1f} ms to the first token ({median(cpu):.1f} ms of CPU; {len(pairs)} pairs)."
    )
    print(f"The server's very first grammar added {wall[0]:.1f} ms ({cpu[0]:.1f} ms of CPU).\n")
    print(
        "| Reply | Drafts | Pairs | ms a token, no grammar | Slower by | CPU, more by | Share of CPU in the matcher |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    core = rig.engine.host.loaded.core
    for drafts in False, True:
        core.settings = replace(core.settings, speculation=drafts)
        for name, reply in REPLIES.items():
            if drafts:  # The next replies are drafted from this one, so the model has least to do for each token.
                rig.decode(reply, False)
            pairs = list(in_turns(lambda is_held, reply=reply: rig.decode(reply, is_held), 2 * seconds / 9))
            slower = [median(held[n] / plain[n] - 1 for plain, held in pairs) for n in (0, 1)]
            share = median(held.in_grammar / held.cpu for _, held in pairs)
            cells = [
                name,
                "yes" if drafts else "no",
                len(pairs),
                f"{1000 * median(plain.wall for plain, _ in pairs):.1f}",
            ]
            print("|", " | ".join(map(str, cells)), f"| {slower[0]:.1%} | {slower[1]:.1%} | {share:.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=110, help="of measuring")
    parser.add_argument("--overlap", action="store_true", default=None, help="as on a GPU, where calls are masked")
    options = parser.parse_args()
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(EngineSettings(MODEL, kv_cache_memory=2**30, overlap=options.overlap)))
        rig = Rig(engine)
        stack.enter_context(Steering(engine, lambda prompt: rig.script))
        for name in "accept", "forbids", "allowed", "undo":
            stack.enter_context(patch.object(TriggeredMatcher, name, rig.timed(getattr(TriggeredMatcher, name))))
        report(rig, options.seconds)


if __name__ == "__main__":
    main()
