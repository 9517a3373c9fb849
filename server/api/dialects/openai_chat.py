"""OpenAI's chat completions."""

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from hotzone.compression.conversation import ToolCall
from hotzone.compression.openai_format import Json, WireConversation, write_call, write_message
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import OpenAIBody, TextRoute
from hotzone.server.api.dialects.chat_body import (
    ChatBody,
    OpenAIToolChoice,
    OutputFormat,
    openai_constraints,
    respond,
)
from hotzone.server.api.streaming import Writer
from hotzone.server.chat.reply.events import (
    Arguments,
    CallStarted,
    Content,
    Ended,
    Event,
    Reasoning,
    Reported,
    Scored,
    Text,
)
from hotzone.server.chat.reply.parsing import message_of
from hotzone.server.chat.types import ChatRequest
from hotzone.server.engine.request import Logprob, Sampling
from hotzone.server.inspect.breakdown import Contents, breakdown

router = APIRouter(route_class=TextRoute)


class ChatCompletionBody(ChatBody, OpenAIBody, WireConversation):
    tool_choice: OpenAIToolChoice = None
    parallel_tool_calls: bool | None = None
    response_format: OutputFormat | None = None
    reasoning_effort: str | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest:
        sampling = self.sampling(
            defaults,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        return self.assemble(
            self.conversation(),
            owner=owner,
            sampling=sampling,
            constraints=openai_constraints(self.tool_choice, self.parallel_tool_calls, self.response_format),
            thinks=self.reasoning_effort != "none" if self.reasoning_effort else None,
            tools=self.tools or (),
        )


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatCompletionBody, server: ThisServer) -> Response:
    return await respond(body, server, lambda turn: _ChatWriter(body, server))


@router.post("/v1/chat/completions/render")
async def render(body: ChatCompletionBody, server: ThisServer) -> Response:
    """The prompt exactly as the model would get it."""

    def rendered() -> Response:
        prompt = body.prepare(server, read_only=True).prompt
        return JSONResponse({"prompt": prompt.text, "token_ids": prompt.tokens.tolist()})

    return await server.chat.workers.run(rendered)


@router.post("/context")
async def context(body: ChatCompletionBody, server: ThisServer) -> Response:
    """What would fill the prompt."""

    def parts() -> Response:
        contents = Contents.of(body.prepare(server, read_only=True))
        return JSONResponse(breakdown(contents, server.chat.template, server.engine.context))

    return await server.chat.workers.run(parts)


@dataclass
class _Choice:
    content: list[Content] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    calls: int = 0


def _reasoning(text: str | None) -> Json:
    """Clients read one name or the other."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


class _ChatWriter(Writer[Event]):
    def __init__(self, body: ChatCompletionBody, server: Server) -> None:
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
            case Ended():
                self.finishes[event.choice] = event.finish
            case Scored():
                logprobs = [self._logprob(logprob) for logprob in event.logprobs]
                self._choices[event.choice].logprobs += logprobs
                yield self._chunk(event.choice, {}, logprobs={"content": logprobs})
            case _:
                self._choices[event.choice].content.append(event)
                yield self._chunk(event.choice, self._delta(event))

    def _delta(self, event: Content) -> Json:
        choice = self._choices[event.choice]
        match event:
            case Text():
                return {"content": event.text}
            case Reasoning():
                return _reasoning(event.text)
            case CallStarted():
                choice.calls += 1
                return {"tool_calls": [{"index": choice.calls - 1, **write_call(ToolCall(event.id, event.name, ""))}]}
            case Arguments():
                return {"tool_calls": [{"index": choice.calls - 1, "function": {"arguments": event.text}}]}

    def end(self) -> Iterator[Json]:
        chunks = [self._chunk(index, {}, finish_reason=self._reason(index)) for index in range(len(self._choices))]
        if self._body.streams_usage:
            chunks.append({**chunks[0], "choices": [], "usage": self.usage.for_openai()})
        yield from chunks[:-1]
        yield chunks[-1] | self.extension

    def heartbeat(self) -> Json:
        return self._chunk(0, {})

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self._choices):
            reply = message_of(choice.content)
            message = write_message(reply) | _reasoning(reply.reasoning)
            if reply.tool_calls and not reply.content:
                message["content"] = None
            logprobs = {"content": choice.logprobs} if self._body.logprobs else None
            choices.append(
                {"index": index, "message": message, "logprobs": logprobs, "finish_reason": self._reason(index)}
            )
        usage = self.usage.for_openai()
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": usage, **self.extension}

    def _reason(self, index: int) -> str:
        reason = self.finishes[index].reason
        return "tool_calls" if reason == "stop" and self._choices[index].calls else reason

    def _chunk(self, index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def _logprob(self, logprob: Logprob) -> Json:
        def entry(token: int, value: float) -> Json:
            spelling = self._token_bytes[token]
            return {"token": spelling.decode(errors="replace"), "logprob": value, "bytes": list(spelling)}

        return {
            **entry(logprob.token, logprob.value),
            "top_logprobs": [entry(*other) for other in logprob.alternatives],
        }
