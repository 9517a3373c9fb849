"""From a conversation to tokens, without tokenising its earlier messages again."""

from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

from hotzone.compression.conversation import Conversation
from hotzone.compression.records import Records
from hotzone.server.chat.markers import unescape
from hotzone.server.chat.template import ChatTemplate


class Prompt(NamedTuple):
    rendered: str
    tokens: "array[int]"

    @property
    def text(self) -> str:
        return unescape(self.rendered)


class Prompter:
    """For one turn, which may try several forms of its conversation."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any], records: Records) -> None:
        self._template, self._variables, self._records = template, variables, records
        self._made: list[tuple[Conversation, Prompt]] = []

    def __call__(self, conversation: Conversation) -> Prompt:
        prompt = next((prompt for earlier, prompt in self._made if earlier == conversation), None)
        if prompt is None:
            rendered = self._template.render(conversation, self._variables)
            prompt = Prompt(rendered, self._template.markers.encode(rendered, self._encode_text))
            self._made.append((conversation, prompt))
        return prompt

    def _encode_text(self, text: str, first: bool) -> "array[int]":
        tokens = self._records.get("tokens", text, first)
        if tokens is None:
            tokens = array("I", self._template.markers.encode_text(text, first))
            self._records.put("tokens", text, first, value=tokens, size=text.__sizeof__() + tokens.__sizeof__())
        return tokens
