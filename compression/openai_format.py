"""Conversations in OpenAI's chat format, as requests and recorded sessions hold them."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from hotzone.compression.conversation import Conversation, ConversationError, Message, Role, Tool, ToolCall

T = TypeVar("T")

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_FIELDS = dict.fromkeys(["text", "input_text", "output_text", "reasoning_text", "summary_text"], "text") | {
    "refusal": "refusal"
}
_JSON_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}


def expect(value: object, kind: type[T], place: str) -> T:
    if not isinstance(value, kind):
        raise ConversationError(f"{place} must be {_JSON_NAMES[kind]}")
    return value


def optional_text(item: Mapping[str, Any], key: str, place: str) -> str | None:
    return None if item.get(key) is None else expect(item[key], str, f"{place}.{key}")


def read_conversation(messages: object, tools: object = None) -> Conversation:
    items = enumerate(expect(messages, list, "messages"))
    return Conversation(tuple(_message(item, index) for index, item in items), read_tools(tools))


def read_tools(items: object) -> tuple[Tool, ...]:
    tools = tuple(_tool(item, f"tools[{index}]") for index, item in enumerate(expect(items or [], list, "tools")))
    names = Counter(tool["function"]["name"] for tool in tools)
    if repeated := next((name for name, count in names.items() if count > 1), None):
        raise ConversationError(f"two tools are named {repeated!r}")
    return tools


def read_role(item: Mapping[str, Any], place: str) -> Role:
    role = expect(item.get("role"), str, f"{place}.role")
    if role not in _ROLES:
        raise ConversationError(f"{place}.role is {role!r}, but must be one of {', '.join(_ROLES)}")
    return _ROLES[role]


def read_text(content: object, place: str) -> str:
    """Content that is null, a string or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ConversationError(f"{place} must be a string or an array of parts")
    return "\n".join(read_part(part, f"{place}[{index}]") for index, part in enumerate(content))


def is_text(part: object) -> bool:
    """Whether a content part has its words in `text`, unlike an image, a sound or a file."""
    if isinstance(part, dict):
        return _TEXT_FIELDS.get(str(part.get("type") or "text")) == "text"
    return isinstance(part, str)


def read_part(part: object, place: str) -> str:
    if isinstance(part, str):
        return part
    fields = expect(part, dict, place)
    kind = optional_text(fields, "type", place) or "text"
    if kind not in _TEXT_FIELDS:
        raise ConversationError(f"{place} has the type {kind!r}: only text is supported, not images, audio or files")
    return expect(fields.get(_TEXT_FIELDS[kind]), str, f"{place}.{_TEXT_FIELDS[kind]}")


def write_message(message: Message) -> dict[str, Any]:
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": [write_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def write_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _message(item: object, index: int) -> Message:
    place = f"messages[{index}]"
    fields = expect(item, dict, place)
    calls = expect(fields.get("tool_calls") or [], list, f"{place}.tool_calls")
    return Message(
        read_role(fields, place),
        read_text(fields.get("content"), f"{place}.content"),
        optional_text(fields, "reasoning_content", place) or optional_text(fields, "reasoning", place) or None,
        tuple(_call(call, f"{place}.tool_calls[{number}]") for number, call in enumerate(calls)),
        optional_text(fields, "tool_call_id", place),
        optional_text(fields, "name", place),
        index,
    )


def _call(item: object, place: str) -> ToolCall:
    fields = expect(item, dict, place)
    function = expect(fields.get("function"), dict, f"{place}.function")
    arguments = function.get("arguments") or "{}"
    return ToolCall(
        optional_text(fields, "id", place) or "",
        expect(function.get("name"), str, f"{place}.function.name"),
        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
    )


def _tool(item: object, place: str) -> Tool:
    tool = expect(item, dict, place)
    function = expect(tool.get("function"), dict, f"{place}.function")
    expect(function.get("name"), str, f"{place}.function.name")
    expect(function.get("parameters") or {}, dict, f"{place}.function.parameters")
    return {key: value for key, value in tool.items() if key != "cache_control"}
