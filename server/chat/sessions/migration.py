"""Moves the records of version 1, which were JSON in safetensors files, into the database."""

import json
import logging
from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotzone.compression.conversation import Message, ToolCall
from hotzone.compression.memos import MemoStore
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.tiers import files
from hotzone.server.chat.sessions.database import RecordDatabase
from hotzone.server.chat.sessions.outline import Generated, Outline, PastTurn
from hotzone.server.chat.sessions.records import Records

log = logging.getLogger("hotzone")


def _message(role: Any, content: str, index: int | None, **fields: Any) -> Message:
    return Message.of(role, content, **fields)


# In version 1, every JSON object had one key, which named a type. A class came as pairs of field names and values.
_VALUES: dict[str, Callable[[Any], object]] = {
    "bytes": bytes.fromhex,
    "tokens": lambda ids: array("I", ids),
    "tuple": tuple,
    "dict": dict,
}
_CLASSES: dict[str, Callable[..., object]] = {
    "Message": _message,
    "ToolCall": ToolCall,
    "Generated": Generated,
    "Outline": Outline,
    "PastTurn": PastTurn,
}


def _decode(tagged: dict[str, Any]) -> object:
    ((tag, content),) = tagged.items()
    return _VALUES[tag](content) if tag in _VALUES else _CLASSES[tag](**dict(content))


def version_1_files(folder: Path) -> list[Path]:
    """Oldest first, so that a later record replaces an earlier one of its name."""
    return sorted(file for file in folder.glob(f"*{files.SUFFIX}") if file.stem.isdigit())


def migrate(folder: Path, database: RecordDatabase) -> None:
    """It takes every model's records, and evicts none. A file goes only once all that it held is safely stored."""
    for file in version_1_files(folder):
        try:
            if _import(file, database) and database.is_stored and database.sync():
                file.unlink()
        except (OSError, ValueError, LookupError, TypeError) as error:
            log.warning("Passing over the records in %s: %s", file.name, error)
    with suppress(OSError):  # It is not there, or something else is in it.
        folder.rmdir()


def _import(file: Path, database: RecordDatabase) -> bool:
    header, data = files.read(file)
    no_memos, written = MemoStore().of(read_only=True), True
    for owner, (kind, name), value, _, used_at in json.loads(data.tobytes(), object_hook=_decode):
        scope = Scope(*owner)
        records = Records(database, header["model"], scope, no_memos)
        match kind:
            case "levels":  # These are a whole turn's, and whoever reads them cuts them to the prefix's length.
                records.put_levels(value, {name: len(value)})
            case "reply":
                records.put_reply(name, value)
            case "tool" | "tools":
                records.put_tools(kind, name, [value] if kind == "tool" else value)
            case "dialogue" | "seen in":
                records.put_links(kind, name, value if kind == "dialogue" else [value])
            case "turn":
                records.put_turn(name, value)
        written &= database.write(scope.api_key, records.take_unwritten(), used_at, clearings=0, evicts=False)
    return written
