"""Reshapes messages for templates that would refuse them, or drop them without a word.

What a template can do is found by rendering small conversations and looking for their words in the result.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hotzone.compression.conversation import Tool, digest
from hotzone.server.chat.reply import tool_formats
from hotzone.server.engine.request import RequestError

type Entry = dict[str, Any]
"""A message as templates take it."""
type Render = Callable[[list[Entry], Sequence[Tool]], str]

_TOOLS_PREAMBLE = (
    "You can call these tools:\n<tools>\n{tools}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": "tool name", "arguments": {{"key": "value"}}}}\n</tool_call>'
)
_DOCUMENTS_PREAMBLE = "Use these documents in your answers:\n<documents>\n{documents}\n</documents>"
_FILLER = "..."  # a turn that a template insists on
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": "ZQ0", "parameters": _PARAMETERS}}


def _say(role: str, number: int) -> Entry:
    return {"role": role, "content": f"ZQ{number}"}


def _exchange(*ids: str) -> list[Entry]:
    calls = [
        {"id": id_, "type": "function", "function": {"name": "probe", "arguments": {"key": f"ZQ{2 + n}"}}}
        for n, id_ in enumerate(ids)
    ]
    results = [_say("tool", 4 + n) | {"tool_call_id": id_} for n, id_ in enumerate(ids)]
    return [_say("user", 1), {"role": "assistant", "content": "", "tool_calls": calls}, *results]


class Adapter:
    def __init__(self, render: Render, *, takes_documents: bool) -> None:
        self._takes_documents = takes_documents

        def shown(entries: list[Entry], tools: Sequence[Tool] = ()) -> str:
            """The rendering, if it holds every message and call, in order."""
            with suppress(RequestError):
                text = render(entries, tools)
                places = [text.find(word) for word in re.findall("ZQ[1-9]", json.dumps(entries))]
                return text if min(places) >= 0 and places == sorted(places) else ""
            return ""

        user, tools = _say("user", 1), [PROBE_TOOL]
        called = shown(_exchange("a" * 9), tools)
        native = tool_formats.format_of(called[called.find("ZQ1") :]) if "ZQ0" in called else None
        # SmolLM3's template lists the tools and says how to call them, but takes past calls only as text.
        listing = shown([user], tools)
        described = tool_formats.format_of(listing) if "ZQ0" in listing else None
        self.call_format = native or tool_formats.GENERIC
        self._writes_calls = bool(native)
        self._lists_tools = bool(native) or isinstance(described, type(tool_formats.GENERIC))
        self._any_id = not native or bool(shown(_exchange("call_0123456789"), tools))
        self._parallel_calls = bool(native and shown(_exchange("a" * 9, "b" * 9), tools))
        self._tool_role = bool(native or shown([user, _say("assistant", 2), _say("tool", 3)]))
        self._user_after_tool = not native or bool(shown([*_exchange("a" * 9), _say("user", 9)], tools))
        self._leading_system = bool(shown([_say("system", 1), _say("user", 2)]))
        self._later_system = bool(shown([user, _say("assistant", 2), _say("system", 3), _say("user", 4)]))
        self._repeated_roles = bool(
            shown([user, _say("user", 2), _say("assistant", 3), _say("assistant", 4), _say("user", 5)])
        )
        self.after_reply = shown([user, _say("assistant", 2), _say("user", 3)]).partition("ZQ2")[2].partition("ZQ3")[0]
        """What the template writes between a reply and the next user's words."""

    def adapt(
        self, entries: list[Entry], tools: Sequence[Tool], documents: Sequence[object] | None = None
    ) -> tuple[list[Entry], Sequence[Tool]]:
        entries = [self._with_calls_it_can_write(entry) for entry in entries]
        if tools and not self._lists_tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            entries, tools = _with_preamble(entries, _TOOLS_PREAMBLE.format(tools=listed)), ()
        if documents and isinstance(documents, list) and not self._takes_documents:
            listed = "\n".join(json.dumps(document, ensure_ascii=False) for document in documents)
            entries = _with_preamble(entries, _DOCUMENTS_PREAMBLE.format(documents=listed))
        result: list[Entry] = []
        for entry in entries:
            self._append(result, entry)
        return result, tools

    def _with_calls_it_can_write(self, entry: Entry) -> Entry:
        calls = entry.get("tool_calls", ())
        if not self._any_id:
            entry = entry | ({"tool_calls": [call | {"id": _short(call["id"])} for call in calls]} if calls else {})
            entry |= {"tool_call_id": _short(entry.get("tool_call_id", ""))} if entry["role"] == "tool" else {}
        if not calls or (self._writes_calls and (self._parallel_calls or len(calls) == 1)):
            return entry
        key, layout = ("parameters", "{}") if self.call_format.bare else ("arguments", "<tool_call>\n{}\n</tool_call>")
        objects = ({"name": call["function"]["name"], key: call["function"]["arguments"]} for call in calls)
        lines = [entry["content"], *(layout.format(json.dumps(item, ensure_ascii=False)) for item in objects)]
        return {name: value for name, value in entry.items() if name != "tool_calls"} | {
            "content": "\n".join(filter(None, lines))
        }

    def _append(self, result: list[Entry], entry: Entry) -> None:
        role, last = entry["role"], result[-1]["role"] if result else None
        if role == "tool" and not self._tool_role:
            role, entry = "user", {"content": f"<tool_response>\n{entry['content']}\n</tool_response>"}
        elif role == "system" and not (self._later_system or (self._leading_system and last in (None, "system"))):
            role = "user"
        entry = entry | {"role": role}

        if role == last and (
            not self._later_system if role == "system" else role != "tool" and not self._repeated_roles
        ):
            result[-1] = _joined(result[-1], entry)
            return
        if role == "user" and last == "tool" and not self._user_after_tool:
            result.append({"role": "assistant", "content": _FILLER})
        elif role == "assistant" and last in (None, "system") and not self._repeated_roles:
            result.append({"role": "user", "content": _FILLER})
        result.append(entry)


def _with_preamble(entries: list[Entry], text: str) -> list[Entry]:
    preamble = {"role": "system", "content": text}
    return [_joined(entries[0], preamble), *entries[1:]] if entries[0]["role"] == "system" else [preamble, *entries]


def _short(identifier: str) -> str:
    return identifier if _SHORT_ID.fullmatch(identifier) else digest(identifier).hex()[:9]


def _joined(first: Entry, second: Entry) -> Entry:
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    content = "\n\n".join(filter(None, (first["content"], second["content"])))
    return second | first | {"content": content} | ({"tool_calls": calls} if calls else {})
