"""JSON without the quotes that it does not need, and with the keys of like objects written once."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from hotzone.compression import json_text
from hotzone.compression.elisions.marker import OMITTED
from hotzone.compression.folds import Fold, Pays
from hotzone.compression.json_text import LITERAL, STRING, Object, Value, is_omission

_LABEL = "[JSON] "
_MARKER = re.compile(rf"^{re.escape(_LABEL)}", re.MULTILINE)
_TABLE = "[rows of"
# A colon inside a word, as in a time or a URL, is not a separator: those are followed by white space.
_WORD = r"[\w@#$/+.-](?:[\w@#$%&/+=?~'.-]|:(?=\S)| (?=\w))*+"
_BARE = re.compile(_WORD)
_LOOKS_LITERAL = re.compile(rf"{LITERAL}|[\d.+-]+(?<!-\d\d)|None|True|False")

Columns: TypeAlias = tuple[tuple[str, "Columns | None"], ...]
"""Keys, each with its own columns if its values are like objects too."""


def _scalar(text: str) -> str:
    inner = text[1:-1]
    return inner if text[0] == '"' and _BARE.fullmatch(inner) and not _LOOKS_LITERAL.fullmatch(inner) else text


def _columns(values: list[Value]) -> Columns | None:
    objects = [value for value in values if isinstance(value, Object)]
    if len(objects) < max(2, len(values)) or not objects[0].keys or any(o.keys != objects[0].keys for o in objects):
        return None
    return tuple((key, _columns([o.values[n] for o in objects])) for n, key in enumerate(objects[0].keys))


def _heading(columns: Columns) -> str:
    return "(" + ", ".join(_scalar(key) + (_heading(inner) if inner else "") for key, inner in columns) + ")"


def _cells(value: Value, columns: Columns | None) -> str:
    if not (columns and isinstance(value, Object)):
        return _write(value)
    return f"({', '.join(_cells(item, inner) for item, (_, inner) in zip(value.values, columns, strict=True))})"


def _write(value: Value) -> str:
    if isinstance(value, str):
        return _scalar(value)
    if isinstance(value, Object):
        return "{" + ", ".join(f"{_scalar(key)}: {_write(item)}" for key, item in zip(*value, strict=True)) + "}"
    columns = _columns([item for item in value if not is_omission(item)])
    items = [_cells(item, columns) + ("" if is_omission(item) else ",") for item in value]
    if columns:
        return f"{_TABLE} {_heading(columns)}:\n" + "\n".join(items).removesuffix(",") + "]"
    return "[" + " ".join(items).removesuffix(",") + "]"


class _Reader(json_text.Reader):
    token_pattern = re.compile(rf"\s*+({OMITTED.pattern}|{re.escape(_TABLE)}(?= \()|[][{{}}():,]|{STRING}|{_WORD})")

    def key(self, token: str) -> str:
        return token if token[0] == '"' else f'"{token}"'

    def value(self, token: str, depth: int = 0) -> Value:
        if token == _TABLE:
            self.take()
            columns = self._read_columns()
            self.take()
            return [self._row(first, columns) for first in self.items("]")]
        is_bare = _BARE.fullmatch(token) and not re.fullmatch(LITERAL, token)
        return self.key(token) if is_bare else super().value(token, depth)

    def _read_columns(self) -> Columns:
        columns = []
        for first in self.items(")"):
            nested = self.text[self.position] == "(" and self.take()
            columns.append((self.key(first), self._read_columns() if nested else None))
        return tuple(columns)

    def _row(self, token: str, columns: Columns | None) -> Value:
        if not columns or is_omission(token):
            return self.value(token)
        cells = zip(self.items(")"), columns, strict=True)
        return Object(tuple(key for key, _ in columns), [self._row(first, inner) for first, (_, inner) in cells])


def _apply(lines: list[str], pays: Pays) -> list[str]:
    def fold(text: str, value: Value | None) -> str:
        if value is None or text != json_text.write(value):
            return text
        folded = _LABEL + _write(value)
        return folded if pays([text], [folded]) else text

    return "".join(fold(*piece) for piece in json_text.pieces("\n".join(lines))).split("\n")


def _unfolded(text: str) -> Iterator[str]:
    position = 0
    while label := _MARKER.search(text, position):
        reader = _Reader(text, label.end())
        yield text[position : label.start()] + json_text.write(reader.value(reader.take()))
        position = reader.position
    yield text[position:]


JSON = Fold("json", _MARKER, _apply, lambda lines: "".join(_unfolded("\n".join(lines))).split("\n"))
