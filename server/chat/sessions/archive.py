"""Keeps the records that shape prompts in the cache directory, so that a conversation is warm after a restart.

New records are appended as small files. Now and then, and whenever records must be gone, one file replaces them all.
"""

import json
import threading
import time
from array import array
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotzone.compression.conversation import Message, ToolCall
from hotzone.compression.records import Record, RecordStore
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.tiers import files
from hotzone.server.cache.tiers.files import log
from hotzone.server.chat.prompt.echoes import Generated
from hotzone.server.chat.sessions.history import HASH_ONLY_KINDS, Outline, PastTurn

# Forms, escaped messages and tokens can be made again from a request. These cannot.
_KEPT_KINDS = HASH_ONLY_KINDS | {"levels", "reply", "tool", "tools"}
_CLASSES: dict[str, type] = {
    "Message": Message,
    "ToolCall": ToolCall,
    "Generated": Generated,
    "Outline": Outline,
    "PastTurn": PastTurn,
}
"""By the names that they are stored under, which must never change."""
_TAGS = {kind: tag for tag, kind in _CLASSES.items()}
_MOST_FILES = 200


def _encode(value: Any) -> Any:
    """To JSON in which every object is a tag for a type, so that no client's data can pose as one."""
    match value:
        case bytes():
            return {"bytes": value.hex()}
        case array():
            return {"tokens": value.tolist()}
        case tuple():
            return {"tuple": [_encode(item) for item in value]}
        case list():
            return [_encode(item) for item in value]
        case dict():
            return {"dict": [[_encode(key), _encode(item)] for key, item in list(value.items())]}
    if is_dataclass(value):
        return {_TAGS[type(value)]: [[field.name, _encode(getattr(value, field.name))] for field in fields(value)]}
    return value


def _decode(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    plain: dict[str, Any] = {
        "bytes": bytes.fromhex,
        "tokens": lambda ids: array("I", ids),
        "tuple": tuple,
        "dict": dict,
    }
    return plain[tag](content) if tag in plain else _CLASSES[tag](**dict(content))


class Archive:
    def __init__(self, store: RecordStore, folder: Path, size: int, model: str) -> None:
        self._store, self._folder, self._size, self._model = store, folder, size, model
        self._new: list[Record] = []
        self._lock = threading.Lock()
        self._files = self._bytes = 0
        for file in sorted(folder.glob(f"*{files.SUFFIX}")):
            self._load(file)
        store.on_put = self._note

    def _load(self, file: Path) -> None:
        try:
            header, data = files.read(file)
            if header.get("model") != self._model:
                raise ValueError("they are another model's")
            records = [Record(Scope(*owner), *rest) for owner, *rest in json.loads(data.tobytes(), object_hook=_decode)]
        except (OSError, ValueError, LookupError, TypeError) as error:
            log.warning("Dropping the records in %s: %s", file.name, error)
            files.remove(file)
            return
        self._files, self._bytes = self._files + 1, self._bytes + len(data)
        for record in records:
            self._store.put(record)

    def _note(self, record: Record) -> None:
        if record.key[0] in _KEPT_KINDS:
            self._new.append(record)

    def flush(self, *, rewrite: bool = False) -> None:
        with self._lock:
            new = [self._new.pop(0) for _ in range(len(self._new))]
            lines = list(map(_line, new))
            replaced = []
            if rewrite or self._files >= _MOST_FILES or self._bytes + sum(map(len, lines)) > self._size // 2:
                replaced, lines, self._files, self._bytes = (
                    list(self._folder.glob(f"*{files.SUFFIX}")),
                    self._latest(),
                    0,
                    0,
                )
            if lines:
                data = np.frombuffer(b"[%b]" % b",".join(lines), np.uint8)
                self._files, self._bytes = self._files + 1, self._bytes + len(data)
                try:
                    files.write(self._folder / f"{time.time_ns()}{files.SUFFIX}", {"model": self._model}, data)
                except OSError as error:
                    log.warning("Cannot write to the cache directory: %s", error)
            for file in replaced:
                files.remove(file)

    def _latest(self) -> list[bytes]:
        """As many of the most recently used records as leave room to append."""
        lines, room = [], self._size // 3
        for record in reversed(self._store.all()):
            if record.key[0] in _KEPT_KINDS:
                if (room := room - len(line := _line(record))) < 0:
                    break
                lines.append(line)
        return lines[::-1]


def _line(record: Record) -> bytes:
    return json.dumps(_encode(list(record)), separators=(",", ":")).encode()
