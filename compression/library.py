"""Compress a list of OpenAI-style messages."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from hotzone.compression.conversation import Conversation, Message, TextPart
from hotzone.compression.memos import MemoStore
from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.pipeline import TokenCounter
from hotzone.compression.policy import OwnCompressor, Policy
from hotzone.compression.session import Cache, Plan, SessionEngine

_ROUGH_TOKEN = re.compile(r" ?[A-Za-z]{1,8}|\d{1,2}|\s{1,16}|[^\w\s]{1,2}|.", re.DOTALL)


def rough_count(text: str) -> int:
    """A stand-in for a tokenizer."""
    return len(_ROUGH_TOKEN.findall(text))


class Compressor:
    """For the turns of any number of conversations. It remembers earlier forms, and so compresses only what is new."""

    def __init__(
        self,
        count_tokens: TokenCounter = rough_count,
        keep_tools: Collection[str] = (),
        *,
        folds: Collection[str] | None = None,
        compressor: OwnCompressor | None = None,
    ) -> None:
        """`folds` names all the folds to use, in place of the default ones."""
        policy = Policy() if folds is None else Policy.of_folds(folds)
        self._engine = SessionEngine(count_tokens, replace(policy, compressor=compressor, kept_tools=set(keep_tools)))
        self._memos = MemoStore().of()
        self._levels = MemoStore().of()
        """These cannot be made again, so memos must not push them out."""
        self.failures = 0
        """How many results were left as sent because a compressor raised an error, which was logged."""

    def __call__(
        self, messages: Sequence[dict[str, Any]], mode: str = "cache", cache: Cache | None = None
    ) -> list[dict[str, Any]]:
        """A new list, in which only the text of tool results differs."""
        messages = list(messages)
        plan = self._plan(messages, mode, cache)
        for name, length in plan.new_prefixes.items():  # They all share one copy of the levels.
            self._levels.put(name, value=plan.compressed.levels, size=length if name is plan.prefixes[-1] else 0)
        self.failures += plan.compressed.failures
        forms = plan.compressed.forms
        return [
            _with_text(message, forms[index].text) if index in forms and forms[index].saved else dict(message)
            for index, message in enumerate(messages)
        ]

    def expand(self, messages: Sequence[dict[str, Any]], identifier: str, mode: str = "token") -> str:
        """The lines behind an elision's id, such as "4.21". Pass the messages and mode that were compressed."""
        text = self._plan(messages, mode, None).compressed.omitted_text(identifier)
        if text is None:
            raise ValueError(f"no elision of these messages has the id {identifier!r}")
        return text

    def _plan(self, messages: Sequence[dict[str, Any]], mode: str, cache: Cache | None) -> Plan:
        conversation = Conversation(tuple(map(_compressible, read_conversation(list(messages)).messages)))
        return self._engine.plan(conversation, Mode(mode), hot_levels=self._hot_levels, memos=self._memos, cache=cache)

    def _hot_levels(self, prefixes: Sequence[bytes]) -> bytes:
        return next((seen[:n] for n in reversed(range(len(prefixes))) if (seen := self._levels.get(prefixes[n]))), b"")


def _compressible(message: Message) -> Message:
    """Of a tool result in several parts, compression sees only the longest text."""
    texts = [part for part in message.parts if isinstance(part, TextPart)]
    if message.role != "tool" or len(texts) < 2:
        return message
    return replace(message, parts=(max(texts, key=lambda part: len(part.text)),))


def _with_text(message: dict[str, Any], text: str) -> dict[str, Any]:
    """The message as it was sent, with this in place of its longest text."""
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": text}
    sizes = [
        len(part.text) if isinstance(part, TextPart) else -1 for part in read_conversation([message]).messages[0].parts
    ]
    index = sizes.index(max(sizes))
    part = text if isinstance(content[index], str) else {**content[index], "text": text}
    return {**message, "content": [*content[:index], part, *content[index + 1 :]]}


def compress(
    messages: Sequence[dict[str, Any]],
    mode: str = "cache",
    count_tokens: TokenCounter = rough_count,
    keep_tools: Collection[str] = (),
    *,
    folds: Collection[str] | None = None,
    compressor: OwnCompressor | None = None,
) -> list[dict[str, Any]]:
    """One call, with no memory of earlier ones."""
    return Compressor(count_tokens, keep_tools, folds=folds, compressor=compressor)(messages, mode)
