"""What a model is asked about tool output, and how its reply is checked."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from hotzone.compression.conversation import Message, Tool, ToolCall
from hotzone.compression.openai_format import write_message

_SYSTEM = "You are a coding agent. Answer briefly from the tool results, or call a tool when asked to act."


def _tool(name: str, description: str, *parameters: str) -> Tool:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_TOOLS = {
    tool["function"]["name"]: tool
    for tool in (
        _tool("bash", "Run a shell command.", "command"),
        _tool("read", "Read a file.", "path"),
        _tool("write", "Create a file.", "path", "content"),
        _tool("edit", "Replace exact text in a file.", "path", "old_text", "new_text"),
        _tool("run_test", "Run one test by its name or its full id.", "test_id"),
        _tool("list_orders", "List the orders."),
        _tool("cancel_order", "Cancel an order.", "order_id"),
    )
}


@dataclass(frozen=True)
class Item:
    form: Literal["question", "action"]
    request: str
    expected: str
    """The right answer, or the right call in words."""
    check: Callable[[Message], bool]


@dataclass
class Scene:
    """A short history of tool calls. Its items are each asked after it, so they share its place in the cache."""

    task: str
    tool_names: tuple[str, ...]
    history: list[Message] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)

    def call(self, name: str, arguments: dict[str, str], result: str) -> None:
        call = ToolCall(f"call{len(self.history):05}", name, json.dumps(arguments))
        self.history += [Message("assistant", tool_calls=(call,)), Message.of("tool", result, tool_call_id=call.id)]

    @property
    def tools(self) -> list[Tool]:
        return [_TOOLS[name] for name in self.tool_names]

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [
            write_message(one) for one in (Message.of("system", _SYSTEM), Message.of("user", self.task), *self.history)
        ]


def question(request: str, answer: str, rivals: Collection[str] = ()) -> Item:
    """The reply must hold the answer whole, and no rival: otherwise listing everything would pass."""

    def check(reply: Message) -> bool:
        wrong = (rival for rival in rivals if rival != answer and not _mentions(f"{request} {answer}", rival))
        return _mentions(reply.content, answer) and not any(_mentions(reply.content, rival) for rival in wrong)

    return Item("question", f"{request} Answer from the output above, without a tool.", answer, check)


def _mentions(text: str, value: str) -> bool:
    return bool(re.search(rf"(?<![\w-])(?<!\d\.){re.escape(value)}(?![\w-]|\.\w)", text))


def action(request: str, tool: str, expected: str, works: Callable[[dict[str, Any]], bool]) -> Item:
    """The reply's first call must be to the tool, with arguments that work. Nothing that a model wrote is run."""

    def check(reply: Message) -> bool:
        return any(call.name == tool and works(call.values) for call in reply.tool_calls[:1])

    return Item("action", request, f"{tool} {expected}", check)


def names_file(argument: object, root: str, path: str) -> bool:
    """Whether a path argument leads to `path`, from the working directory `root`."""
    return posixpath.normpath(posixpath.join(root, str(argument))) == posixpath.join(root, path)


def read_action(request: str, root: str, path: str) -> Item:
    return action(request, "read", path, lambda call: names_file(call.get("path"), root, path))


def edit_action(request: str, *, root: str, path: str, before: str, after: str) -> Item:
    """The old text must stand in the file exactly once, and replacing it must give the file that was asked for."""

    def works(call: dict[str, Any]) -> bool:
        old, new = str(call.get("old_text")), str(call.get("new_text"))
        return names_file(call.get("path"), root, path) and before.count(old) == 1 and before.replace(old, new) == after

    return action(request, "edit", path, works)
