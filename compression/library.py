"""Compress a list of OpenAI-style messages."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import is_text, read_conversation, read_part
from hotzone.compression.pipeline import TokenCounter
from hotzone.compression.policy import OwnCompressor, Policy
from hotzone.compression.records import RecordStore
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
        self._records = RecordStore().of()
        self.failures = 0
        """How many results were left as sent because a compressor raised an error, which was logged."""

    def __call__(
        self, messages: Sequence[dict[str, Any]], mode: str = "cache", cache: Cache | None = None
    ) -> list[dict[str, Any]]:
        """A new list, in which only the text of tool results differs."""
        plan = self._plan(messages, mode, cache)
        self._engine.finalize(plan, self._records)
        self.failures += plan.compressed.failures
        forms = plan.compressed.forms
        return [
            {**message, "content": _with_text(message["content"], forms[index].text)}
            if index in forms and forms[index].saved
            else dict(message)
            for index, message in enumerate(messages)
        ]

    def expand(self, messages: Sequence[dict[str, Any]], identifier: str, mode: str = "token") -> str:
        """The lines behind an elision's id, such as "4.21". Pass the messages and mode that were compressed."""
        text = self._plan(messages, mode, None).compressed.omitted_text(identifier)
        if text is None:
            raise ValueError(f"no elision of these messages has the id {identifier!r}")
        return text

    def _plan(self, messages: Sequence[dict[str, Any]], mode: str, cache: Cache | None) -> Plan:
        conversation = read_conversation([_compressible(message) for message in messages])
        return self._engine.plan(conversation, Mode(mode), self._records, cache)


def _compressible(message: Any) -> Any:
    """The message with just the text that compression sees: of a tool result in parts, that is the longest part."""
    if not (isinstance(message, dict) and isinstance(parts := message.get("content"), list)):
        return message
    texts = [part for part in parts if is_text(part)]
    return {**message, "content": [parts[_longest_text(parts)]] if texts and message.get("role") == "tool" else texts}


def _longest_text(parts: list[Any]) -> int:
    return max(
        (index for index, part in enumerate(parts) if is_text(part)),
        key=lambda index: len(read_part(parts[index], "content")),
    )


def _with_text(content: str | list[Any], text: str) -> str | list[Any]:
    if isinstance(content, str):
        return text
    index = _longest_text(content)
    part = text if isinstance(content[index], str) else {**content[index], "text": text}
    return [*content[:index], part, *content[index + 1 :]]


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
