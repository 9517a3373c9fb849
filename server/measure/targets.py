"""What a benchmark can be pointed at: an engine in this process, or any OpenAI-compatible server."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from hotzone.server.client import Timing
from hotzone.server.engine.request import Request

if TYPE_CHECKING:
    from hotzone.server.engine.engine import Engine


class Target(Protocol):
    async def complete(self, prompt: Sequence[int], tokens: int) -> Timing:
        """Greedily generate exactly `tokens` tokens."""


class InProcess:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    async def complete(self, prompt: Sequence[int], tokens: int) -> Timing:
        sampling = replace(self._engine.defaults, max_tokens=tokens, temperature=0, ignore_eos=True)
        sent = time.perf_counter()
        arrivals = [(time.perf_counter(), output) async for output in self._engine.stream(Request(prompt, sampling))]
        return Timing(sent, arrivals[0][0], arrivals[-1][0], sum(len(output.tokens) for _, output in arrivals))
