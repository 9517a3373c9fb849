"""Calls whose arguments are JSON: Qwen2.5 and Qwen3, Llama 3, and Mistral."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from hotzone.server.chat.reply.tool_formats.base import CallFormat, Calls, Function, after_tag, parameters_of
from hotzone.server.chat.reply.tool_formats.json_grammar import BLANK, LooseJson, strict_arguments
from hotzone.server.chat.reply.tool_formats.lark import Lark, one_of
from hotzone.server.chat.reply.tool_formats.source import END, SPACE, Reading, Source, either_way
from hotzone.server.chat.reply.tool_formats.values import ValueReader, repaired
from hotzone.server.engine.request import CALL_END, REPLY_START

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = {"name", "type", "id", *_ARGUMENT_KEYS}
_ARGUMENT_KEY = f'"({"|".join(_ARGUMENT_KEYS)})"'
_TYPE = f'("type"{BLANK}:{BLANK}"function"{BLANK},{BLANK})?'  # Llama 3 often starts with this.
_ID = r'/, "id": "[A-Za-z0-9]{9}"/?'


def _loaded(text: str | None) -> Any:
    return json.loads(text) if text and text.startswith('"') else None


def _read_value(source: Source, end_of_call: str) -> Reading[str | None]:
    parts: list[str] = []
    is_whole = yield from ValueReader(source, parts.append, end_of_call).read()
    return "".join(parts) if is_whole else None


def _read_object(source: Source, calls: Calls, form: CallFormat) -> Reading[bool]:
    """`{"name": ..., "arguments": ...}`, with its keys in any order. Returns whether it was a whole call."""
    yield from source.skip()
    if not (yield from source.accept("{")):
        return False
    fields: dict[str, str | None] = {}

    def name() -> str | None:
        value = _loaded(fields.get("name"))
        if not fields.keys() <= _CALL_KEYS:  # It is data, such as a tool's definition or a package's.
            return None
        return value if value and (value in calls.functions or not form.bare) else None

    streamed = False
    while True:
        yield from source.skip(SPACE + ",")
        if (quote := (yield from source.peek())) not in ('"', "'"):
            break
        source.take(1)
        key, _ = yield from source.read_until(quote)
        yield from source.skip(SPACE + ":")
        may_stream = key in _ARGUMENT_KEYS and not (streamed or form.is_list)
        if may_stream and (known := name()) and (yield from source.peek()) == "{":
            if not (streamed := (yield from form.read_arguments(source, calls, known))):
                return False
        else:
            fields[key] = yield from _read_value(source, form.end_of_call)
    closed = yield from source.accept("}")
    if streamed or not closed or not (known := name()):
        return streamed
    written = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None if form.bare else "null")
    text = "{}" if written in ("null", '""') else _loaded(written) or written
    arguments = text and repaired(text, parameters_of(known, calls))
    if not (arguments and arguments.startswith("{")):
        return False
    identifier = _loaded(fields.get("id"))
    calls.start(known, identifier if identifier and identifier.isalnum() else None)
    calls.arguments(arguments)
    calls.finish()
    return True


def _strict_object(lark: Lark, function: Function, *, key: str = "arguments", before: str = "", more: str = "") -> str:
    """What comes `before` it is part of its first literal, because llguidance's lexer never goes back."""
    head = f'{before}{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{key}": '
    return f"{lark.exactly(head)} {strict_arguments(lark, function.parameters)} {more} {lark.exactly('}')}"


def _loose_object(lark: Lark, names: Sequence[str], form: CallFormat) -> str:
    """Outside a list, a call is whole once its arguments are."""
    values, closing = LooseJson(lark, form.closing), f"{lark.marker(form.closing)}?" if form.closing else ""
    name = lark.terminal(f'/"name"{BLANK}:{BLANK}/ {lark.any_of(json.dumps(n, ensure_ascii=False) for n in names)}')
    start, key = rf"/{BLANK}\{{{BLANK}{_TYPE}/", f"/{_ARGUMENT_KEY}{BLANK}:{BLANK}/"
    comma, brace = f"/{BLANK},{BLANK}/", rf"/{BLANK}\}}{BLANK}/"
    identifier = f'({comma} /"id"{BLANK}:{BLANK}"[A-Za-z0-9]{{1,40}}"/)?' if form.is_list else ""
    end = f"{lark.terminal(f'{identifier} {brace}')}{'' if form.is_list else '?'}"
    name_last = lark.terminal(f"{comma} {name}")
    choices = [
        f"{lark.terminal(f'{start} {name} {comma} {key}')} ({values.arguments} {end} | {values.slipped})",
        f"{lark.terminal(f'{start} {key}')} ({values.arguments} {name_last} {end} | {values.slipped})",
        lark.terminal(f"{start} {name} {identifier} {brace}"),
    ]
    return f"{one_of(choices)} {closing}"


