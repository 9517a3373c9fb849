"""What several folds and elisions need to know about a line."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

GUTTER = re.compile(r" *(\d{1,8})(\t|→|\||:|-| )")
"""A line number, as `cat -n`, `grep -n` and the agents' own read tools write it."""

_NO_ROW = re.compile(r"\s*$|\s\s+\D|\t\D")

TROUBLE = re.compile(
    r"(?i:(?<![a-z_/-])(?:errors?|fail(?:s|ed|ures?|ing)?|fatal|panic(?:ked)?|exception|traceback|critical|denied"
    r"|refused|timed out|timeout|abort(?:ed)?|killed|segmentation fault|not found|cannot|warn(?:ing)?s?)(?![a-z_]))"
    r"|[a-z](?:Error|Exception|Warning)\b|^E  |^\s*File \"|^not ok|ERR!|[✗✘✖❌]"
)


def runs(lines: Sequence[str], key: Callable[[str], K]) -> Iterator[tuple[K, list[str]]]:
    """Each run of consecutive lines with the same key."""
    return ((value, list(group)) for value, group in groupby(lines, key))


def without_gutter(line: str) -> str:
    return line[gutter.end() :] if (gutter := GUTTER.match(line)) else line


def numbered_runs(lines: Sequence[str]) -> Iterator[tuple[int, list[re.Match[str]]]]:
    """Each run of lines that a tool has numbered: where it starts, and its gutters.

    A file's own rows may count up too, but only a tool puts a number before an empty or an indented line.
    """
    run: list[re.Match[str]] = []
    for index, line in enumerate([*lines, ""]):
        gutter = GUTTER.match(line)
        if run and not (gutter and int(gutter[1]) == int(run[-1][1]) + 1 and gutter[2] == run[-1][2]):
            if len(run) > 1 and any(_NO_ROW.match(one.string, one.end()) for one in run):
                yield index - len(run), run
            run = []
        if gutter:
            run.append(gutter)
