"""JSON inside a tool result, read so that every number and string keeps its spelling."""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from hotzone.compression.elisions.marker import OMITTED

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
LITERAL = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null"
LONG_ARRAY = 12
_MAX_DEPTH = 40

_TOKEN = re.compile(rf"\s*+({OMITTED.pattern}|[][{{}}:,]|{STRING}|{LITERAL})")
_START = re.compile(r"^[\[{]", re.MULTILINE)


class Object(NamedTuple):
    keys: tuple[str, ...]
    values: list["Value"]


Value: TypeAlias = str | list["Value"] | Object
"""A string here is a scalar as it was written, quotes and all, or the marker of an elision."""


class NotJsonError(ValueError):
    pass


class Reader:
    token_pattern = _TOKEN

    def __init__(self, text: str, position: int) -> None:
        self.text, self.position = text, position

    def take(self) -> str:
        match = self.token_pattern.match(self.text, self.position)
        if not match:
            raise NotJsonError
        self.position = match.end()
        return match[1]

    def value(self, token: str, depth: int = 0) -> Value:
        if depth > _MAX_DEPTH or token in "]}:,":
            raise NotJsonError
        if token == "[":
            return [self.value(first, depth + 1) for first in self.items("]")]
        if token != "{":
            return token
        keys, values = [], []
        for first in self.items("}"):
            keys.append(self.key(first))
            if self.take() != ":":
                raise NotJsonError
            values.append(self.value(self.take(), depth + 1))
        return Object(tuple(keys), values)

    def key(self, token: str) -> str:
        if token[0] != '"':
            raise NotJsonError
        return token

    def items(self, closing: str) -> Iterator[str]:
        """The first token of each item. The caller reads the rest of it."""
        token = self.take()
        while token != closing:
            yield token
            if is_omission(token):  # it stands for whole lines, commas included
                token = self.take()
            elif (token := self.take()) != closing and (token != "," or (token := self.take()) == closing):
                raise NotJsonError


def is_omission(value: Value) -> bool:
    return isinstance(value, str) and len(value) > 1 and bool(OMITTED.fullmatch(value))


def pieces(text: str) -> Iterator[tuple[str, Value | None]]:
    """The text in order, cut around each object or array that starts a line."""
    done = position = 0
    while start := _START.search(text, position):
        reader = Reader(text, start.start())
        try:
            value = reader.value(reader.take())
        except NotJsonError:
            value = None
        position = max(reader.position, start.end())  # never read the same text twice
        if value and not isinstance(value, str):
            yield text[done : start.start()], None
            yield text[start.start() : position], value
            done = position
    yield text[done:], None


def write(value: Value) -> str:
    """With no spacing, except that each item of a long array has a line, so that lines can be elided."""
    if isinstance(value, str):
        return value
    if isinstance(value, Object):
        return "{" + ",".join(f"{key}:{write(item)}" for key, item in zip(*value, strict=True)) + "}"
    if len(value) < LONG_ARRAY and not any(map(is_omission, value)):
        return f"[{','.join(map(write, value))}]"
    *rest, last = value
    return "[\n" + "".join(write(item) + ("\n" if is_omission(item) else ",\n") for item in rest) + write(last) + "\n]"


def respace(lines: list[str]) -> list[str]:
    """A short value may be a line of a log that only looks like JSON, and is left alone."""
    parts = pieces("\n".join(lines))
    return "".join(text if value is None or len(text) < 40 else write(value) for text, value in parts).split("\n")
