"""From a conversation to tokens, without tokenising its earlier messages again."""

import sys
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import takewhile
from typing import Any, NamedTuple

from hotzone.compression.conversation import Conversation, Message, Tool, digest
from hotzone.compression.memos import Memos
from hotzone.models.control_tokens import unescape
from hotzone.server.cache.hashing import common_tokens
from hotzone.server.chat.prompt import echoes
from hotzone.server.chat.prompt.abilities import Ending
from hotzone.server.chat.prompt.echoes import Splicer
from hotzone.server.chat.prompt.limits import TokenLimit
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.sessions.outline import Generated
from hotzone.server.engine.request import RequestError

_QUESTION = Message.of("user", "?")
_SHORTEST_HASHED = 64
"""A longer text is known by its hash, so that the memo of its tokens does not keep it too."""


class Prompt(NamedTuple):
    rendered: str
    """The template's output, still escaped."""
    text: str
    tokens: "array[int]"


@dataclass
class PromptBuilder:
    """Renders and tokenises for one turn, which may try several forms of its conversation."""

    template: ChatTemplate
    splicer: Splicer
    variables: Mapping[str, Any]
    ending: Ending
    memos: Memos
    tools: tuple[Tool, ...]
    ours: dict[int, tuple[Generated, ...]]
    """The echoed replies, by message index."""
    context: int | None
    """A prompt that is far longer than this is refused before it is tokenised whole."""
    date: datetime | None = None
    """When the conversation began, if the template writes the date."""
    _made: list[tuple[Conversation, Prompt]] = field(default_factory=list, init=False)

    def __call__(self, conversation: Conversation, *, limited: bool = True) -> Prompt:
        prompt = next((prompt for earlier, prompt in self._made if earlier == conversation), None)
        if prompt is None:
            prompt = self.after(conversation, (), limited=limited)
            self._made.append((conversation, prompt))
        return prompt

    def after(self, conversation: Conversation, rounds: Sequence[Generated], *, limited: bool = True) -> Prompt:
        """With the exchanges that this turn has had so far."""
        restored = echoes.restore(conversation, self.ours)
        hidden = tuple(message for one in rounds for message in (one.message, *one.results))
        rendered = self.template.render(
            Conversation(restored.messages + hidden, self.tools), self.variables, self.ending, self.memos, self.date
        )
        limit = TokenLimit(self.context if limited else None)
        history = [*(one for reply in self.ours.values() for one in reply), *rounds]
        tokens, texts, position = array("I"), [], 0
        for start, stop, generated in self.splicer.find(rendered, history):
            tokens += self._encode(rendered[position:start], not position, limit) + generated.tokens
            tokens += self._encode_text(generated.tail, False, limit) if generated.tail else array("I")
            texts += [unescape(rendered[position:start]), generated.text]
            position = stop
        tokens += self._encode(rendered[position:], not position, limit)
        return Prompt(rendered, "".join(texts) + unescape(rendered[position:]), tokens)

    def tokens_through(self, conversation: Conversation, messages: int) -> int:
        """How many of the prompt's tokens its first messages take, with the tools."""
        if messages >= len(conversation.messages):
            return sys.maxsize  # and the reply too
        return self._kept(conversation, (*conversation.messages[:messages], _QUESTION))

    def resume_points(self, conversation: Conversation) -> tuple[int, ...]:
        """Where the tools and system prompt end, and the last token that the template keeps once the user speaks.

        Many templates drop the reasoning of earlier replies then.
        """
        messages, points = conversation.messages, []
        leading = tuple(takewhile(lambda message: message.role == "system", messages))
        futures = [(*messages, Message.of("assistant", "?"), _QUESTION)]
        for future in futures + [(*leading, _QUESTION)] * bool(leading or self.tools):
            with suppress(RequestError):  # a future that the template refuses will not come
                points.append(self._kept(conversation, future))
        return tuple(points)

    def _kept(self, conversation: Conversation, messages: tuple[Message, ...]) -> int:
        """How many of the prompt's tokens also start the prompt for these messages."""
        other = self(replace(conversation, messages=messages))
        return common_tokens(other.tokens.tobytes(), self(conversation).tokens.tobytes())

    def _encode(self, rendered: str, first: bool, limit: TokenLimit) -> "array[int]":
        encode = self.template.control_tokens.encode
        return encode(rendered, lambda text, leading: self._encode_text(text, first and leading, limit))

    def _encode_text(self, text: str, first: bool, limit: TokenLimit) -> "array[int]":
        key = "tokens", text if len(text) < _SHORTEST_HASHED else digest(text), first
        if (tokens := self.memos.get(*key)) is not None:
            limit.add(len(tokens))
            return tokens
        tokens = limit.collect(self.template.control_tokens.pieces(text, first))
        self.memos.put(*key, value=tokens, size=tokens.__sizeof__())
        return tokens
