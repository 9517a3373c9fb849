"""White space that only lines things up: in JSON, and before line numbers."""

import re
from collections.abc import Callable

from hotzone.compression.classify import ContentKind
from hotzone.compression.folds.fold import Context, Fold, Lines
from hotzone.compression.text import json_text

_GUTTER_WIDTH = 6  # of `cat -n` and `nl`, and of the editors that imitate them
_PADDED_NUMBER = re.compile(r" +(?=\d+(?:[\t→ ]|\r?$))")
_NUMBER = re.compile(r"\d+(?=[\t→ ]|\r?$)")


def _rewrite_json(lines: Lines, write: Callable[[json_text.Value], str]) -> Lines:
    return "".join(map(write, json_text.pieces("\n".join(lines)))).split("\n")


def _minify(lines: Lines, context: Context) -> Lines:
    return _rewrite_json(lines, json_text.minified)


def _indent(lines: Lines, context: Context, indent: str | None) -> Lines:
    return _rewrite_json(lines, lambda value: json_text.spaced(value, indent))


def _unpad_numbers(lines: Lines, context: Context) -> Lines:
    if not context.origin.gutter:
        return lines
    return [line[padding.end() :] if (padding := _PADDED_NUMBER.match(line)) else line for line in lines]


def _pad_numbers(lines: Lines, context: Context, layout: None) -> Lines:
    return [" " * (_GUTTER_WIDTH - number.end()) + line if (number := _NUMBER.match(line)) else line for line in lines]


JSON = Fold("json", frozenset({ContentKind.DATA}), _minify, _indent, layouts=(None, "  ", "    ", "\t", " "))
GUTTERS = Fold("gutters", frozenset({ContentKind.FILE}), _unpad_numbers, _pad_numbers)
