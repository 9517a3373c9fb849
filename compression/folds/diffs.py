"""The header of a git diff, which spells its file's path four times."""

import re
from collections.abc import Iterator

from hotzone.compression.folds import Fold, Pays, cheaper, expanding

_MARKER = re.compile(r"\[diff of (\S+)(?:, new with mode (\d+))?, index ([\w. ]+)\](\r?)$")
_HEADER = re.compile(r"diff --git a/(\S+) b/\1(\r?)\n(?:new file mode (\d+)\r?\n)?index ([\w. ]+)")


def _apply(lines: list[str], pays: Pays) -> list[str]:
    result: list[str] = []
    index = 0
    while index < len(lines):
        old = new = lines[index : index + 1]
        if old[0].startswith("diff --git") and (header := _HEADER.match("\n".join(lines[index : index + 3]))):
            path, ending, mode, hashes = header.groups()
            whole = _header(path, mode, hashes, ending)
            if lines[index : index + len(whole)] == whole:
                old, new_file = whole, f", new with mode {mode}" if mode else ""
                new = cheaper(old, [f"[diff of {path}{new_file}, index {hashes}]{ending}"], pays)
        result += new
        index += len(old)
    return result


def _header(path: str, mode: str | None, hashes: str, ending: str) -> list[str]:
    created, source = ([f"new file mode {mode}"], "/dev/null") if mode else ([], f"a/{path}")
    lines = [f"diff --git a/{path} b/{path}", *created, f"index {hashes}", f"--- {source}", f"+++ b/{path}"]
    return [line + ending for line in lines]


def _expand(marker: re.Match[str], before: list[str], after: Iterator[str]) -> list[str]:
    return _header(*marker.groups())


DIFF_HEADERS = Fold("diff headers", _MARKER, _apply, expanding(_MARKER, _expand))
