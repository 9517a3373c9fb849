"""Finds out what a template can write, by rendering small conversations and looking for their words in the result."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, Protocol

from hotzone.compression.conversation import Tool
from hotzone.kernels.prefixes import common_length
from hotzone.server.chat.reply import tool_formats
from hotzone.server.chat.reply.tool_formats.base import CallFormat
from hotzone.server.engine.request import RequestError

type Entry = dict[str, Any]
"""A message as templates take it."""
type Ending = Literal["reply", "open", "closed"]
"""Where a prompt stops: at the start of a reply, inside its last message, or after that."""

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": "ZQ0", "parameters": _PARAMETERS}}
_TERSE_TOOLS = [
    {"type": "function", "function": function}
    for function in ({"name": "a"}, {"name": "b", "parameters": {"type": "object", "properties": {"key": True}}})
]
_WORD = re.compile(r"ZQ[1-9]")


class Render(Protocol):
    def __call__(
        self, messages: list[Entry], tools: Sequence[Tool], ending: Ending, variables: Mapping[str, Any]
    ) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template writes whole, in order, and so that the model's turn can follow.

    The defaults are those of the plainest template, in which a user and the assistant take turns.
    """

    call_format: CallFormat
    lists_tools: bool
    lists_documents: bool
    needs_parts: bool
    """Whether content has to be a list of parts, as with some vision models."""
    after_reply: str
    """What the template writes between a reply and the next user's words."""
    leading_system: bool = False
    later_system: bool = False
    no_user: bool = False
    """A conversation may start without a user's message."""
    users_in_a_row: bool = False
    replies_in_a_row: bool = False
    empty_roles: frozenset[str] = frozenset()
    """The roles whose messages may be empty."""
    thought_alone: bool = False
    drops_thoughts: bool = False
    """A user's message makes it leave out the thoughts before, which it wrote until then."""
    any_tool: bool = False
    """A tool needs no description or parameters, and a property's schema may be `true`."""
    calls: bool = False
    any_id: bool = False
    parallel_calls: bool = False
    text_before_calls: bool = False
    unanswered_calls: bool = False
    stray_results: bool = False
    """A result may come where the template sees no call before it."""
    user_after_result: bool = False

    def plainest(self) -> "Abilities":
        return Abilities(
            **{field.name: getattr(self, field.name) for field in fields(self) if field.default is MISSING}
        )


def as_parts(entry: Entry) -> Entry:
    return entry | {"content": [{"type": "text", "text": entry["content"]}]}


def _say(role: str, number: int) -> Entry:
    return {"role": role, "content": f"ZQ{number}" if number else ""}


def _exchange(*ids: str, **reply: str) -> list[Entry]:
    """A reply with calls, and their results. It uses the words 3 to 6."""
    calls = [
        {"id": id_, "type": "function", "function": {"name": "probe", "arguments": {"key": f"ZQ{3 + n}"}}}
        for n, id_ in enumerate(ids)
    ]
    results = [_say("tool", 5 + n) | {"tool_call_id": id_} for n, id_ in enumerate(ids)]
    return [{"role": "assistant", "content": "", **reply, "tool_calls": calls}, *results]


def _between(text: str, first: Entry, second: Entry) -> str:
    return text.partition(first["content"])[2].partition(second["content"])[0]


class _Probe:
    def __init__(self, render: Render) -> None:
        self._render, self.needs_parts = render, False
        self.needs_parts = "ZQ1" not in self.text([_say("user", 1)])
        asked, closed = (self.text([_say("user", 1)], ending=ending) for ending in ("reply", "closed"))
        self.header = asked[common_length([asked, closed]) :]
        """What opens the model's turn. Mistral's templates have nothing: its turn starts where the user's ends."""
        self._after_user = asked.partition("ZQ1")[2]

    def text(self, entries: list[Entry], tools: Sequence[Tool] = (), ending: Ending = "reply", **variables: Any) -> str:
        with suppress(RequestError):
            return self._render(list(map(as_parts, entries)) if self.needs_parts else entries, tools, ending, variables)
        return ""

    def shown(self, *entries: Entry, tools: Sequence[Tool] = ()) -> str:
        """The rendering, if it holds every word in order."""
        text = self.text(list(entries), tools)
        places = [text.find(word) for word in _WORD.findall(json.dumps(entries))]
        return text if min(places, default=0) >= 0 and places == sorted(places) else ""

    def answers(self, *entries: Entry, tools: Sequence[Tool] = ()) -> bool:
        """Whether the rendering also ends by opening the model's turn."""
        text = self.shown(*entries, tools=tools)
        return bool(text) and text.endswith(self.header or self._after_user)


