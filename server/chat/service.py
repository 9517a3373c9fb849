"""Chat turns on an engine."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from hotzone.compression.conversation import Conversation
from hotzone.server.cache.chain import Scope
from hotzone.server.chat.events import Ended, Event, Text
from hotzone.server.chat.markers import unescape
from hotzone.server.chat.template import ChatTemplate
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Request, RequestError, Sampling


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    sampling: Sampling = field(default_factory=Sampling)
    scope: Scope = field(default_factory=Scope)
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    request: ChatRequest
    text: str
    tokens: Sequence[int]


class Chat:
    def __init__(self, engine: Engine, template: str | None = None) -> None:
        self.engine = engine
        self.template = ChatTemplate(engine.tokenizer, template)

    def prepare(self, request: ChatRequest) -> Turn:
        if not request.conversation.messages:
            raise RequestError("there are no messages")
        rendered = self.template.render(request.conversation, request.template_variables)
        return Turn(request, unescape(rendered), self.template.markers.encode(rendered))

    def run(self, turn: Turn) -> AsyncGenerator[Event, None]:
        """A prompt that cannot be served is refused here, before the first event is asked for."""
        request = Request(turn.tokens, turn.request.sampling, turn.request.scope)
        self.engine.check(request)
        return self._events(request)

    async def _events(self, request: Request) -> AsyncGenerator[Event, None]:
        async with aclosing(self.engine.stream(request)) as outputs:
            async for output in outputs:
                if output.text or output.logprobs:
                    yield Text(output.choice, output.text, output.logprobs)
                if output.finish:
                    yield Ended(output.choice, output.finish)
