"""Calls of Gemma 4: like JSON, but with bare keys, and with raw strings between two marker tokens."""

import json
import re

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
from hotzone.server.chat.reply.tool_formats.source import Reading, Sink, Source

_QUOTE = '<|"|>'
_CLOSING = "<tool_call|>"
_LITERAL = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null")
_MAX_DEPTH = 32
_DESCRIBED_DEPTH = 6  # a grammar follows a schema this far, which also ends recursive ones


def _transcribe(source: Source, sink: Sink, depth: int = 0) -> Reading[bool]:
    """Pass one value on as JSON. Returns whether it was whole."""
    yield from source.skip()
    if (yield from source.accept(_QUOTE)):
        sink('"')
        whole = bool(
            (yield from source.stream_until(lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1]), _QUOTE))
        )
        sink('"' * whole)
        return whole
    for opening, closing in ("{}", "[]"):
        if depth < _MAX_DEPTH and (yield from source.accept(opening)):
            sink(opening)
            return (yield from _transcribe_items(source, sink, closing, depth))
    word = (yield from source.read_word(",}]")).strip()
    word = "null" if word == "None" else word
    sink(word if _LITERAL.fullmatch(word) else json.dumps(word, ensure_ascii=False))
    return bool(word)


def _transcribe_items(source: Source, sink: Sink, closing: str, depth: int) -> Reading[bool]:
    separator = ""
    while True:
        yield from source.skip(" \t\r\n,")
        if (yield from source.accept(closing)):
            sink(closing)
            return True
        sink(separator)
        separator = ", "
        if closing == "}":
            quoted = yield from source.accept(_QUOTE)
            key = (yield from source.read_until(_QUOTE))[0] if quoted else (yield from source.read_word(":")).strip()
            if not (yield from source.accept(":")):
                return False
            sink(json.dumps(key, ensure_ascii=False) + ": ")
        if not (yield from _transcribe(source, sink, depth + 1)):
            return False


class GemmaCalls(CallFormat):
    opening = "<|tool_call>"
    markers = (_CLOSING, _QUOTE)
    end_of_turn = "<|tool_response>"

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        if (yield from source.accept("call:")) and (name := (yield from source.read_word("{")).strip()):
            calls.start(name)
            yield from _transcribe(source, calls.arguments)
            yield from source.accept(_CLOSING)

    def call(self, lark: Lark, function: Function) -> str:
        arguments = _Values(lark, function).of(function.parameters, 0)
        return f"{lark.exactly(f'call:{function.name}')} {arguments} {lark.exactly(_CLOSING)}"


class _Values:
    def __init__(self, lark: Lark, function: Function) -> None:
        self._lark, self._root, self._strict = lark, function.parameters, function.strict
        self._string = lark.rule(f"{lark.exactly(_QUOTE)} {lark.text_until(_QUOTE)}")
        self._any = lark.name()
        scalar = lark.json({"type": ["number", "boolean", "null"]}, strict=True)
        self._object = lark.rule(self._repeated("{", rf'/\w+/ ":" {self._any}', "}"))
        lark.rule(one_of([self._string, scalar, self._object, self._repeated("[", self._any, "]")]), self._any)

    def of(self, schema: object, depth: int) -> str:
        if depth > _DESCRIBED_DEPTH:
            return self._any
        return self._lark.rule(
            one_of([self._typed(one, depth) for one in alternatives(resolved(schema, self._root), self._root)])
        )

    def _typed(self, schema: Schema, depth: int) -> str:
        lark = self._lark
        if values := listed_values(schema):
            return one_of(
                [lark.exactly(_QUOTE, v, _QUOTE) if isinstance(v, str) else lark.exactly(json.dumps(v)) for v in values]
            )
        match schema.get("type"):
            case "string":
                return self._string
            case "array":
                return self._repeated("[", self.of(schema.get("items"), depth + 1), "]")
            case "object":
                return self._members(schema, depth) if "properties" in schema else self._object
            case "integer" | "number" | "boolean" | "null":
                return lark.json(schema, strict=self._strict)
        return self._any

    def _repeated(self, opening: str, item: str, closing: str) -> str:
        return f'"{opening}" ({item} ("," {item})*)? "{closing}"'

    def _members(self, schema: Schema, depth: int) -> str:
        """In sorted order, as the template writes them. Built from the last: `first` has no comma before it."""
        first = later = ""
        for key, value in sorted(properties_of(schema).items(), key=lambda item: item[0].lower(), reverse=True):
            member = f"{self._lark.exactly(key + ':')} {self.of(value, depth + 1)}"
            if is_required(key, schema):
                first, later = f"{member} {later}", f'"," {member} {later}'
            else:
                first, later = f"{member} {later} | {first}" if first else f"({member})?", f'("," {member})? {later}'
            first, later = self._lark.rule(first), self._lark.rule(later)
        return f'"{{" {first} "}}"'
