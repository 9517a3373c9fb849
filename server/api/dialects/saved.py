"""Reads a request that was saved to a file, where no route says which dialect it is in."""

from typing import Any

from hotzone.server.api.dialects.anthropic_messages import MessagesBody
from hotzone.server.api.dialects.chat_body import ChatBody
from hotzone.server.api.dialects.openai_chat import ChatCompletionBody
from hotzone.server.api.dialects.responses_request import ResponsesBody
from hotzone.server.chat.types import ChatRequest
from hotzone.server.engine.request import Sampling

_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def read_request(fields: dict[str, Any]) -> ChatRequest:
    return _dialect(fields).checked(fields).request(Sampling(), None)


def _dialect(fields: dict[str, Any]) -> type[ChatBody]:
    if "input" in fields and "messages" not in fields:
        return ResponsesBody
    blocks = (block for message in _objects(fields.get("messages")) for block in _objects(message.get("content")))
    is_anthropic = (
        "system" in fields
        or any("input_schema" in tool for tool in _objects(fields.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return MessagesBody if is_anthropic else ChatCompletionBody


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
