"""Names of files: those of one directory on one line, and paths under the directory that they share."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, takewhile, zip_longest
from typing import NamedTuple

from hotzone.compression.classify import Kind
from hotzone.compression.folds.fold import Context, Fold, Lines, expanding
from hotzone.compression.lines import runs

# A directory as `ls -R` shows it: its name and a colon, then rows of names up to an empty line or the end.
_DIRECTORY = re.compile(r"(:(\r?\n))((?:(?:[^\s:/]++[ \t]*+)++(?:\2|\Z))++)(?=\2|\Z)")
_COLUMN_GAP, _NARROWEST, _TAB_STOP = 2, 3, 8

_PATH = re.compile(r"([^\s:]+/)[^\s:/]+/?\r?")
_HEADING = re.compile(r"([^\s:]+/):$")
_FEWEST_NAMES = 3


class _Screen(NamedTuple):
    """How `ls` was set up. With no width, it writes one name a line."""

    width: int = 0
    tabs: bool = False


def _rewrite_directories(lines: Lines, rewrite: Callable[[Lines], Lines]) -> Lines:
    def rewritten(block: re.Match[str]) -> str:
        heading, ending, rows = block.groups()
        return heading + ending.join(rewrite(rows.splitlines())) + ending * rows.endswith(ending)

    text = "\n".join(lines)
    return _DIRECTORY.sub(rewritten, text).split("\n")


def _join_names(lines: Lines, context: Context) -> Lines:
    def joined(rows: Lines) -> Lines:
        downwards = chain(*zip_longest(*(row.split() for row in rows)))
        return [" ".join(filter(None, downwards))]

    return _rewrite_directories(lines, joined)


def _lay_out_names(lines: Lines, context: Context, screen: _Screen) -> Lines:
    return _rewrite_directories(lines, lambda rows: _in_columns(" ".join(rows).split(), screen))


def _in_columns(names: list[str], screen: _Screen) -> Lines:
    """As GNU ls does it: in the most columns that fit, each two wider than its longest name."""
    for count in range(min(len(names), screen.width // _NARROWEST), 1, -1):
        height = -(-len(names) // count)
        widths = [max(map(len, names[top : top + height])) + _COLUMN_GAP for top in range(0, len(names), height)]
        # The last column has no gap after it, and one that stays empty still takes the least width.
        unused = _NARROWEST * (count - len(widths)) or -_COLUMN_GAP
        if sum(widths) + unused < screen.width:
            return [_row(names[row::height], widths, screen.tabs) for row in range(height)]
    return names


def _row(names: list[str], widths: list[int], tabs: bool) -> str:
    row, position, stop = "", 0, 0
    for name, width in zip(names[:-1], widths, strict=False):
        row, position, stop = row + name, stop + len(name), stop + width
        while position < stop:
            use_tab = tabs and stop // _TAB_STOP > (position + 1) // _TAB_STOP
            row += "\t" if use_tab else " "
            position += _TAB_STOP - position % _TAB_STOP if use_tab else 1
    return row + names[-1]


def _group_paths(lines: Lines, context: Context) -> Lines:
    result: Lines = []
    for directory, group in runs(lines, lambda line: (path := _PATH.fullmatch(line)) and path[1]):
        if directory and len(group) >= _FEWEST_NAMES:
            group = context.cheaper(group, [f"{directory}:", *(line[len(directory) :] for line in group), ""])
        result += group
    return result


def _whole_paths(heading: re.Match[str], before: Lines, after: Iterator[str]) -> Lines:
    return [heading[1] + name for name in takewhile(bool, after)]


_SCREENS = (_Screen(), *(_Screen(width, tabs) for width in (80, 120, 160, 200) for tabs in (True, False)))
DIRECTORIES = Fold("directories", frozenset({Kind.LISTING}), _join_names, _lay_out_names, _SCREENS)
PATHS = Fold("paths", frozenset({Kind.LISTING}), _group_paths, expanding(_HEADING, _whole_paths))
