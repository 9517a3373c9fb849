"""OpenAI's chat completions."""

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from hotzone.compression.conversation import Conversation, ToolCall
from hotzone.compression.openai_format import (
    EMPTY_IS_ABSENT,
    Json,
    Verbatim,
    WireConversation,
    WireFunction,
    distinct_tools,
    unsupported,
    write_call,
    write_message,
)
from hotzone.models.tokenizer import TokenBytes
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import EndingFields, OpenAIBody, TextRoute
from hotzone.server.api.dialects.chat_body import (
    ChatBody,
    OpenAIToolChoice,
    OutputFormat,
    effort_variables,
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


_ONLY_TEXT = "the model writes only text"


class OlderFunction(WireFunction, Verbatim):
    """A tool as it was declared before there were other kinds."""


class ChatCompletionBody(ChatBody, OpenAIBody, EndingFields, WireConversation):
    tool_choice: OpenAIToolChoice = None
    parallel_tool_calls: bool | None = None
    response_format: OutputFormat | None = None
    reasoning_effort: str | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    functions: list[OlderFunction] | None = None
    function_call: OpenAIToolChoice = None
    audio: Annotated[Any, unsupported(_ONLY_TEXT)] = None
    modalities: Annotated[Any, unsupported(_ONLY_TEXT, [], ["text"])] = None
    # vLLM's own fields:
    documents: Annotated[list[Json] | None, EMPTY_IS_ABSENT] = None
    enable_thinking: bool | None = None
    include_reasoning: bool | None = None
    echo: Annotated[Any, unsupported("use /v1/completions")] = None
    add_special_tokens: Annotated[Any, unsupported("the chat template writes them")] = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    @property
    def uses_functions(self) -> bool:
        """Whether the client knows only the older form of calls, in which a reply has one at most."""
        return bool(self.functions and not self.tools)

    def conversation(self) -> Conversation:
        conversation = super().conversation()
        older = ({"type": "function", "function": function.sent} for function in self.functions or ())
        return replace(conversation, tools=distinct_tools([*conversation.tools, *older]))

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from self.response_format.ignored("response_format") if self.response_format else ()

    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest:
        sampling = self.sampling(
            defaults,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.wants_logprobs else None,
        )
        parallel = False if self.uses_functions else self.parallel_tool_calls
        variables = effort_variables(self.reasoning_effort) | {"documents": self.documents}
        return self.assemble(
            self.conversation(),
            owner=owner,
            sampling=sampling,
            constraints=openai_constraints(self.tool_choice or self.function_call, parallel, self.response_format),
            variables=variables
            if self.enable_thinking is None
            else variables | {"enable_thinking": self.enable_thinking},
            tools=self.tools or (),
            ending=self.ending(),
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


def write_logprob(logprob: Logprob, token_bytes: TokenBytes) -> Json:
    def entry(token: int, value: float) -> Json:
        spelling = token_bytes[token]
        return {"token": spelling.decode(errors="replace"), "logprob": value, "bytes": list(spelling)}

    return entry(logprob.token, logprob.value) | {"top_logprobs": [entry(*other) for other in logprob.alternatives]}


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
                logprobs = [write_logprob(logprob, self._token_bytes) for logprob in event.logprobs]
                self._choices[event.choice].logprobs += logprobs
                yield self._chunk(event.choice, {}, logprobs={"content": logprobs})
            case Reasoning() if self._body.include_reasoning is False:
                pass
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
                return self._call_delta(choice, write_call(ToolCall(event.id, event.name, "")))
            case Arguments():
                return self._call_delta(choice, {"function": {"arguments": event.text}})

    def _call_delta(self, choice: _Choice, call: Json) -> Json:
        if self._body.uses_functions:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": choice.calls - 1, **call}]}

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
            reply = message_of(choice.content, whole_calls=True)
            message = write_message(reply) | _reasoning(reply.reasoning)
            if reply.tool_calls and not reply.content:
                message["content"] = None
            if reply.tool_calls and self._body.uses_functions:
                message["function_call"] = message.pop("tool_calls")[0]["function"]
            logprobs = {"content": choice.logprobs} if self._body.wants_logprobs else None
            choices.append(
                {"index": index, "message": message, "logprobs": logprobs, "finish_reason": self._reason(index)}
            )
        usage = self.usage.for_openai()
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": usage, **self.extension}

    def _reason(self, index: int) -> str:
        reason = self.finishes[index].reason
        called = "function_call" if self._body.uses_functions else "tool_calls"
        return called if reason == "stop" and self._choices[index].calls else reason

    def _chunk(self, index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}
