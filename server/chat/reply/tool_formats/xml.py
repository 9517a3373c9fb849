"""Calls of Qwen3.5 and Qwen3-Coder. A value is bare text, so only its schema says whether it is a string."""

import json
from contextlib import suppress

from hotzone.server.chat.reply.tool_formats.base import CallFormat, Calls, Function
from hotzone.server.chat.reply.tool_formats.lark import (
    Lark,
    Schema,
    alternatives,
    is_required,
    listed_values,
    one_of,
    properties_of,
    resolved,
)
from hotzone.server.chat.reply.tool_formats.source import Reading, Source

_END = "\n</parameter>"
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def _types(schema: Schema, root: Schema) -> set[str]:
    """Empty if anything goes."""
    kinds = set()
    for choice in alternatives(schema, root):
        kinds |= {_TYPES.get(type(value), "string") for value in listed_values(choice) or ()}
        kinds |= {choice["type"]} if isinstance(choice.get("type"), str) else set()
    return kinds | ({"integer"} if "number" in kinds else set())


def _as_json(text: str, kinds: set[str]) -> str:
    spelt = _PYTHON.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        value = json.loads(spelt)
        json.dumps(value, allow_nan=False)
        if "string" not in kinds or _TYPES.get(type(value)) in kinds:
            return spelt
    return json.dumps(text, ensure_ascii=False)


class XmlCalls(CallFormat):
    opening = "<tool_call>"
    markers = ("</tool_call>",)

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        yield from source.skip()
        if not (yield from source.accept("<function=")):
            return
        name, end = yield from source.read_until(">")
        if not (end and name.strip()):
            return
        calls.start(name := name.strip())
        root = calls.functions[name].parameters if name in calls.functions else {}
        calls.arguments("{")
        separator = ""
        while True:
            yield from source.skip()
            if not (yield from source.accept("<parameter=")):
                break
            key, _ = yield from source.read_until(">")
            calls.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            if not (
                yield from self._read_value(source, calls, _types(resolved(properties_of(root).get(key), root), root))
            ):
                return  # cut off: the arguments stay unfinished, so that no client runs half a call
        if (yield from source.accept("</function>")) or (yield from source.accept("</tool_call>")):
            calls.arguments("}")
            yield from source.skip()
            yield from source.accept("</tool_call>")

    def _read_value(self, source: Source, calls: Calls, kinds: set[str]) -> Reading[bool]:
        yield from source.accept("\n")
        if kinds != {"string"}:
            text, end = yield from source.read_until(_END, _END[1:])
            calls.arguments(_as_json(text, kinds))
            return bool(end)
        calls.arguments('"')
        end = yield from source.stream_until(
            lambda text: calls.arguments(json.dumps(text, ensure_ascii=False)[1:-1]), _END, _END[1:]
        )
        calls.arguments('"' if end else "")
        return bool(end)

    def call(self, lark: Lark, function: Function) -> str:
        root, parts = function.parameters, [lark.exactly(f"\n<function={function.name}>\n")]
        for key, schema in properties_of(root).items():
            choices = alternatives(resolved(schema, root), root)
            value = one_of([self._value(lark, choice, function.strict) for choice in choices])
            parameter = lark.exactly(f"<parameter={key}>\n") + f" {value} " + lark.exactly("\n")
            parts.append(parameter if is_required(key, root) else f"({parameter})?")
        return " ".join([*parts, lark.exactly("</function>\n", "</tool_call>")])

    def _value(self, lark: Lark, schema: Schema, strict: bool) -> str:
        if values := listed_values(schema):
            return one_of(
                [lark.exactly((value if isinstance(value, str) else json.dumps(value)) + _END) for value in values]
            )
        if schema.get("type", "string") == "string":
            return lark.text_until(_END)
        return f"{lark.json(schema, strict=strict)} {lark.exactly(_END)}"
