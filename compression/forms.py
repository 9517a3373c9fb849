"""A conversation's tool results in compressed form. Each depends only on its level and on the messages before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hotzone.compression.classify import origin_of
from hotzone.compression.conversation import Conversation, Message, ToolCall, digest, with_calls
from hotzone.compression.elisions.choice import Level
from hotzone.compression.folds.sources import Sources
from hotzone.compression.memos import Memos
from hotzone.compression.pacing import checkpoint
from hotzone.compression.pipeline import Form, Result, TokenCounter, compress_result, open_result
from hotzone.compression.policy import Policy

_UNCHANGED = Form("")


class Compressed(NamedTuple):
    conversation: Conversation
    levels: bytes
    """A Level for each message."""
    forms: dict[int, Form]
    """By the index of their message."""
    failures: int
    """Of compressors, while these forms were made."""

    @property
    def saved(self) -> int:
        return sum(form.saved for form in self.forms.values())

    def forms_digest(self, messages: int) -> bytes:
        """A name for the tool results among the first messages."""
        return digest(*(form.text for index, form in self.forms.items() if index < messages))

    def omitted_text(self, identifier: str) -> str | None:
        """What the marker with this id stands for."""
        return next((form.omitted[identifier] for form in self.forms.values() if identifier in form.omitted), None)


class Shown:
    """The messages so far, as the model gets them. They are indexed only when a new result needs that."""

    def __init__(self) -> None:
        self._pending: list[tuple[Message, ToolCall | None, bool]] = []
        self._sources = Sources()

    def add(self, message: Message, answers: ToolCall | None, form: Form | None) -> None:
        self._pending.append((message, answers, bool(form and form.refers)))

    def sources(self) -> Sources:
        for message, call, refers in self._pending:
            checkpoint()
            if message.role == "tool":
                output, _, origin = open_result(message.content, call)
                self._sources.add_result(origin, output, refers=refers)
            for made in message.tool_calls:
                self._sources.add_call(made, origin_of(made))
        self._pending.clear()
        return self._sources


def compress_to_levels(
    conversation: Conversation, levels: Sequence[int], *, policy: Policy, memos: Memos, count: TokenCounter
) -> Compressed:
    messages, failures = [], 0
    forms: dict[int, Form] = {}
    shown, name = Shown(), b""
    last_result: dict[bytes, tuple[int, Form]] = {}  # by the call's content hash, with the result's number
    for index, ((message, call), level) in enumerate(zip(with_calls(conversation.messages), levels, strict=True)):
        if message.role == "tool":
            if (call.name if call else message.name) in policy.kept_tools:
                level = Level.AS_SENT
            name = digest(name, message.content_hash, call.content_hash if call else b"", bytes([level]))
            number = len(forms) + 1
            # Most results stay as sent, and for those the memo holds no second copy of the text.
            form: Form | None = memos.get("form", name)
            if form is _UNCHANGED:
                form = Form(message.content)
            elif form is None:
                checkpoint()
                result = Result(message.content, call, Level(level), number, shown.sources)
                if call and call.content_hash in last_result and _insists(result, *last_result[call.content_hash]):
                    result = result._replace(level=min(result.level, Level.FOLDED), sources=None)
                form = compress_result(result, policy, count)
                failures += form.failed
                memo = form if form.saved else _UNCHANGED
                memos.put("form", name, value=memo, size=memo.size)
            forms[index] = form
            if call:
                last_result[call.content_hash] = number, form
            if form.text != message.content:
                message = message.with_text(form.text)
        elif message.role != "system":
            name = digest(name, message.content_hash)
        messages.append(message)
        shown.add(message, call, forms.get(index))
    return Compressed(replace(conversation, messages=tuple(messages)), bytes(levels), forms, failures)


def _insists(result: Result, last_number: int, last: Form) -> bool:
    """An agent that repeats a call after an elision, or straight after a reference, wants the whole text."""
    asks_again = last.refers and last_number == result.number - 1 and not origin_of(result.call).changes
    return result.level < Level.STALE and bool(last.omitted or asks_again)
