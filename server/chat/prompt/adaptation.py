"""Reshapes messages for templates that would refuse them, drop them without a word, or not open the model's turn.

A message's shape depends only on what a request that ends with it would hold, so a prompt stays the start of the next.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hotzone.compression.conversation import Tool, digest
from hotzone.server.chat.prompt.abilities import Abilities, Ending, Entry, Render, as_parts
from hotzone.server.chat.prompt.pairing import NO_RESULT

_TOOLS_PREAMBLE = (
    "You can call these tools:\n<tools>\n{tools}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": "tool name", "arguments": {{"key": "value"}}}}\n</tool_call>'
)
_DOCUMENTS_PREAMBLE = "Use these documents in your answers:\n<documents>\n{documents}\n</documents>"
_FILLER = "..."  # a turn that a template insists on
_POSTSCRIPT = "postscript"  # the role of text that goes at the end of the message before it
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_SIGN = f"x{secrets.token_hex(12)}"
"""It stands in a call's name for text that belongs before the call. No client can guess it."""
_SIGNED = re.compile(rf"{_SIGN}(\d+)x")


class Adapter:
    """Renders messages, as `pairing.paired` leaves them, with a template that has these abilities."""

    def __init__(self, render: Render, can: Abilities) -> None:
        self._render, self._can = render, can
        self.call_format, self.after_reply = can.call_format, can.after_reply
        self.places_text = can.calls and not can.text_before_calls
        """Whether text beside calls goes into the prompt without passing through the template."""

    def render(self, entries: list[Entry], tools: Sequence[Tool], ending: Ending, variables: Mapping[str, Any]) -> str:
        can, documents = self._can, variables.get("documents")
        if tools and not can.lists_tools:
            listed = _lines([tool["function"] for tool in tools])
            entries, tools = _with_preamble(entries, _TOOLS_PREAMBLE.format(tools=listed)), ()
        if documents and isinstance(documents, list) and not can.lists_documents:
            entries = _with_preamble(entries, _DOCUMENTS_PREAMBLE.format(documents=_lines(documents)))
        if not can.any_tool:
            tools = list(map(_spelt_out, tools))

        # The reply that is asked for has to fit in as well, so it is shaped with the rest and then left off.
        coming = [{"role": "assistant", "content": _FILLER}] if ending == "reply" else []
        continued = entries[-1:] if ending == "open" and "tool_calls" not in entries[-1] else []
        pairs = zip(entries[: len(entries) - len(continued)], [*entries[1:], *coming, None], strict=False)
        writable = [part for entry, following in pairs for part in self._writable(entry, following)]
        shaped = list(self._without_runs(self._in_turn([*writable, *continued, *coming])))
        del shaped[len(shaped) - len(coming) :]

        texts: dict[str, str] = {}
        if self.places_text:
            shaped = [_signed(entry, texts) for entry in shaped]
        shaped = list(map(as_parts, shaped)) if can.needs_parts else shaped
        return self._with_texts(self._render(shaped, tools, ending, variables), texts)

    def _writable(self, entry: Entry, following: Entry | None) -> Iterator[Entry]:
        """The message in a form that the template can write, wherever it stands."""
        can, role, calls = self._can, entry["role"], entry.get("tool_calls", ())
        if not can.any_id:
            calls = [call | {"id": _short(call["id"])} for call in calls]
            entry = entry | ({"tool_calls": calls} if calls else {})
            entry |= {"tool_call_id": _short(entry.get("tool_call_id", ""))} if role == "tool" else {}
        if not calls:
            thought = entry.get("reasoning_content")
            is_writable = role in can.empty_roles or entry["content"].strip() or (thought and can.thought_alone)
            yield entry if is_writable else entry | {"content": thought or _FILLER}
        elif not can.calls or (len(calls) > 1 and not can.parallel_calls):
            yield self._with_calls_as_text(entry)
        else:
            if can.call_format.bare and entry["content"].strip() and not can.text_before_calls:
                # Such a call is only read at the start of a reply, so the model must not see one anywhere else.
                yield {"role": role, "content": entry["content"]}
                entry = entry | {"content": ""}
            yield entry
            if following and following["role"] != "tool" and not can.unanswered_calls:
                yield from ({"role": "tool", "content": NO_RESULT, "tool_call_id": call["id"]} for call in calls)

    def _with_calls_as_text(self, entry: Entry) -> Entry:
        key, layout = ("parameters", "{}") if self.call_format.bare else ("arguments", "<tool_call>\n{}\n</tool_call>")
        functions = (call["function"] for call in entry["tool_calls"])
        objects = ({"name": function["name"], key: function["arguments"]} for function in functions)
        lines = [entry["content"], *(layout.format(json.dumps(item, ensure_ascii=False)) for item in objects)]
        others = {name: value for name, value in entry.items() if name != "tool_calls"}
        return others | {"content": "\n".join(filter(None, lines))}

    def _in_turn(self, entries: list[Entry]) -> Iterator[Entry]:
        """Each message in a role that the template takes at its place, with any turn that has to come before it."""
        can, last, at_start = self._can, {"role": ""}, True
        for entry in entries:
            role, follows = entry["role"], last["role"]
            if role == "tool" and not (
                follows == "tool" or "tool_calls" in last or (follows == "assistant" and can.stray_results)
            ):
                entry = {"role": "user", "content": f"<tool_response>\n{entry['content']}\n</tool_response>"}
            elif role == "system" and not (can.leading_system if at_start else can.later_system):
                # As a user's message it would make such a template write all the replies of this task anew.
                entry = entry | {"role": _POSTSCRIPT if follows == "tool" and can.drops_thoughts else "user"}

            # Qwen's templates do not count a result as a user's message, whatever its role.
            lacks_user = at_start and role in ("assistant", "tool") and not can.no_user
            if lacks_user or (role == follows == "assistant" and not can.replies_in_a_row):
                yield {"role": "user", "content": _FILLER}
            elif entry["role"] in ("user", "system") and follows == "tool" and not can.user_after_result:
                yield {"role": "assistant", "content": _FILLER}
            yield entry
            last = last if entry["role"] == _POSTSCRIPT else entry
            at_start &= entry["role"] == "system"

    def _without_runs(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Joins the messages that the template would not take one after another."""
        stands_alone = {"system": self._can.later_system, "user": self._can.users_in_a_row}
        runs: list[list[Entry]] = []
        for entry in entries:
            role = entry["role"]
            if role == _POSTSCRIPT or (runs and runs[-1][0]["role"] == role and not stands_alone.get(role, True)):
                runs[-1].append(entry)
            else:
                runs.append([entry])
        return (_joined(*run) for run in runs)

    def _with_texts(self, rendered: str, texts: dict[str, str]) -> str:
        """Puts each text that `_signed` took out in front of its calls, which is where a model writes it."""
        pieces = _SIGNED.split(rendered) if texts else [rendered]  # text, number, text, ..., text
        for index in range(1, len(pieces), 2):
            before = pieces[index - 1]
            # Gemma repeats a call's name in its result, where the text is not due again.
            if text := texts.pop(pieces[index], ""):
                place = before.rfind(self.call_format.opening)
                pieces[index - 1] = before[:place] + text + before[place:] if place >= 0 else before + text
        return "".join(pieces[::2])


def _signed(entry: Entry, texts: dict[str, str]) -> Entry:
    """Moves the text beside a message's calls into `texts`, and leaves a sign of it in the first call's name."""
    if "tool_calls" not in entry or not entry["content"]:
        return entry
    number, (first, *others) = str(len(texts)), entry["tool_calls"]
    texts[number] = entry["content"].strip()
    function = first["function"] | {"name": f"{_SIGN}{number}x{first['function']['name']}"}
    return entry | {"content": "", "tool_calls": [first | {"function": function}, *others]}


def _lines(values: Sequence[object]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)


def _with_preamble(entries: list[Entry], text: str) -> list[Entry]:
    preamble = {"role": "system", "content": text}
    return [_joined(entries[0], preamble), *entries[1:]] if entries[0]["role"] == "system" else [preamble, *entries]


def _short(identifier: str) -> str:
    return identifier if _SHORT_ID.fullmatch(identifier) else digest(identifier).hex()[:9]


def _joined(first: Entry, *others: Entry) -> Entry:
    if not others:
        return first
    return first | {"content": "\n\n".join(entry["content"] for entry in (first, *others) if entry["content"])}


def _spelt_out(tool: Tool) -> Tool:
    """The same definition, with the parts that JSON Schema lets it leave out or shorten."""
    function = tool["function"]
    parameters = function.get("parameters") or {"type": "object"}
    properties = parameters.get("properties") or {}
    if isinstance(properties, dict):
        properties = {name: {} if schema is True else schema for name, schema in properties.items()}
    parts = {"description": function.get("description") or "", "parameters": parameters | {"properties": properties}}
    return tool | {"function": function | parts}
