"""Recorded sessions: OpenAI messages, as JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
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


def read_sessions(file: Path) -> list[Session]:
    """A file holds `{"messages", "tools"}` or an array of messages, or one of those or one message on each line."""
    try:
        values = list(_values(file.read_text(encoding="utf-8-sig")))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}, line {line}: not UTF-8 text; save it as UTF-8") from error
    except (RecursionError, ConversationError) as error:
        raise ValueError(f"{file}: the JSON is nested too deeply") from error
    if not values:
        raise ValueError(f"{file}, line 1: the file is empty")
    if all(isinstance(value, dict) and "role" in value for _, value in values):
        return [_session(file, file.stem, [value for _, value in values], [line for line, _ in values])]
    return [_session(file, f"{file.stem}:{line}" if values[1:] else file.stem, value, [line]) for line, value in values]


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line that it starts on."""
    decoder, start, line, counted = json.JSONDecoder(), re.compile(r"\S"), 1, 0
    position = 0
    while found := start.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        _, position = decoder.raw_decode(text, found.start())
        yield line, parse_json(text[found.start() : position])


def _session(file: Path, name: str, value: Any, lines: list[int]) -> Session:
    fields = value if isinstance(value, dict) else {"messages": value}
    try:
        if not read_conversation(fields.get("messages"), fields.get("tools")).messages:
            raise ConversationError("there are no messages")
    except ConversationError as error:
        index = re.match(r"messages\[(\d+)", str(error))
        raise ValueError(f"{file}, line {lines[int(index[1]) if index and lines[1:] else 0]}: {error}") from error
    return Session(name, fields["messages"], fields.get("tools") or [])
