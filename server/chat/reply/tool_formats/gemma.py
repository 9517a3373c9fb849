"""Calls of Gemma 4: like JSON, but with bare keys, and with raw strings between two marker tokens."""

import json
from collections.abc import Sequence

from hotzone.server.chat.reply.tool_formats.base import CallFormat, Calls, Function
from hotzone.server.chat.reply.tool_formats.lark import (
    ANY_TEXT,
    Lark,
    Schema,
    alternatives,
    in_order,
    is_required,
    listed_values,
    one_of,
    properties_of,
    resolved,
)
from hotzone.server.chat.reply.tool_formats.source import Reading, Source
from hotzone.server.chat.reply.tool_formats.values import RAW_QUOTE

_CLOSING = "<tool_call|>"
_DESCRIBED_DEPTH = 6  # a grammar follows a schema this far, which also ends recursive ones


class GemmaCalls(CallFormat):
    opening, closing = "<|tool_call>", _CLOSING
    markers = (_CLOSING, RAW_QUOTE)
    end_of_turn = "<|tool_response>"

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        if not (yield from source.accept("call:")):
            return
        name = (yield from source.read_word("{")).strip()
        if name and (yield from source.peek()) == "{" and (yield from self.read_arguments(source, calls, name)):
            yield from source.skip(" \t\r\n}")

    def strict_call(self, lark: Lark, function: Function) -> str:
        arguments = _Values(lark, function).of(function.parameters, 0)
        return f"{lark.exactly(f'call:{function.name}')} {arguments} {lark.exactly(_CLOSING)}"

    def loose_call(self, lark: Lark, names: Sequence[str]) -> str:
        """Bare words and every kind of quote can be read, so only the brace and the closing are held to."""
        quoted = f"({ANY_TEXT} {lark.exactly(RAW_QUOTE)})*" if lark.is_token(RAW_QUOTE) else ""
        return f"""{lark.any_of(f"call:{name}" for name in names)} "{{" {quoted} {lark.text_until(_CLOSING)}"""


class _Values:
    def __init__(self, lark: Lark, function: Function) -> None:
        self._lark, self._root = lark, function.parameters
        self._string = lark.rule(f"{lark.exactly(RAW_QUOTE)} {lark.text_until(RAW_QUOTE)}")
        self._any = lark.name()
        self._known: dict[tuple[str | int, int], str] = {}
        scalar = lark.json({"type": ["number", "boolean", "null"]}, strict=True)
        self._object = lark.rule(self._repeated("{", rf'/\w+/ ":" {self._any}', "}"))
        lark.rule(one_of([self._string, scalar, self._object, self._repeated("[", self._any, "]")]), self._any)

    def of(self, schema: object, depth: int) -> str:
        if depth > _DESCRIBED_DEPTH:
            return self._any
        # Without this, a recursive schema would get a rule for each path through it.
        reference = schema.get("$ref") if isinstance(schema, dict) else None
        key = reference if isinstance(reference, str) else id(schema), depth
        if key not in self._known:
            choices = alternatives(resolved(schema, self._root), self._root)
            self._known[key] = self._lark.rule(one_of([self._typed(one, depth) for one in choices]))
        return self._known[key]

    def _typed(self, schema: Schema, depth: int) -> str:
        lark = self._lark
        if values := listed_values(schema):
            return one_of(
                [
                    lark.exactly(RAW_QUOTE, v, RAW_QUOTE) if isinstance(v, str) else lark.exactly(json.dumps(v))
                    for v in values
                ]
            )
        match schema.get("type"):
            case "string":
                return self._string
            case "array":
                return self._repeated("[", self.of(schema.get("items"), depth + 1), "]")
            case "object":
                return self._members(schema, depth) if "properties" in schema else self._object
            case "integer" | "number" | "boolean" | "null":
                return lark.json(schema, strict=True)
        return self._any

    def _repeated(self, opening: str, item: str, closing: str) -> str:
        return f'"{opening}" ({item} ("," {item})*)? "{closing}"'

    def _members(self, schema: Schema, depth: int) -> str:
        """In sorted order, as the template writes them."""
        members = [
            (f"{self._lark.exactly(key + ':')} {self.of(value, depth + 1)}", is_required(key, schema))
            for key, value in sorted(properties_of(schema).items(), key=lambda item: item[0].lower())
        ]
        return f'"{{" {in_order(self._lark, members, ",")} "}}"'
