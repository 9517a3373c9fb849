"""Removes what only lays text out on a screen. This is all that a fold's inverse does not bring back."""

import re
from itertools import chain, zip_longest

from hotzone.compression import json_text
from hotzone.compression.lines import numbered_runs, runs
from hotzone.compression.router import Kind

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]|\x1b\[\?25[hl]")
_RUBBED_OUT = re.compile(r"[-\\|/]\x08(?: \x08)?")  # a spinner
_PROGRESS = re.compile(r"\d ?%|\d ?/ ?\d|\d ?[kKMG]i?B\b|\dit\b|[⠁-⣿━█]|^\s*$")
_RULER = re.compile(r"(?<!\S)([-=_*#─━═])\1{11,}(?!\S)")
_COLUMN_GAP = re.compile(r"\t[ \t]*| [ \t]+")
_TABLE_ROW = re.compile(r"[|│]")
_TABLE_RULE = re.compile(r"[-=+|:─┼┬┴├┤┌┐└┘ ]+")
# A line that is not the file's own and yet ends in CR LF shows that a terminal added the CR to every line.
_TERMINAL_HEADING = re.compile(r"\A(?:\D.*\n)*?\D.*\r\n *(\d+)[\t: ].*\r\n *\d+[\t: ]|^diff --git .*\r\n", re.MULTILINE)
_HTML = re.compile(r"<!doctype html|<html[\s>]", re.IGNORECASE)
_PREFORMATTED = re.compile(r"<(/?)(?:pre|textarea|script)\b", re.IGNORECASE)


def clean(text: str, kind: Kind) -> list[str]:
    if kind is not Kind.FILE:
        text = _COLOUR.sub("", text)
    if kind in (Kind.FILE, Kind.EXCERPT):
        return _unpad_gutters(
            (text.replace("\r\n", "\n") if _TERMINAL_HEADING.search(text[:600]) else text).split("\n")
        )
    lines = [_final_state(line) for line in _RUBBED_OUT.sub("", text).split("\n")]
    if kind is Kind.LISTING:
        return _one_name_a_line(lines)
    lines = json_text.respace(lines)
    lines = _unindent_html(lines) if is_html(text) else lines
    return _unpad_tables([line if line[:1] in '{["' else _RULER.sub(r"\1\1\1\1", line) for line in lines])


def is_html(text: str) -> bool:
    return bool(_HTML.search(text[:2000]))


def _final_state(line: str) -> str:
    """A carriage return also ends a line in some files, so only what looks like progress counts as overwritten."""
    if "\r" not in line:
        return line
    *earlier, last = line.rstrip("\r").split("\r")
    return "\r".join([*(state for state in earlier if not _PROGRESS.search(state)), last])


def _unpad_gutters(lines: list[str]) -> list[str]:
    for start, run in numbered_runs(lines):
        # Tools pad to five or six places. Less may be the file's own indentation.
        if run[0].end(1) in (5, 6) and run[0][2] != ":":
            lines[start : start + len(run)] = (gutter.string[gutter.start(1) :].lstrip("0") for gutter in run)
    return lines


def _one_name_a_line(lines: list[str]) -> list[str]:
    """Undo the columns of `ls`, which are read downwards."""

    def is_row(line: str) -> bool:
        return bool(line) and line[-1] != ":" and all(cell and " " not in cell for cell in _COLUMN_GAP.split(line))

    result: list[str] = []
    for are_rows, group in runs(lines, is_row):
        rows = [_COLUMN_GAP.split(line) for line in group]
        widths = [len(row) for row in rows]
        # Rows of `ls` differ by one cell at most. Other tables, such as those of `du`, start with a number.
        if (
            are_rows
            and widths == sorted(widths, reverse=True)
            and widths[0] - widths[-1] <= 1
            and not any(row[0][0].isdigit() for row in rows)
        ):
            names = [name for name in chain(*zip_longest(*rows)) if name]
            group = names if _in_order(names) else group
        result += group
    return result


def _in_order(names: list[str]) -> bool:
    """Sorted by bytes or as a locale would. Only that shows that the cells are one list, not a table."""
    letters = [re.sub(r"[\W_]", "", name).lower() for name in names]
    return names == sorted(names) or letters == sorted(letters)


def _unpad_tables(lines: list[str]) -> list[str]:
    def tidy(line: str) -> str:
        if _TABLE_RULE.fullmatch(line):
            return re.sub(r"([-=─])\1{3,}", r"\1\1\1", line)
        return "".join(f" {cell.strip()} " if "  " in cell else cell for cell in re.split(r"([|│])", line))

    result: list[str] = []
    for framed, group in runs(lines, lambda line: len(_TABLE_ROW.findall(line)) >= 2 or line.count("-+") >= 2):
        is_table = framed and len(group) >= 3 and any(_TABLE_RULE.fullmatch(line) for line in group)
        result += map(tidy, group) if is_table else group
    return result


def _unindent_html(lines: list[str]) -> list[str]:
    result, preformatted = [], False
    for line in lines:
        if preformatted or line.strip():
            result.append(line if preformatted else line.lstrip())
        if tags := _PREFORMATTED.findall(line):
            preformatted = not tags[-1]
    return result
