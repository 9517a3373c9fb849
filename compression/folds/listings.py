"""Listings: the names of a directory on one line, and what paths have in common written once."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, dropwhile, groupby, takewhile, zip_longest
from typing import NamedTuple

from hotzone.compression.classify import ContentKind
from hotzone.compression.folds.fold import Context, Fold, Lines, expanding
from hotzone.compression.text.lines import runs

# A directory as `ls -R` shows it: its name and a colon, then rows of names up to an empty line or the end.
_DIRECTORY = re.compile(r"(:(\r?\n))((?:(?:[^\s:/]++[ \t]*+)++(?:\2|\Z))++)(?=\2|\Z)")
_COLUMN_GAP, _NARROWEST, _TAB_STOP = 2, 3, 8

_ROOT_NOTE = re.compile(r"\[the next (\d+) directories are in (/[^\s:]*)\]")
_ANY_HEADING = re.compile(r"[^\s:]+:\r?")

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


def _drop_root(lines: Lines, context: Context) -> Lines:
    """`ls -R /some/long/root` starts the heading of every directory with that root."""
    headings = (index for index, line in enumerate(lines) if _ANY_HEADING.fullmatch(line))
    places = list(dropwhile(lambda index: not lines[index].startswith("/"), headings))
    if not places:
        return lines
    result, root = list(lines), lines[places[0]].rstrip("\r:/") + "/"
    # A client that cuts the middle out of long output can leave a part of a heading, so each run has its own note.
    for is_inside, group in groupby(places[1:], lambda index: lines[index].startswith(root)):
        if is_inside and len(run := list(group)) >= _FEWEST_NAMES:
            for index in run:
                result[index] = lines[index].removeprefix(root)
            result[run[0]] = f"[the next {len(run)} directories are in {root}]\n{result[run[0]]}"
    return context.cheaper(lines, "\n".join(result).split("\n"))


def _restore_root(note: re.Match[str], before: Lines, after: Iterator[str]) -> Lines:
    result, left = [], int(note[1])
    while left and (line := next(after, None)) is not None:
        is_heading = bool(_ANY_HEADING.fullmatch(line))
        result.append(note[2] * is_heading + line)
        left -= is_heading
    return result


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
DIRECTORIES = Fold("directories", frozenset({ContentKind.LISTING}), _join_names, _lay_out_names, _SCREENS)
ROOT = Fold("root", frozenset({ContentKind.LISTING}), _drop_root, expanding(_ROOT_NOTE, _restore_root))
PATHS = Fold("paths", frozenset({ContentKind.LISTING}), _group_paths, expanding(_HEADING, _whole_paths))
