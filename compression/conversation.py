"""A conversation, whatever wire format it came in."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
Tool: TypeAlias = dict[str, Any]
"""A definition in OpenAI's form: `{"type": "function", "function": {"name": ..., ...}}`."""


class ConversationError(ValueError):
    """Messages that cannot be read. The text names the place and the cause."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, unless the reply that held it was cut off."""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    index: int | None = field(default=None, compare=False)
    """Where it stands in the request's own array."""


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
