"""Paths that share a directory, one to a line or in the blocks of `ls -R`."""

import re
from collections.abc import Iterator
from os.path import splitext

from hotzone.compression.folds import Fold, Pays, cheaper, expanding
from hotzone.compression.lines import runs

_NAME = r"[^\s{}/]+/?"
_PATH = re.compile(rf"((?:[^\s{{}}/]*+/)*?)({_NAME})(?<![:,])")
_SIBLINGS = re.compile(rf"([^\s{{}}]*/|)\{{({_NAME}(?: {_NAME})+)\}}$")
_BLOCK = re.compile(rf"([^\s{{}}]+:) \{{({_NAME}(?: {_NAME})*)\}}$")
_STEMS = re.compile(r"\{([^{}]+)\}(\.\w+)")
_FILE_NAME = re.compile(r"[^\s{}/]*\.[A-Za-z]\w*")


def _directory(line: str) -> str | None:
    return path[1] if len(line) < 500 and (path := _PATH.fullmatch(line)) else None


def _apply_siblings(lines: list[str], pays: Pays) -> list[str]:
    result: list[str] = []
    for directory, group in runs(lines, _directory):
        # With no directory to show it, the words must themselves look like files.
        if len(group) > 1 and (
            directory or (directory == "" and len(group) > 4 and any(map(_FILE_NAME.fullmatch, group)))
        ):
            group = cheaper(group, [f"{directory}{{{' '.join(line[len(directory) :] for line in group)}}}"], pays)
        result += group
    return result


def _apply_blocks(lines: list[str], pays: Pays) -> list[str]:
    """A block is a directory and a colon, its names, and an empty line."""
    result: list[str] = []
    start = None
    for line in lines:
        if not line and start is not None and len(result) > start + 1:
            result[start:] = [f"{result[start]} {{{' '.join(result[start + 1 :])}}}"]
            start = None
            continue
        if line.endswith(":") and _directory(line[:-1]) is not None:
            start = len(result)
        elif _directory(line) != "":
            start = None
        result.append(line)
    return cheaper(lines, result, pays)


def _expand_siblings(marker: re.Match[str], before: list[str], after: Iterator[str]) -> list[str]:
    return [marker[1] + name for name in marker[2].split(" ")]


def _expand_block(marker: re.Match[str], before: list[str], after: Iterator[str]) -> list[str]:
    return [marker[1], *marker[2].split(" "), ""]


def _apply_extensions(lines: list[str], pays: Pays) -> list[str]:
    """Inside the braces that the other two folds wrote."""

    def fold(line: str) -> str:
        match = _SIBLINGS.match(line) or _BLOCK.match(line)
        if not match:
            return line
        words = []
        for extension, names in runs(match[2].split(" "), lambda name: splitext(name)[1]):
            stems = " ".join(name.removesuffix(extension) for name in names)
            words += [f"{{{stems}}}{extension}"] if len(names) > 2 and extension[1:].isalnum() else names
        return line[: match.start(2) - 1] + (
            words[0] if len(words) == 1 and words[0][0] == "{" else f"{{{' '.join(words)}}}"
        )

    return cheaper(lines, list(map(fold, lines)), pays)


def _invert_extensions(lines: list[str]) -> list[str]:
    def names(match: re.Match[str]) -> str:
        words = " ".join(stem + match[2] for stem in match[1].split(" "))
        return f"{{{words}}}" if match.end() == len(match.string) else words

    return [_STEMS.sub(names, line) for line in lines]


EXTENSIONS = Fold("extensions", _STEMS, _apply_extensions, _invert_extensions)
SIBLINGS = Fold("paths", _SIBLINGS, _apply_siblings, expanding(_SIBLINGS, _expand_siblings))
DIRECTORY_BLOCKS = Fold("directories", _BLOCK, _apply_blocks, expanding(_BLOCK, _expand_block))
