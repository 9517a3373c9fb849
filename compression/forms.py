"""A conversation's tool results in compressed form. Each depends only on its level and on the messages before it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from hotzone.compression import noise
from hotzone.compression.conversation import Conversation, Message, ToolCall, digest, leaves, with_calls
from hotzone.compression.elisions.marker import omitted_range
from hotzone.compression.folds.references import Earlier
from hotzone.compression.pipeline import Form, Level, Result, TokenCounter, compress_result
from hotzone.compression.records import Records
from hotzone.compression.router import classify, origin_of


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


class _Shown:
    """What a reference may point at. It is indexed only when a new result needs that."""

    def __init__(self) -> None:
        self.pending: list[tuple[Message, ToolCall | None]] = []
        self._earlier = Earlier()

    def index(self) -> Earlier:
        for message, call in self.pending:
            # Not an assistant's own text: a template may drop parts of that.
            if message.role == "user":
                self._earlier.add("the user message", message.content)
            elif message.role == "tool" and "\n" in message.content:
                self._earlier.add(origin_of(call).label, message.content)
            for made in message.tool_calls:
                for leaf in leaves(made.values):
                    self._earlier.add(f"the {made.name} call", str(leaf))
        self.pending.clear()
        return self._earlier


def compress_to_levels(
    conversation: Conversation,
    levels: Sequence[int],
    records: Records,
    count: TokenCounter,
    kept_tools: Collection[str],
) -> Compressed:
    messages, failures = [], 0
    forms: dict[int, Form] = {}
    shown, name = _Shown(), b""
    last_result: dict[bytes, Form] = {}  # by the call's meaning
    for index, ((message, call), level) in enumerate(zip(with_calls(conversation.messages), levels, strict=True)):
        if message.role == "tool":
            if (call.name if call else message.name) in kept_tools:
                level = Level.AS_SENT
            name = digest(name, message.meaning, call.meaning if call else b"", bytes([level]))
            form: Form | None = records.get("form", name)
            if form is None:
                # An agent that repeats a call may not have understood the short answer, so it gets all the text.
                insists = bool(
                    call and (last := last_result.get(call.meaning)) and last.abridged and level < Level.STALE
                )
                result = Result(
                    message.content,
                    classify(call, message.content),
                    min(Level(level), Level.FOLDED) if insists else Level(level),
                    len(forms) + 1,
                    None if insists else shown.index,
                )
                form = compress_result(result, count)
                failures += form.failed
                records.put("form", name, value=form, size=form.text.__sizeof__())
            forms[index] = form
            if call:
                last_result[call.meaning] = form
            if form.text != message.content:
                message = replace(message, content=form.text)
        elif message.role != "system":
            name = digest(name, message.meaning)
        messages.append(message)
        shown.pending.append((message, call))
    return Compressed(replace(conversation, messages=tuple(messages)), bytes(levels), forms, failures)


def omitted_text(original: Conversation, compressed: Compressed, identifier: str) -> str | None:
    """What the marker with this id stands for, taken from the original result."""
    for index, form in compressed.forms.items():
        if "elision" in form.steps and (lines := omitted_range(form.text, identifier)):
            message, call = list(with_calls(original.messages))[index]
            return "\n".join(noise.clean(message.content, classify(call, message.content))[lines])
    return None
