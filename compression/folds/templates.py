"""Log lines that differ in a few words, or that share a long start. Errors and the closing lines stay whole."""

import re
from collections.abc import Iterator
from itertools import islice
from os.path import commonprefix

from hotzone.compression.folds import Fold, Pays, cheaper, expanding
from hotzone.compression.lines import TROUBLE, runs

_SLOT = "<>"
_TEMPLATE = re.compile(r"\[next (\d+) lines fill in: (.*)\]$")
_PREFIX = re.compile(r'\[next (\d+) lines start with "(.*)"\]$')
_FEWEST_LINES = 4
_MOST_SLOTS = 4
_CLOSING_LINES = 2
_SHORTEST_PREFIX = 12


def _foldable(line: str) -> bool:
    is_listing = line.endswith("}")  # in which "errors.py" is only a name
    return bool(line) and line[0] not in "[( \t" and _SLOT not in line and (is_listing or not TROUBLE.search(line))


def _apply_templates(lines: list[str], pays: Pays) -> list[str]:
    def shape(line: str) -> int:
        return line.count(" ") if _foldable(line) else 0

    result: list[str] = []
    for spaces, group in runs(lines[:-_CLOSING_LINES], shape):
        if spaces < 2 or len(group) < _FEWEST_LINES:
            result += group
            continue
        for rows, slots in _similar_rows([line.split(" ") for line in group]):
            old = [" ".join(row) for row in rows]
            fixed = [word for column, word in enumerate(rows[0]) if column not in slots]
            if len(rows) >= _FEWEST_LINES and slots and len("".join(fixed)) >= _SHORTEST_PREFIX:
                form = " ".join(_SLOT if column in slots else word for column, word in enumerate(rows[0]))
                values = [" ".join(row[column] for column in sorted(slots)) for row in rows]
                old = cheaper(old, [f"[next {len(rows)} lines fill in: {form}]", *values], pays)
            result += old
    return result + lines[-_CLOSING_LINES:]


def _similar_rows(rows: list[list[str]]) -> Iterator[tuple[list[list[str]], set[int]]]:
    """Runs of rows, each with the few columns in which its rows differ."""
    run, slots = rows[:1], set[int]()
    for row in rows[1:]:
        wider = slots | {column for column, word in enumerate(row) if word != run[0][column]}
        if len(wider) > min(_MOST_SLOTS, len(row) // 2):
            yield run, slots
            run, wider = [], set()
        run.append(row)
        slots = wider
    yield run, slots


def _fill(marker: re.Match[str], before: list[str], after: Iterator[str]) -> list[str]:
    parts = marker[2].split(_SLOT)
    rows = (line.split(" ") for line in islice(after, int(marker[1])))
    return ["".join(part + value for part, value in zip(parts, [*row, ""], strict=False)) for row in rows]


def _shared_start(first: str, second: str) -> str:
    """It ends at a separator, so that no word or number is cut."""
    common = commonprefix([first, second])
    return common[: max(common.rfind("/") + 1, common.rfind(" ") + 1, common.rfind("::") + 2 * ("::" in common))]


def _apply_prefixes(lines: list[str], pays: Pays) -> list[str]:
    result: list[str] = []
    for foldable, group in runs(lines[:-_CLOSING_LINES], _foldable):
        start = 0
        while foldable and start < len(group):
            prefix, end = group[start], start + 1
            while end < len(group):
                shorter = (
                    prefix if end > start + 1 and group[end].startswith(prefix) else _shared_start(prefix, group[end])
                )
                # A long run is not given up for one line that shares less.
                if len(shorter) < _SHORTEST_PREFIX or (len(prefix) - len(shorter)) * (end - start - 1) > 400:
                    break
                prefix, end = shorter, end + 1
            old = group[start:end]
            if len(old) >= _FEWEST_LINES:
                header = f'[next {len(old)} lines start with "{prefix}"]'
                old = cheaper(old, [header, *(line[len(prefix) :] for line in old)], pays)
            result += old
            start = end
        result += group[start:]
    return result + lines[-_CLOSING_LINES:]


def _restore_prefix(marker: re.Match[str], before: list[str], after: Iterator[str]) -> list[str]:
    return [marker[2] + line for line in islice(after, int(marker[1]))]


TEMPLATES = Fold("templates", _TEMPLATE, _apply_templates, expanding(_TEMPLATE, _fill))
PREFIXES = Fold("prefixes", _PREFIX, _apply_prefixes, expanding(_PREFIX, _restore_prefix))
