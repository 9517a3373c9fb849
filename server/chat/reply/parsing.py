"""Parts a reply into reasoning, text and tool calls, as it streams."""

import secrets
import string
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from hotzone.compression.conversation import Message, ToolCall
from hotzone.server.chat.prompt.template import Thinking
from hotzone.server.chat.reply.events import Arguments, CallStarted, Content, Reasoning, Text
from hotzone.server.chat.reply.tool_formats.base import CallFormat, Function
from hotzone.server.chat.reply.tool_formats.source import TOKEN_SIGN, Reading, Source


class Syntax(NamedTuple):
    """What one reply may hold."""

    token_markers: Collection[str]
    thinking: Thinking | None
    starts_in_thought: bool
    calls: CallFormat | None
    functions: Mapping[str, Function]


def call_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class ReplyParser:
    def __init__(self, syntax: Syntax, choice: int = 0) -> None:
        self.functions = syntax.functions
        self._syntax, self._choice = syntax, choice
        self._source = Source(syntax.token_markers)
        self._events: list[Content] = []
        self._space = ""  # held back: it belongs to the text only if more text follows
        self._called = False
        self._reading = self._read()

    def feed(self, text: str, *, last: bool = False) -> list[Content]:
        self._source.append(text, last=last)
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def start(self, name: str, identifier: str | None = None) -> None:
        self._called, self._space, self._source.taken = True, "", None
        self._events.append(CallStarted(self._choice, identifier or call_id(), name))

    def arguments(self, json_text: str) -> None:
        if json_text:
            self._events.append(Arguments(self._choice, json_text))

    def _write(self, kind: type[Text | Reasoning], text: str) -> None:
        if body := text.rstrip():
            self._events.append(kind(self._choice, self._space + body))
            self._space = ""
        self._space += text[len(body) :]

    def _read(self) -> Reading[None]:
        source, calls = self._source, self._syntax.calls
        self._space = yield from source.skip()
        yield from self._read_thought()
        at_call = bool(calls and calls.bare and (yield from source.peek()) == "{")
        openings = [calls.opening] if calls else []
        while True:
            source.taken = None
            if not at_call and not (yield from source.stream_until(partial(self._write, Text), *openings)):
                break
            assert calls
            source.taken = [] if at_call else [calls.opening]
            at_call = False
            yield from calls.read(source, self)
            self._write(Text, "".join(source.taken or ()).replace(TOKEN_SIGN, ""))
        if self._space and not self._called:
            self._events.append(Text(self._choice, self._space))

    def _read_thought(self) -> Reading[None]:
        source, thinking = self._source, self._syntax.thinking
        if not thinking or not (self._syntax.starts_in_thought or (yield from source.accept(thinking.opening))):
            return
        if not self._syntax.starts_in_thought:
            yield from source.accept(thinking.label)
        yield from source.skip()
        self._space = ""
        yield from source.stream_until(partial(self._write, Reasoning), thinking.closing)
        self._space = ""
        yield from source.skip("\r\n")


def message_of(events: Iterable[Content]) -> Message:
    reasoning: list[str] = []
    text: list[str] = []
    calls: list[tuple[CallStarted, list[str]]] = []
    for event in events:
        if isinstance(event, CallStarted):
            calls.append((event, []))
        else:
            (text if isinstance(event, Text) else reasoning if isinstance(event, Reasoning) else calls[-1][1]).append(
                event.text
            )
    made = tuple(ToolCall(call.id, call.name, "".join(parts)) for call, parts in calls)
    return Message.of("assistant", "".join(text), reasoning="".join(reasoning) or None, tool_calls=made)