def abilities_of(render: Render) -> Abilities:
    probe, tools = _Probe(render), [PROBE_TOOL]
    user, reply, next_reply, next_user = _say("user", 1), _say("assistant", 2), _say("assistant", 7), _say("user", 8)
    exchange, system = _exchange("a" * 9), _say("system", 7)

    called = probe.shown(user, *exchange, tools=tools)
    native = tool_formats.format_of(called[called.find("ZQ1") :]) if "ZQ0" in called else None
    # SmolLM3's template lists the tools and says how to call them, but takes past calls only as text.
    listing = probe.shown(user, tools=tools)
    described = tool_formats.format_of(listing) if "ZQ0" in listing else None
    between = _between(probe.shown(user, reply, next_user), reply, next_user)
    # It is the start of the first marker there, since Llama's runs straight into the next.
    end_of_reply = "".join(between.split()[:1]).partition(">")[0]

    def with_calls(*entries: Entry) -> str:
        return probe.shown(*entries, tools=tools) if native else ""

    def follows_result(entry: Entry) -> bool:
        """Gemma's results stand inside the model's turn, which has to end before anyone else speaks."""
        gap = _between(with_calls(user, *exchange, entry), exchange[1], entry)
        return not native or bool(gap and (end_of_reply in gap or not native.end_of_turn))

    in_a_row = _between(probe.shown(user, reply, next_reply, next_user), reply, next_reply)
    empty = {
        "system": probe.shown(_say("system", 0), user),
        "user": probe.shown(user, reply, _say("user", 0)),
        "assistant": probe.shown(user, _say("assistant", 0), next_user),
        "tool": not native or with_calls(user, exchange[0], exchange[1] | {"content": ""}),
    }
    opening, thoughtful = _say("system", 9), _exchange("a" * 9, reasoning_content="ZQ2")
    keeps_thought = bool(with_calls(user, *thoughtful))
    return Abilities(
        call_format=native or tool_formats.GENERIC,
        lists_tools=bool(native) or isinstance(described, type(tool_formats.GENERIC)),
        lists_documents="ZQ0" in probe.text([user], documents=[{"text": "ZQ0"}]),
        needs_parts=probe.needs_parts,
        after_reply=between,
        leading_system=bool(probe.shown(opening, user) and (not native or with_calls(opening, user, *exchange))),
        later_system=probe.answers(user, reply, system, next_user, opening)
        and probe.answers(opening, system, user)
        and bool(probe.shown(user, system, reply, next_user))
        and (follows_result(system) or not follows_result(next_user)),
        no_user=probe.answers(opening)
        and probe.answers(reply, next_user)
        and bool(_between(probe.shown(opening, reply), opening, reply).strip())
        and (not native or "ZQ0" in with_calls(opening, *exchange))
        and bool(with_calls(*thoughtful)) == keeps_thought,
        users_in_a_row=probe.answers(user, next_user),
        replies_in_a_row=bool(probe.header and in_a_row) and end_of_reply in in_a_row and probe.answers(user, reply),
        empty_roles=frozenset(role for role, is_shown in empty.items() if is_shown),
        thought_alone=bool(probe.text([user, _say("assistant", 0) | {"reasoning_content": "ZQ2"}, next_user])),
        drops_thoughts=keeps_thought and not with_calls(user, *thoughtful, next_reply, next_user),
        any_tool=bool(probe.shown(user, tools=_TERSE_TOOLS)),
        calls=bool(native),
        any_id=not native or bool(with_calls(user, *_exchange("call_0123456789"))),
        parallel_calls=bool(with_calls(user, *_exchange("a" * 9, "b" * 9))),
        text_before_calls=bool(with_calls(user, *_exchange("a" * 9, content="ZQ2"))),
        unanswered_calls=not native
        or (probe.answers(user, exchange[0], tools=tools) and bool(with_calls(user, exchange[0], next_user))),
        stray_results=probe.answers(user, reply, exchange[1], _say("tool", 6) | {"tool_call_id": "b" * 9})
        and probe.answers(user, reply, exchange[1], next_user),
        user_after_result=follows_result(next_user),
    )
