"""A conversation as the text that the model's chat template makes of it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from hotzone.compression.conversation import Conversation, Message, Tool, ToolCall, digest
from hotzone.compression.memos import Memos
from hotzone.compression.pacing import checkpoint
from hotzone.models.control_tokens import ControlTokens, unescape
from hotzone.server.chat.prompt import dates
from hotzone.server.chat.prompt.abilities import Ending, Entry, abilities_of
from hotzone.server.chat.prompt.adaptation import Adapter
from hotzone.server.chat.prompt.efforts import Efforts, Variables
from hotzone.server.chat.prompt.pairing import paired
from hotzone.server.chat.prompt.scans import with_early_exits
from hotzone.server.engine.request import RequestError

# Arguments of the renderer itself, and variables through which a client could spell the template's markers.
_RESERVED = re.compile(
    r"messages|conversations?|tools|chat_template|tokenize\w*|return_\w+|self"
    rf"|add_generation_prompt|continue_final_message|\w+_token|{dates.VARIABLE}"
)


class Thinking(NamedTuple):
    opening: str
    closing: str
    label: str = ""
    """What follows the opening before the thought itself."""


THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", "thought"),
)


def checked_template(source: str, name: str) -> str:
    """The program to run for a template's source. Raises ValueError if that is not valid Jinja."""
    try:
        program = with_early_exits(source)
        render_jinja_template([], chat_template=program)  # With no conversations, it only compiles.
    except TemplateSyntaxError as error:
        raise ValueError(f"{name} has an error on line {error.lineno}: {error.message}") from error
    return program


class ChatTemplate:
    """A model's Jinja template, with what has been found out about it: its call format, and what it would drop."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, source: str | None = None) -> None:
        self.control_tokens = ControlTokens(tokenizer)
        self._special_tokens = tokenizer.special_tokens_map
        self.source: str = source or (tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else "")
        self._program, self._date_formats = dates.without_clock(checked_template(self.source, "the chat template"))
        self.writes_date = bool(self._date_formats)
        split_at = re.findall(r"""split\(\s*['"]([^'"]+)['"]""", self.source)
        self._parsed_markers = frozenset(split_at) & self.control_tokens.ids.keys()
        abilities = abilities_of(self._apply)
        self.adapter = Adapter(self._apply, abilities)
        self._plain_adapter = Adapter(self._apply, abilities.plainest())
        self._efforts = Efforts(self.source, self._question)
        self.thinking = next((thinking for thinking in THINKING if thinking.closing in self.source), None)

    def render(
        self,
        conversation: Conversation,
        variables: Mapping[str, Any],
        ending: Ending = "reply",
        memos: Memos | None = None,
        date: datetime | None = None,
    ) -> str:
        """Escaped text, for `ControlTokens.encode`. A template that writes today's date gets `date`.

        Two of the variables work with any template. `reasoning_effort` becomes the nearest effort that the template
        takes, and `documents`, a list of objects, go into the system message if the template has no place for them.
        """
        if not self.source:
            raise RequestError("this model has no chat template: start the server with --chat-template FILE")
        if not conversation.messages:
            raise RequestError("there are no messages")
        if reserved := next(filter(_RESERVED.fullmatch, variables), None):
            raise RequestError(f"chat_template_kwargs may not set {reserved!r}")
        conversation.require_text()
        escape = self.control_tokens.escape_json
        entries = [self._remembered(message, memos) for message in paired(conversation.messages)]
        tools, variables = escape(conversation.tools), escape(dict(self._efforts.translated(variables)))
        variables = {**variables, **self._dates(date)}
        try:
            return self.adapter.render(entries, tools, ending, variables)
        except RequestError:
            # No probe finds every rule of every template, and a refusal would recur at each later turn.
            with suppress(RequestError):
                return self._plain_adapter.render(entries, tools, ending, variables)
            raise

    def _dates(self, date: datetime | None = None) -> Variables:
        return {dates.VARIABLE: {form: (date or dates.now()).strftime(form) for form in self._date_formats}}

    def _question(self, variables: Variables) -> str:
        with suppress(RequestError):
            return self._apply([{"role": "user", "content": "?"}], (), "reply", variables)
        return ""

    def _apply(
        self, messages: list[Entry], tools: Sequence[Tool], ending: Ending = "reply", variables: Mapping[str, Any] = {}
    ) -> str:
        try:
            # What apply_chat_template calls, without the deep copy of every message that it makes first.
            (text,), _ = render_jinja_template(
                [messages],
                tools=tools or None,
                chat_template=self._program,
                add_generation_prompt=ending == "reply",
                continue_final_message=ending == "open",
                **self._special_tokens,
                **{**self._dates(), **variables},
            )
            return text
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template refused the request: {unescape(str(error))}") from error

    def _remembered(self, message: Message, memos: Memos | None) -> Entry:
        """Most content needs no escaping, and for that the memo holds no second copy."""
        calls = (text for call in message.tool_calls for text in (call.id, call.name, call.arguments))
        name = digest(
            repr((message.role, message.reasoning, message.tool_call_id, message.name)), message.content, *calls
        )
        if memos and (memo := memos.get("entry", name)):
            return {"role": message.role, "content": message.content} | memo
        checkpoint()
        entry = self._escaped(message)
        if memos:
            is_plain = entry["content"] == message.content
            memo = {key: value for key, value in entry.items() if not (is_plain and key == "content")}
            memos.put("entry", name, value=memo, size=2 * (message.size - is_plain * len(message.content)) + 200)
        return entry

    def _escaped(self, message: Message) -> dict[str, Any]:
        fields = {
            "reasoning_content": message.reasoning,
            "tool_calls": [_call(call) for call in message.tool_calls] or None,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        present = self.control_tokens.escape_json({key: value for key, value in fields.items() if value is not None})
        escaped = {"role": message.role, "content": self.control_tokens.escape(message.content), **present}
        is_parsed = message.role == "assistant" and not (message.tool_calls and self.adapter.places_text)
        if is_parsed and any(marker in message.content for marker in self._parsed_markers):
            escaped["content"] = self._spare_parsed_markers(message.content, escaped)
        return escaped

    def _spare_parsed_markers(self, content: str, message: dict[str, Any]) -> str:
        """Some templates cut reasoning out of a reply by its markers. Spare no more of them than that takes."""

        def sparing(end: int) -> str:
            return self.control_tokens.escape(
                content, lambda match: match[1] in self._parsed_markers and match.start() <= end
            )

        def outcome(text: str) -> str:
            exchange = [{"role": "user", "content": "?"}, {**message, "content": text, "tool_calls": []}]
            return unescape(self._apply(exchange * 2, (), "closed"))

        *fewer, everything = map(sparing, sorted({-1, *map(content.rfind, self._parsed_markers)}))
        intended = outcome(everything)
        return next((text for text in fewer if outcome(text) == intended), everything)


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.values}}
