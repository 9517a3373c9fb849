"""JSON inside a tool result, read and written so that every number and string keeps its spelling."""

import re
from collections.abc import Iterator
from typing import NamedTuple

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_LITERAL = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null"
_LONG_ARRAY = 12
_MAX_DEPTH = 40

_TOKEN = re.compile(rf"\s*+([][{{}}:,]|{STRING}|{_LITERAL})")
_START = re.compile(r"^[\[{]", re.MULTILINE)


class Object(NamedTuple):
    keys: tuple[str, ...]
    values: list["Value"]


type Value = str | list[Value] | Object
"""A string here is a scalar as it was written, quotes and all."""


class _NotJsonError(ValueError):
    pass


class _Reader:
    def __init__(self, text: str, position: int) -> None:
        self.text, self.position = text, position

    def take(self) -> str:
        match = _TOKEN.match(self.text, self.position)
        if not match:
            raise _NotJsonError
        self.position = match.end()
        return match[1]

    def value(self, token: str, depth: int = 0) -> Value:
        if depth > _MAX_DEPTH or token in "]}:,":
            raise _NotJsonError
        if token == "[":
            return [self.value(first, depth + 1) for first in self.items("]")]
        if token != "{":
            return token
        keys, values = [], []
        for key in self.items("}"):
            if key[0] != '"' or self.take() != ":":
                raise _NotJsonError
            keys.append(key)
            values.append(self.value(self.take(), depth + 1))
        return Object(tuple(keys), values)

    def items(self, closing: str) -> Iterator[str]:
        """The first token of each item. The caller reads the rest of it."""
        token = self.take()
        while token != closing:
            yield token
            if (token := self.take()) != closing and (token != "," or (token := self.take()) == closing):
                raise _NotJsonError


def pieces(text: str) -> Iterator[str | list[Value] | Object]:
    """The text in order, with each object or array that starts a line in parsed form."""
    done = position = 0
    while start := _START.search(text, position):
        reader = _Reader(text, start.start())
        try:
            value = reader.value(reader.take())
        except _NotJsonError:
            value = None
        position = max(reader.position, start.end())  # never read the same text twice
        if value is not None:
            yield text[done : start.start()]
            yield value
            done = position
    yield text[done:]


def minified(value: Value) -> str:
    """With no spacing, except that each item of a long array has a line, so that lines can be elided."""
    if isinstance(value, str):
        return value
    if isinstance(value, Object):
        return "{" + ",".join(f"{key}:{minified(item)}" for key, item in zip(*value, strict=True)) + "}"
    items = map(minified, value)
    return f"[{','.join(items)}]" if len(value) < _LONG_ARRAY else "[\n" + ",\n".join(items) + "\n]"


def spaced(value: Value, indent: str | None, margin: str = "\n") -> str:
    """As `json.dumps` lays it out with that indent."""
    if isinstance(value, str):
        return value
    inner = margin + (indent or "")
    if isinstance(value, Object):
        ends, items = "{}", [f"{key}: {spaced(item, indent, inner)}" for key, item in zip(*value, strict=True)]
    else:
        ends, items = "[]", [spaced(item, indent, inner) for item in value]
    body = ", ".join(items) if indent is None or not items else inner + f",{inner}".join(items) + margin
    return ends[0] + body + ends[1]
