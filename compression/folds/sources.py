"""The text that a prompt already shows, filed by its subject: the file that it is from, or the command that printed it.

A reference points only at earlier text of its own subject. Models read that as "unchanged", a thing that they know.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from hotzone.compression.classify import Origin
from hotzone.compression.conversation import ToolCall
from hotzone.compression.folds.subject import Subject

_OLD_TEXT_KEY = re.compile(r"old|search|find|before", re.IGNORECASE)
_HERE_DOCUMENT = re.compile(r"""<<\s*["'](\w+)["'][^\n]*\n""")  # only a quoted one is written as it stands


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
            self._subject_for(origin.file).add(document.string[document.end() :].partition(f"\n{document[1]}")[0])
        else:  # a change that we cannot follow, so the next read of any file that it names is shown whole
            arguments = "\n".join(text for _, text in _texts(call.values))
            for name in [name for name in self._files if name in arguments]:
                self._files[name] = {path: Subject() for path in self._files[name]}

    def file_of(self, origin: Origin) -> str | None:
        """The file that a result shows. A command that writes a file shows only what its other programs print."""
        if origin.command and origin.changes:
            return None
        return self._open_file if origin.uses_open_file else origin.file

    def add_result(self, origin: Origin, text: str, *, refers: bool) -> None:
        if file := self.file_of(origin):
            self._subject_for(file).add(text, origin.gutter, refers=refers)
        elif origin.command:
            self._commands[origin.command].add(text, origin.gutter, refers=refers)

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
