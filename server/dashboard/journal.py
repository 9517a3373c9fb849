"""The figures of each key's recent turns, and running totals. It holds no text."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

from hotzone.server.chat.service import Finished
from hotzone.server.chat.sessions.report import Report

KEPT_TURNS = 2000
CACHED_PRICE = 0.1
"""Of a cached token at a provider, as a share of the full price."""


class Entry(NamedTuple):
    id: int
    conversation: str
    number: int
    """In its conversation, from 1."""
    time: float
    turn: str
    reason: str | None
    original_tokens: int
    prompt_tokens: int
    reused_tokens: int
    computed_tokens: int
    generated_tokens: int
    prefill_ms: float
    first_token_ms: float


class Journal:
    def __init__(self) -> None:
        self._entries: defaultdict[str | None, deque[Entry]] = defaultdict(lambda: deque(maxlen=KEPT_TURNS))
        self._sums: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
        self._lock = threading.Lock()

    def add(self, finished: Finished, keep_text: Callable[[Entry, Finished], None]) -> None:
        """`keep_text` is called before anyone can see the entry."""
        turn, report, key = finished.turn, finished.report, finished.turn.request.scope.api_key
        with self._lock:
            entries, sums = self._entries[key], self._sums[key]
            previous = next((entry for entry in reversed(entries) if entry.conversation == turn.conversation_id), None)
            entry = Entry(
                sums["turns"] + 1,
                turn.conversation_id,
                previous.number + 1 if previous else 1,
                time.time(),
                report.turn,
                report.miss.reason if report.miss else None,
                report.original_tokens,
                report.prompt_tokens,
                report.reused_tokens,
                report.computed_tokens,
                finished.finish.generated_tokens,
                report.prefill_ms,
                round(1000 * finished.finish.first_token_seconds, 1),
            )
            keep_text(entry, finished)
            entries.append(entry)
            sums.update(
                turns=1,
                warm_turns=int(report.turn == "warm"),
                original_tokens=report.original_tokens,
                reused_tokens=report.reused_tokens,
                computed_tokens=report.computed_tokens,
                computed_without_compression=_computed_without_compression(report, previous),
                prefill_us=round(1000 * report.prefill_ms),
            )

    def since(self, api_key: str | None, after: int) -> tuple[list[Entry], dict[str, Any]]:
        """The turns whose id is past `after`, oldest first, and the totals with them."""
        with self._lock:
            entries = list(takewhile(lambda entry: entry.id > after, reversed(self._entries[api_key])))
            return entries[::-1], _totals(self._sums[api_key])


def _computed_without_compression(report: Report, previous: Entry | None) -> int:
    """An estimate. What earlier turns saved would have been cached, as far as the rest of those turns was."""
    carried = previous.original_tokens - previous.prompt_tokens if previous else 0
    reused = report.hot_tokens if report.miss and report.miss.reason == "recompacted" else report.reused_tokens
    share = min(1, reused / report.hot_tokens) if report.hot_tokens else 0
    return max(1, report.original_tokens - reused - round(carried * share))


def _totals(sums: Counter[str]) -> dict[str, Any]:
    original, reused, computed = sums["original_tokens"], sums["reused_tokens"], sums["computed_tokens"]
    uncompressed, seconds = sums["computed_without_compression"], sums["prefill_us"] / 1e6
    seconds_per_token = seconds / max(1, computed)
    return {
        "turns": sums["turns"],
        "warm_turns": sums["warm_turns"],
        "original_tokens": original,
        "reused_tokens": reused,
        "computed_tokens": computed,
        "prefill_seconds": seconds,
        "seconds_saved_by_cache": reused * seconds_per_token,
        "seconds_saved_by_compression": (uncompressed - computed) * seconds_per_token,
        "billed_tokens": round(computed + CACHED_PRICE * reused),
        "billed_without_compression": round(uncompressed + CACHED_PRICE * (original - uncompressed)),
    }
