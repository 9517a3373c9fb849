"""Prefill, decode and concurrent speed."""

import asyncio
import random
from dataclasses import dataclass, fields
from statistics import median

from hotzone.server.measure.targets import Target

_OWN_TOKENS = 16  # after the shared prefix, in each concurrent stream
_TOKEN_IDS = range(100, 250)  # every vocabulary has these


@dataclass(frozen=True)
class Speed:
    """At one length of context. Rates are in tokens a second."""

    context: int
    prefill: float
    decode: float
    cached_first_token_ms: float
    concurrent_decode: float

    @classmethod
    def median(cls, runs: list["Speed"]) -> "Speed":
        return cls(runs[0].context, *(median(getattr(run, field.name) for run in runs) for field in fields(cls)[1:]))


def _fresh(length: int) -> list[int]:
    """Unseeded, so that no earlier run has left it in the server's cache."""
    return random.choices(_TOKEN_IDS, k=length)


async def warm_up(target: Target) -> None:
    await target.complete(_fresh(32), 4)


async def measure(target: Target, context: int, tokens: int, streams: int) -> Speed:
    """One run: a cold prompt, the same prompt again, and then `streams` requests that share it."""
    prompt = _fresh(context)
    cold = await target.complete(prompt, tokens + 1)
    if cold.generated <= tokens:
        raise ValueError(f"{cold.generated} of {tokens + 1} tokens were generated: no room, or no ignore_eos")
    cached = await target.complete(prompt, 1)
    together = await asyncio.gather(*(target.complete(prompt + _fresh(_OWN_TOKENS), tokens) for _ in range(streams)))
    span = max(timing.last_token for timing in together) - min(timing.sent for timing in together)
    return Speed(
        context,
        prefill=context / (cold.first_token - cold.sent),
        decode=tokens / (cold.last_token - cold.first_token),
        cached_first_token_ms=1000 * (cached.first_token - cached.sent),
        concurrent_decode=sum(timing.generated for timing in together) / span,
    )