class TaggedJsonCalls(CallFormat):
    opening, closing = "<tool_call>", "</tool_call>"
    markers = (closing,)
    untagged, is_json = '{"name"', True

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        if (yield from _read_object(source, calls, self)):
            yield from source.skip(SPACE + "}")

    def strict_call(self, lark: Lark, function: Function) -> str:
        return " ".join((_strict_object(lark, function, before="\n"), lark.exactly("\n", "</tool_call>")))

    def loose_call(self, lark: Lark, names: Sequence[str]) -> str:
        return _loose_object(lark, names, self)

    def trigger(self, spelt: Callable[[str], str]) -> str:
        return after_tag(spelt(self.opening), r"\{")


class BareJsonCalls(CallFormat):
    """Llama 3. With nothing to announce it, an object is a call only if it names one of the tools."""

    opening = "<|python_tag|>"
    bare = True

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        if (yield from _read_object(source, calls, self)):
            yield from source.skip(SPACE + ";,}")

    def strict_call(self, lark: Lark, function: Function) -> str:
        return _strict_object(lark, function, key="parameters")

    def loose_call(self, lark: Lark, names: Sequence[str]) -> str:
        return _loose_object(lark, names, self)

    def calls(self, lark: Lark, call: str, *, several: bool) -> str:
        return rf'{call} (("; " | "\n")? {call})*' if several else call

    def trigger(self, spelt: Callable[[str], str]) -> str:
        head = rf'\{{\s*{_TYPE}"name"\s*:\s*"[^"]*"\s*,\s*{_ARGUMENT_KEY}\s*:'
        return rf"{re.escape(spelt(self.opening))}(?=\s*\{{)|(?:{REPLY_START}\s*|{CALL_END}[\s;,}}]*)(?={head})"


class MistralListCalls(CallFormat):
    """Mistral 7B and Nemo. The model writes each call's id last, so a call is passed on once it is whole."""

    opening = "[TOOL_CALLS]"
    is_list = True

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        yield from source.skip()
        yield from source.accept("[")
        while (yield from _read_object(source, calls, self)):
            yield from source.skip(SPACE + ",")
        yield from source.accept("]")

    def strict_call(self, lark: Lark, function: Function) -> str:
        return _strict_object(lark, function, more=_ID)

    def loose_call(self, lark: Lark, names: Sequence[str]) -> str:
        return _loose_object(lark, names, self)

    def calls(self, lark: Lark, call: str, *, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return f'" "? "[" {call} {more} "]"?'

    def trigger(self, spelt: Callable[[str], str]) -> str:
        return rf"{re.escape(spelt(self.opening))}\s*(?:\[|(?=\{{))|{CALL_END}[\s,]*(?=\{{)"


class MistralCalls(CallFormat):
    opening = "[TOOL_CALLS]"
    markers = ("[ARGS]", "[CALL_ID]")

    @property
    def end_of_call(self) -> str:
        return f"{END}|{either_way(self.opening)}"

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        name, identifier = (yield from source.read_word("{[")).strip(), None
        if (yield from source.accept("[CALL_ID]")):
            identifier = yield from source.read_word("{[")
        yield from source.accept("[ARGS]")
        yield from source.skip()
        if name and (yield from source.peek()) == "{":
            yield from self.read_arguments(source, calls, name, identifier)

    def strict_call(self, lark: Lark, function: Function) -> str:
        return f"{lark.exactly(function.name, '[ARGS]')} {strict_arguments(lark, function.parameters)}"

    def loose_call(self, lark: Lark, names: Sequence[str]) -> str:
        values, identifier = LooseJson(lark, None), f"({lark.exactly('[CALL_ID]')} /[A-Za-z0-9]{{1,40}}/)?"
        return f"{lark.any_of(names)} {identifier} {lark.exactly('[ARGS]')} ({values.object} | {values.slipped})"
