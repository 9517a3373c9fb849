"""Compress a list of OpenAI-style messages."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.pipeline import TokenCounter
from hotzone.compression.records import RecordStore
from hotzone.compression.session import Cache, SessionEngine

_ROUGH_TOKEN = re.compile(r" ?[A-Za-z]{1,8}|\d{1,2}|\s{1,16}|[^\w\s]{1,2}|.", re.DOTALL)


def rough_count(text: str) -> int:
    """A stand-in for a tokenizer."""
    return len(_ROUGH_TOKEN.findall(text))


class Compressor:
    """For the turns of any number of conversations. It remembers earlier forms, and so compresses only what is new."""

    def __init__(self, count_tokens: TokenCounter = rough_count, keep_tools: Collection[str] = ()) -> None:
        self._engine = SessionEngine(count_tokens, keep_tools)
        self._records = RecordStore().of()

    def __call__(
        self, messages: Sequence[dict[str, Any]], mode: str = "cache", cache: Cache | None = None
    ) -> list[dict[str, Any]]:
        """A new list, in which only the content of tool results differs."""
        conversation = read_conversation(list(messages))
        plan = self._engine.plan(conversation, Mode(mode), self._records, cache)
        self._engine.finalize(plan, self._records)
        pairs = zip(messages, conversation.messages, plan.compressed.conversation.messages, strict=True)
        return [dict(sent) if new is old else {**sent, "content": new.content} for sent, old, new in pairs]


def compress(
    messages: Sequence[dict[str, Any]],
    mode: str = "cache",
    count_tokens: TokenCounter = rough_count,
    keep_tools: Collection[str] = (),
) -> list[dict[str, Any]]:
    """One call, with no memory of earlier ones."""
    return Compressor(count_tokens, keep_tools)(messages, mode)
