"""Recorded sessions: OpenAI messages, as JSON or JSON Lines."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hotzone.compression.conversation import Conversation, ConversationError, parse_json
from hotzone.compression.openai_format import read_conversation

SAMPLE = Path(__file__).with_name("sample_session.json")


@dataclass(frozen=True)
class Session:
    name: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]

    @property
    def conversation(self) -> Conversation:
        return read_conversation(self.messages, self.tools)

    def turns(self) -> list[int]:
        """For each turn, how many messages its request has. The next message, if there is one, is its reply."""
        replies = [index for index, message in enumerate(self.messages) if index and message["role"] == "assistant"]
        return replies or [len(self.messages)]


@dataclass(frozen=True)
class Document:
    """One request or session of a file."""

    file: Path
    name: str
    value: Any
    lines: list[int]
    """Where it starts, or where each of its messages does."""

    def read[T](self, reader: Callable[[dict[str, Any]], T]) -> T:
        """The reader's errors are given the place in the file."""
        try:
            return reader(self.value if isinstance(self.value, dict) else {"messages": self.value})
        except ValueError as error:
            index = re.match(r"messages\[(\d+)", str(error))
            line = self.lines[int(index[1]) if index and self.lines[1:] else 0]
            raise ValueError(f"{self.file}, line {line}: {error}") from error


def read_sessions(path: Path) -> list[Session]:
    """Of a file, or of the .json and .jsonl files in a folder."""
    files = sorted([*path.glob("*.json"), *path.glob("*.jsonl")]) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} has no .json or .jsonl files")
    return [one.read(partial(_session, one.name)) for file in files for one in read_documents(file)]


def read_documents(file: Path) -> list[Document]:
    """A file holds an object or an array of messages, or one of those or one message on each line."""
    try:
        values = list(_values(file.read_text(encoding="utf-8-sig")))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}, line {line}: not UTF-8 text; save it as UTF-8") from error
    except RecursionError as error:
        raise ValueError(f"{file}: the JSON is nested too deeply") from error
    except ConversationError as error:
        raise ValueError(f"{file}: {error}") from error
    if not values:
        raise ValueError(f"{file}, line 1: the file is empty")
    if all(isinstance(value, dict) and "role" in value for _, value in values):
        return [Document(file, file.stem, [value for _, value in values], [line for line, _ in values])]
    return [Document(file, f"{file.stem}:{line}" if values[1:] else file.stem, value, [line]) for line, value in values]


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line that it starts on."""
    decoder, start, line, counted = json.JSONDecoder(), re.compile(r"\S"), 1, 0
    position = 0
    while found := start.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        _, position = decoder.raw_decode(text, found.start())
        yield line, parse_json(text[found.start() : position])


def _session(name: str, fields: dict[str, Any]) -> Session:
    conversation = read_conversation(fields.get("messages"), fields.get("tools"))
    conversation.require_text()
    if not conversation.messages:
        raise ConversationError("there are no messages")
    return Session(name, fields["messages"], fields.get("tools") or [])
