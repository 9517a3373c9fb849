"""Hits of a search, or a compiler's messages, grouped by file."""

import re
from collections.abc import Iterator
from itertools import islice

from hotzone.compression.folds import Fold, Pays, cheaper, expanding
from hotzone.compression.lines import runs

_HIT = re.compile(r"([\w./@+~-]{1,300}?\.[A-Za-z]\w{0,9})(?::(?!:)|-(?=\d+-)|(?=\(\d+,\d+\)))")
_CONTEXT = re.compile(r"\d+-")
_POSITION = re.compile(r"\(\d+,\d+\)")
_MARKER = re.compile(r"\[(\d+) lines from (\S+)\]$")


def _apply(lines: list[str], pays: Pays) -> list[str]:
    result: list[str] = []
    for file, group in runs(lines, lambda line: (hit := _HIT.match(line)) and hit[1]):
        if file and len(group) > 1:
            hits = [line[len(file) + (line[len(file)] != "(") :] for line in group]
            if [_whole(file, hit) for hit in hits] == group:
                group = cheaper(group, [f"[{len(group)} lines from {file}]", *hits], pays)
        result += group
    return result


def _whole(file: str, hit: str) -> str:
    return file + ("-" if _CONTEXT.match(hit) else "" if _POSITION.match(hit) else ":") + hit


def _expand(marker: re.Match[str], before: list[str], after: Iterator[str]) -> list[str]:
    return [_whole(marker[2], hit) for hit in islice(after, int(marker[1]))]


GREP = Fold("grep", _MARKER, _apply, expanding(_MARKER, _expand))
