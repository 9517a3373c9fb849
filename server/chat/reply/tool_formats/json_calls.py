"""Calls whose arguments are JSON: Qwen2.5 and Qwen3, Llama 3, and Mistral."""

import json
from typing import Any

from hotzone.server.chat.reply.tool_formats.base import CallFormat, Calls, Function
from hotzone.server.chat.reply.tool_formats.lark import Lark
from hotzone.server.chat.reply.tool_formats.source import Reading, Source

_ARGUMENT_KEYS = ("arguments", "parameters")


def _loaded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _read_object(source: Source, calls: Calls, *, streamed: bool = True, known_only: bool = False) -> Reading[bool]:
    """`{"name": ..., "arguments": ...}`, with its keys in any order. Returns whether it was a call."""
    yield from source.skip()
    if not (yield from source.accept("{")):
        return False
    fields: dict[str, str] = {}

    def name() -> str | None:
        value = _loaded(fields.get("name", ""))
        return value if value and isinstance(value, str) and (value in calls.functions or not known_only) else None

    started = False
    while True:
        yield from source.skip(" \t\r\n,")
        if (yield from source.peek()) != '"':
            break
        key = (yield from source.read_json()).strip('"')
        yield from source.skip(" \t\r\n:")
        if (
            streamed
            and not started
            and key in _ARGUMENT_KEYS
            and (known := name())
            and (yield from source.peek()) == "{"
        ):
            started = True
            calls.start(known)
            yield from source.stream_json(calls.arguments)
        else:
            fields[key] = yield from source.read_json()
    closed = yield from source.accept("}")
    arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None)
    if not started and closed and (known := name()) and (arguments or not known_only):
        started = True
        identifier, unquoted = _loaded(fields.get("id", "")), _loaded(arguments or "null")
        calls.start(known, identifier if isinstance(identifier, str) and identifier.isalnum() else None)
        calls.arguments(
            unquoted if isinstance(unquoted, str) else arguments if arguments and arguments != "null" else "{}"
        )
    return started


def _object(lark: Lark, function: Function, key: str = "arguments", more: str = "") -> str:
    head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{key}": '
    return f"{lark.exactly(head)} {lark.json(function.parameters, strict=function.strict)} {more} {lark.exactly('}')}"


class TaggedJsonCalls(CallFormat):
    opening = "<tool_call>"
    markers = ("</tool_call>",)

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        if (yield from _read_object(source, calls)):
            yield from source.skip(" \t\r\n}")
            yield from source.accept("</tool_call>")

    def call(self, lark: Lark, function: Function) -> str:
        return " ".join((lark.exactly("\n"), _object(lark, function), lark.exactly("\n", "</tool_call>")))


class BareJsonCalls(CallFormat):
    """Llama 3. With nothing to announce it, an object is a call only if it names one of the tools."""

    opening = "<|python_tag|>"
    bare = True

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        while (yield from _read_object(source, calls, known_only=True)):
            yield from source.skip(" \t\r\n;,")
            source.taken = []  # what follows is text, unless it is one more call

    def call(self, lark: Lark, function: Function) -> str:
        return _object(lark, function, "parameters")

    def calls(self, lark: Lark, call: str, *, several: bool) -> str:
        return rf'{call} (("; " | "\n") {call})*' if several else call


class MistralListCalls(CallFormat):
    """Mistral 7B and Nemo. The model writes each call's id last, so a call is passed on once it is whole."""

    opening = "[TOOL_CALLS]"

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        yield from source.skip()
        yield from source.accept("[")
        while (yield from _read_object(source, calls, streamed=False)):
            yield from source.skip(" \t\r\n,")
        yield from source.accept("]")

    def call(self, lark: Lark, function: Function) -> str:
        return _object(lark, function, more=r'/, "id": "[A-Za-z0-9]{9}"/?')

    def calls(self, lark: Lark, call: str, *, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return f'" "? "[" {call} {more} "]"'


class MistralCalls(CallFormat):
    opening = "[TOOL_CALLS]"
    markers = ("[ARGS]", "[CALL_ID]")

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        name, end = yield from source.read_until("[ARGS]", "[CALL_ID]")
        identifier = None
        if end == "[CALL_ID]":
            identifier, end = yield from source.read_until("[ARGS]")
        if end and name.strip():
            calls.start(name.strip(), identifier)
            yield from source.skip()
            yield from source.stream_json(calls.arguments)

    def call(self, lark: Lark, function: Function) -> str:
        return f"{lark.exactly(function.name, '[ARGS]')} {lark.json(function.parameters, strict=function.strict)}"
