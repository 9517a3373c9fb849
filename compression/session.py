"""The session engine: for each turn, how far to compress each message.

The hot zone is the leading messages that were seen before. They keep their levels, and so their
forms and their cached states, unless the mode rewrites history.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from hotzone.compression.conversation import Conversation, Message, ToolCall, prefix_digests, with_calls
from hotzone.compression.elisions.choice import Level
from hotzone.compression.forms import Compressed, compress_to_levels
from hotzone.compression.memos import Memos
from hotzone.compression.modes import Mode
from hotzone.compression.pipeline import TokenCounter, open_result
from hotzone.compression.policy import Policy
from hotzone.compression.text.lines import without_gutter

_FRESH_REPLIES = 3  # a result is stale once the agent has answered this often since
_SHOWN_AGAIN = 0.75  # the share of its lines that a later read must have, to supersede a result
_TOKENS_AHEAD = 256  # a rewrite must pay for itself within this much decoding


class Size(NamedTuple):
    """Of a conversation's prompt, in tokens."""

    tokens: int
    cached: int


@dataclass(frozen=True)
class Cache:
    """What `auto` knows about the server."""

    measure: Callable[[Conversation], Size]
    context: float = math.inf
    prefill_seconds: Callable[[int], float] = lambda context: 1.0
    """To compute one token, at a given length of context."""
    carry_seconds: float = 0.0
    """What one token of context adds to each decoded token."""

    def cost(self, size: Size) -> tuple[bool, float]:
        """Fitting comes first."""
        rate = self.prefill_seconds((size.tokens + size.cached) // 2)
        seconds = (size.tokens - size.cached) * rate + size.tokens * self.carry_seconds * _TOKENS_AHEAD
        return size.tokens >= self.context, seconds


@dataclass(frozen=True)
class Plan:
    compressed: Compressed
    hot_messages: int
    resident: int | None
    """If history was rewritten: how many tokens would have been reused without that."""
    prefixes: list[bytes]
    """Entry n is the hash of the first n messages."""

    @property
    def new_prefixes(self) -> dict[bytes, int]:
        """Those under which its levels are to be remembered, each with its length. So each branch keeps its own."""
        first = min(self.hot_messages + 1, len(self.prefixes) - 1)
        return {name: length for length, name in enumerate(self.prefixes[first:], first)}


type HotLevels = Callable[[Sequence[bytes]], bytes]
"""From a conversation's prefixes to the levels of the longest that the model has been given."""


class SessionEngine:
    """Chooses each message's level, and makes the forms. Its caller remembers the levels between turns."""

    def __init__(self, count: TokenCounter, policy: Policy) -> None:
        self._count, self._policy = count, policy

    def plan(
        self,
        conversation: Conversation,
        mode: Mode,
        *,
        hot_levels: HotLevels,
        memos: Memos,
        cache: Cache | None = None,
        may_elide: bool = True,
    ) -> Plan:
        """Prepare and process one turn. With no `cache` to ask, `auto` takes the hot zone to be resident.

        Without `may_elide`, what is already elided stays so, and nothing is added to it.
        """
        messages = conversation.messages
        prefixes = prefix_digests(message.content_hash for message in messages)
        hot = hot_levels(prefixes)

        def build(levels: bytes) -> Compressed:
            return compress_to_levels(conversation, levels, policy=self._policy, memos=memos, count=self._count)

        live = Level.AS_SENT if mode is Mode.OFF else Level.TRIMMED if mode.elides and may_elide else Level.FOLDED
        fresh = bytes(live if message.role == "tool" else Level.AS_SENT for message in messages)
        chosen, resident = build(hot + fresh[len(hot) :] if mode.elides else fresh), None
        if mode.elides and may_elide and (deepest := _deepest_levels(messages)) != chosen.levels:
            if mode is Mode.TOKEN:
                chosen = max(chosen, build(deepest), key=lambda compressed: compressed.saved)
            elif cache:
                chosen, resident = _cheapest(chosen, deepest, build, cache)
        return Plan(chosen, len(hot), resident, prefixes)


def _deepest_levels(messages: Sequence[Message]) -> bytes:
    levels, replies_since = [], 0
    later_results: dict[bytes, str] = {}  # by the content hash of their call
    for message, call in reversed(list(with_calls(messages))):
        replies_since += message.role == "assistant"
        if message.role != "tool":
            levels.append(Level.AS_SENT)
        elif replies_since and call and _is_read_again(call, message.content, later_results.get(call.content_hash)):
            levels.append(Level.SUPERSEDED)
        else:
            levels.append(Level.STALE if replies_since >= _FRESH_REPLIES else Level.TRIMMED)
        if call:
            later_results[call.content_hash] = message.content
    return bytes(reversed(levels))


def _is_read_again(call: ToolCall, text: str, later: str | None) -> bool:
    """Whether the same read later showed most of the text again. It may have found the file gone or rewritten."""
    if later is None:
        return False
    (old, _, origin), (new, _, _) = open_result(text, call), open_result(later, call)
    if not origin.file or origin.changes:
        return False
    old_lines, new_lines = ({without_gutter(line) for line in one.split("\n")} for one in (old, new))
    return len(old_lines & new_lines) >= _SHOWN_AGAIN * len(old_lines)


def _cheapest(
    kept: Compressed, deepest: bytes, build: Callable[[bytes], Compressed], cache: Cache
) -> tuple[Compressed, int]:
    """Keep history, or rewrite it from some message on. Also returns how much of the kept form is cached."""
    size = cache.measure(kept.conversation)
    best, lowest = kept, cache.cost(size)
    for start in _worth_trying(kept, deepest, size, cache):
        candidate = build(kept.levels[:start] + deepest[start:])
        if (cost := cache.cost(cache.measure(candidate.conversation))) < lowest:
            best, lowest = candidate, cost
    return best, size.cached


def _worth_trying(kept: Compressed, deepest: bytes, size: Size, cache: Cache) -> list[int]:
    """Where a rewrite might pay, by a rough estimate. On most warm turns that is nowhere, and nothing is built."""
    lengths = [message.size + 20 for message in kept.conversation.messages]
    from_end = list(accumulate(reversed(lengths)))[::-1]
    per_character = min(size.tokens / from_end[0], 0.4)  # tools' definitions are in the prompt too, before all this
    gains, removable = {}, 0.0
    for index in reversed(range(len(lengths))):
        if deepest[index] != kept.levels[index]:
            removable += lengths[index] * per_character
            cached = min(size.cached, size.tokens - from_end[index] * per_character)
            gains[index] = cache.cost(size)[1] - cache.cost(Size(round(size.tokens - removable), round(cached)))[1]
    promising = [index for index, gain in gains.items() if gain > 0]
    cold = [index for index in promising if from_end[index] * per_character <= size.tokens - size.cached]
    starts = {min(cold)} if cold else set()
    if promising:
        starts.add(max(promising, key=gains.__getitem__))
    if size.tokens >= cache.context or size.cached < size.tokens // 2:
        starts.add(0)
    return sorted(starts, reverse=True)
