"""What a server would make of some requests in turn, worked out with a tokenizer alone."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from hotzone.models.tokenizer import TokenBytes
from hotzone.server.chat.preparation import Preparer
from hotzone.server.chat.sessions.outline import PastTurn
from hotzone.server.chat.sessions.report import report
from hotzone.server.chat.types import ChatRequest, Turn
from hotzone.server.inspect.prompt_diff import PromptDiff


def in_turn(
    requests: Sequence[ChatRequest], preparer: Preparer, token_bytes: TokenBytes
) -> Iterator[tuple[Turn, dict[str, Any] | None]]:
    """Each one's turn, and how it fares in the cache of the one before."""
    last: tuple[Turn, PastTurn] | None = None
    for request in requests:
        turn = preparer.prepare(request)
        yield turn, last and _compared(last[0], replace(turn, previous=last[1]), token_bytes)
        last = turn, preparer.finalize(turn)


def _compared(first: Turn, second: Turn, token_bytes: TokenBytes) -> dict[str, Any]:
    old, new = first.prompt.tokens, second.prompt.tokens
    divergence = PromptDiff.between(old, new, token_bytes.spell)
    reused = min(divergence.token if divergence else len(old), len(new) - 1)
    miss = report(second, reused).miss
    found = miss and asdict(miss)
    if first.request.scope != second.request.scope:
        reused, found = 0, {"reason": "new", "message": None, "detail": "the two have different cache_salt values"}
    return {
        "prompt_tokens": len(new),
        "reused_tokens": reused,
        "miss": found,
        "divergence": divergence and asdict(divergence),
    }
