"""OpenAI's chat completions."""

import asyncio
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Response

from hotzone.compression.openai_format import read_conversation
from hotzone.compression.session import Mode
from hotzone.server.api.bodies import OpenAIBody, TextRoute
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.delivery import Delivery, Json, Writer
from hotzone.server.chat.events import Ended, Event, Reported, Text
from hotzone.server.chat.turn import ChatRequest
from hotzone.server.engine.request import Logprob

router = APIRouter(route_class=TextRoute)


class ChatBody(OpenAIBody):
    messages: list[Json]
    tools: list[Json] | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    compression: Mode | None = None

    def request(self, server: Server) -> ChatRequest:
        sampling = self.sampling(
            server.engine.defaults,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        conversation = read_conversation(self.messages, self.tools)
        return ChatRequest(conversation, sampling, self.scope(), self.chat_template_kwargs or {}, self.compression)


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, server: ThisServer) -> Response:
    turn = await asyncio.to_thread(server.chat.prepare, body.request(server))
    return Delivery(server.chat.run(turn), _ChatWriter(body, server), server.metrics, stream=body.stream)


@router.post("/v1/chat/completions/render")
def render(body: ChatBody, server: ThisServer) -> Json:
    """The prompt exactly as the model would get it."""
    turn = server.chat.prepare(body.request(server), read_only=True)
    return {"prompt": turn.prompt.text, "token_ids": list(turn.prompt.tokens)}


@dataclass
class _Choice:
    content: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish_reason: str | None = None


class _ChatWriter(Writer[Event]):
    def __init__(self, body: ChatBody, server: Server) -> None:
        super().__init__(body.n or 1)
        self._body = body
        self._token_bytes = server.engine.token_bytes
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": server.model_name}
        self._choices = [_Choice() for _ in range(body.n or 1)]

    def start(self) -> Iterable[Json]:
        return [self._chunk(index, {"role": "assistant", "content": ""}) for index in range(len(self._choices))]

    def feed(self, event: Event) -> Iterator[Json]:
        match event:
            case Reported():
                self.report = event.report
            case Text():
                choice = self._choices[event.choice]
                logprobs = [self._logprob(logprob) for logprob in event.logprobs]
                choice.content.append(event.text)
                choice.logprobs += logprobs
                yield self._chunk(event.choice, {"content": event.text}, logprobs)
            case Ended():
                self.finishes[event.choice] = event.finish
                self._choices[event.choice].finish_reason = event.finish.reason

    def end(self) -> Iterator[Json]:
        chunks = [self._chunk(index, {}) for index in range(len(self._choices))]
        if self._body.streams_usage:
            chunks.append({**chunks[0], "choices": [], "usage": self.usage.for_openai()})
        yield from chunks[:-1]
        yield chunks[-1] | self.extension

    def heartbeat(self) -> Json:
        return self._chunk(next((i for i in range(len(self._choices)) if i not in self.finishes), 0), {})

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": "".join(choice.content)},
                "logprobs": {"content": choice.logprobs} if self._body.logprobs else None,
                "finish_reason": choice.finish_reason,
            }
            for index, choice in enumerate(self._choices)
        ]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            "usage": self.usage.for_openai(),
            **self.extension,
        }

    def _chunk(self, index: int, delta: Json, logprobs: list[Json] | None = None) -> Json:
        choice = {
            "index": index,
            "delta": delta,
            "logprobs": {"content": logprobs} if logprobs else None,
            "finish_reason": self._choices[index].finish_reason,
        }
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def _logprob(self, logprob: Logprob) -> Json:
        def entry(token: int, value: float) -> Json:
            spelling = self._token_bytes[token]
            return {"token": spelling.decode(errors="replace"), "logprob": value, "bytes": list(spelling)}

        return {
            **entry(logprob.token, logprob.value),
            "top_logprobs": [entry(*other) for other in logprob.alternatives],
        }
