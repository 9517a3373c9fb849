"""A conversation, whatever wire format it came in."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Self

type Role = Literal["system", "user", "assistant", "tool"]
type Tool = dict[str, Any]
"""A definition in OpenAI's form: `{"type": "function", "function": {"name": ..., ...}}`."""

MAX_NESTING = 100
MAX_CONTAINERS = 200_000
MAX_VALUES = 2_000_000
_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


class ConversationError(ValueError):
    """Messages that cannot be read. The text names the place and the cause."""


def parse_json(text: str) -> Any:
    """A client that cuts a tool result can leave half an emoji, which no tokenizer takes. It becomes U+FFFD."""
    containers, commas = text.count("[") + text.count("{"), text.count(",")
    if containers > MAX_CONTAINERS or commas > MAX_VALUES:
        _refuse_too_many_values(text)
    try:
        value = json.loads(text)
    except RecursionError:
        raise ConversationError(_TOO_DEEP) from None
    if containers > MAX_NESTING or commas >= MAX_CONTAINERS:
        _refuse_costly_shape(value)
    return _with_whole_characters(value) if _SURROGATE_ESCAPE.search(text) else value


def _refuse_costly_shape(value: object) -> None:
    """A string in an array may stand for a content part, and so take as much memory as an object."""
    level, strings = [value], 0
    for _ in range(MAX_NESTING):
        strings += sum(isinstance(item, str) for one in level if isinstance(one, list) for item in one)
        if strings > MAX_CONTAINERS:
            raise ConversationError(f"the JSON has more than {MAX_CONTAINERS:,} strings in arrays")
        inner = (
            item
            for one in level
            for item in (one.values() if isinstance(one, dict) else one if isinstance(one, list) else ())
        )
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise ConversationError(_TOO_DEEP)


def _refuse_too_many_values(text: str) -> None:
    """A few bytes of JSON can make a hundred bytes of objects, so they are counted before any is made."""
    strings = containers = values = position = 0
    for string in _STRING.finditer(text + ' ""'):
        containers += text.count("[", position, string.start()) + text.count("{", position, string.start())
        values += text.count(",", position, string.start())
        strings, position = strings + 1, string.end()
        if containers > MAX_CONTAINERS or values > MAX_VALUES or strings > 2 * MAX_VALUES:
            raise ConversationError(
                f"the JSON has more than {MAX_CONTAINERS:,} objects and arrays, or {MAX_VALUES:,} values"
            )


def _with_whole_characters(value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_whole_characters(key): _with_whole_characters(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_characters(item) for item in value]
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) and not value.isascii() else value


def digest(*fields: str | bytes) -> bytes:
    """A name for the fields together."""
    parts = [item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in fields]
    return hashlib.sha256(b"".join([b"%d:%b" % (len(part), part) for part in parts])).digest()[:16]


def prefix_digests(digests: Iterable[bytes], start: bytes = b"") -> list[bytes]:
    """Entry n names the first n together."""
    return list(accumulate(digests, digest, initial=start))


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, unless the reply that held it was cut off."""

    @cached_property
    def values(self) -> dict[str, Any]:
        try:
            parsed = parse_json(self.arguments)
        except ValueError:
            parsed = None
        return parsed if isinstance(parsed, dict) else {"arguments": self.arguments}

    @cached_property
    def content_hash(self) -> bytes:
        """The same for two calls that differ only in their ids and in how their arguments are serialised."""
        return digest(self.name, json.dumps(self.values, sort_keys=True))


class TextPart(NamedTuple):
    text: str


class MediaPart(NamedTuple):
    """An image, a sound, a file or anything else that is not text."""

    type: str
    """As the client named it."""
    place: str
    """Where it stands in the request, for an error to name."""
    text: str | None = None
    """What it holds as text, if it is a document or the like."""


type ContentPart = TextPart | MediaPart


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[ContentPart, ...] = ()
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    index: int | None = field(default=None, compare=False)
    """Where it stands in the request's own array."""
    cache_marks: frozenset[int] = field(default=frozenset(), compare=False)
    """For how many seconds the client's `cache_control` marks ask that the prompt up to here be kept."""

    @classmethod
    def of(cls, role: Role, text: str, **fields: Any) -> Self:
        """A message of plain text."""
        return cls(role, (TextPart(text),) if text else (), **fields)

    def with_text(self, text: str) -> Self:
        """The same message, with this in place of all its text."""
        return replace(self, parts=(TextPart(text), *(part for part in self.parts if isinstance(part, MediaPart))))

    @cached_property
    def content(self) -> str:
        """Its text, with each part starting a new line."""
        return "\n".join([part.text for part in self.parts if isinstance(part, TextPart)])

    @property
    def size(self) -> int:
        """In characters."""
        return len(self.content) + len(self.reasoning or "") + sum(len(call.arguments) for call in self.tool_calls)

    @cached_property
    def content_hash(self) -> bytes:
        """Ignores ids, and the white space that clients trim from a reply."""
        if self.role != "assistant":
            return digest(self.role, self.content)
        calls = (call.content_hash for call in self.tool_calls)
        return digest(self.role, self.content.strip(), (self.reasoning or "").strip(), *calls)


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()

    def require_text(self) -> None:
        """Raises ConversationError at the first part that a text model cannot take."""
        for part in (part for message in self.messages for part in message.parts if isinstance(part, MediaPart)):
            raise ConversationError(
                f"{part.place} has the type {part.type[:100]!r}: only text is supported, not images, audio or files"
            )


def with_calls(messages: Sequence[Message]) -> Iterator[tuple[Message, ToolCall | None]]:
    """Each message, with the call that it answers. Ids may repeat between turns, or be missing."""
    unanswered: list[ToolCall] = []
    by_id: dict[str | None, ToolCall] = {}
    for message in messages:
        call = None
        if message.tool_calls:
            unanswered = list(message.tool_calls)
            by_id |= {one.id: one for one in unanswered if one.id}
        elif message.role == "tool":
            place = next((n for n, other in enumerate(unanswered) if other.id == message.tool_call_id), None)
            # A result that comes late still answers its own call, and not one that happens to be waiting.
            call = by_id.get(message.tool_call_id) if place is None else None
            if call is None and unanswered:
                call = unanswered.pop(place or 0)
        yield message, call


def leaves(value: Any) -> Iterator[Any]:
    """The scalars in a JSON value, in an order that does not depend on how its keys were written."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value
