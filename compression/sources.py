"""The text that a prompt already shows, filed by its subject: the file that it is from, or the command that printed it.

A reference points only at earlier text of its own subject. Models read that as "unchanged", a thing that they know.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from hotzone.compression.classify import Kind, Origin
from hotzone.compression.conversation import ToolCall
from hotzone.compression.lines import GUTTER, without_gutter

_OLD_TEXT_KEY = re.compile(r"old|search|find|before", re.IGNORECASE)
_HERE_DOCUMENT = re.compile(r"""<<\s*["'](\w+)["'][^\n]*\n(.*?)\n\1$""", re.DOTALL | re.MULTILINE)


class Place(NamedTuple):
    """Where a line stands in an earlier text."""

    texts: list[str]
    """That text's lines, in one of the readings of `readings_of`."""
    position: int
    number: int | None
    """The line number that is shown beside it."""


def readings_of(lines: list[str]) -> list[list[str]]:
    """The lines as they are, and without what may be a tool's line numbers, whether or not a space follows those."""
    lines = [line.removesuffix("\r") for line in lines]
    bare = [without_gutter(line) for line in lines]
    if bare == lines:
        return [lines]
    numbered = [(line, text) for line, text in zip(lines, bare, strict=True) if line != text]
    if all(line.removesuffix(text).endswith(":") and text[:1] in ("", " ") for line, text in numbered):
        return [lines, bare, [text[line != text :] for line, text in zip(lines, bare, strict=True)]]
    return [lines, bare]


class Subject:
    """All that the prompt shows of one file or one command."""

    def __init__(self) -> None:
        self._places: defaultdict[str, list[Place]] = defaultdict(list)
        self._unindexed: list[str] = []
        self._edits: list[tuple[str, set[str]]] = []

    def add(self, text: str) -> None:
        self._unindexed.append(text)

    def add_edit(self, old_texts: list[str], new_texts: list[str]) -> None:
        kept = {line.strip() for text in new_texts for line in text.split("\n")}
        for text in old_texts:
            removed = {line.strip() for line in text.split("\n")} - kept - {""}
            self._edits.append((text.replace("\r\n", "\n"), removed))
        self._unindexed += new_texts

    def places_of(self, line: str) -> list[Place]:
        # Most subjects never come up again, so their text is indexed only when one does.
        for lines in (text.split("\n") for text in self._unindexed):
            numbers = [(gutter := GUTTER.match(one)) and int(gutter[1]) for one in lines]
            for texts in readings_of(lines):
                for position, (text, number) in enumerate(zip(texts, numbers, strict=True)):
                    self._places[text].append(Place(texts, position, number))
        self._unindexed.clear()
        return self._places.get(line, [])

    def surviving(self, lines: list[str]) -> set[str]:
        """What an edit meant to remove, if the lines still hold its old text. The model has to see that it failed."""
        texts = ["\n".join(reading) for reading in readings_of(lines)] if self._edits else []
        return {line for old, removed in self._edits if any(old in text for text in texts) for line in removed}


class Sources:
    def __init__(self) -> None:
        self._files: defaultdict[str, dict[str, Subject]] = defaultdict(dict)  # by base name, then by path
        self._commands: defaultdict[str, Subject] = defaultdict(Subject)
        self._open_file: str | None = None

    def add_call(self, call: ToolCall, origin: Origin) -> None:
        """The text that a call writes to a file. Its result need not repeat that."""
        file = self.file_of(origin)
        if origin.command is None:
            self._open_file = file or self._open_file
        if not origin.changes:
            return
        if origin.command is None and file:
            texts = [(bool(_OLD_TEXT_KEY.search(key)), text) for key, text in _texts(call.values)]
            self._subject_for(file).add_edit(
                [text for is_old, text in texts if is_old], [text for is_old, text in texts if not is_old]
            )
        elif origin.file and (document := _HERE_DOCUMENT.search(origin.command or "")):
            self._subject_for(origin.file).add(document[2])
        else:  # a change that we cannot follow, so the next read of any file that it names is shown whole
            for name in [name for name in self._files if name in call.arguments]:
                self._files[name] = {path: Subject() for path in self._files[name]}

    def file_of(self, origin: Origin) -> str | None:
        """Some editors keep a file open, and their later calls do not name it."""
        is_editor = origin.kind is Kind.FILE and origin.command is None
        return origin.file or (self._open_file if is_editor else None)

    def add_result(self, origin: Origin, text: str) -> None:
        if file := self.file_of(origin):
            self._subject_for(file).add(text)
        elif origin.command:
            self._commands[origin.command].add(text)

    def of_command(self, command: str) -> Subject | None:
        return self._commands.get(command)

    def of_file(self, path: str) -> tuple[str, Subject] | None:
        """With the shortest name that no other file in the prompt ends in."""
        namesakes = self._files.get(posixpath.basename(path), {})
        known = self._known_as(path)
        if known is None:
            return None
        others = ["/" + other for other in namesakes if other != known]
        parts = known.split("/")
        endings = ("/".join(parts[start:]) for start in reversed(range(len(parts))))
        name = next((name for name in endings if not any(other.endswith("/" + name) for other in others)), None)
        return None if name is None else (name, namesakes[known])

    def _known_as(self, path: str) -> str | None:
        """An agent may name a file by its absolute path at one time and by a relative one at another."""
        namesakes = self._files.get(posixpath.basename(path), {})
        if path in namesakes:
            return path
        same = [other for other in namesakes if _abbreviates(path, other) or _abbreviates(other, path)]
        return same[0] if len(same) == 1 else None

    def _subject_for(self, path: str) -> Subject:
        return self._files[posixpath.basename(path)].setdefault(self._known_as(path) or path, Subject())


def _abbreviates(relative: str, absolute: str) -> bool:
    return absolute.startswith("/") and absolute.endswith("/" + relative)


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a call's arguments with its key, in an order that does not depend on how they were written."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name in sorted(value):
            yield from _texts(value[name], name)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
