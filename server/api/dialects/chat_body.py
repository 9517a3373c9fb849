"""What the requests of the three chat dialects share."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import Field

from hotzone.compression.conversation import Conversation
from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import EMPTY_IS_ABSENT, Json, Markable, Verbatim, Wire, cache_marks, unsupported
from hotzone.server.api.context import Server
from hotzone.server.api.dialects.bodies import GenerationBody
from hotzone.server.api.dialects.client_tools import OPENAI_TOOLS
from hotzone.server.api.dialects.media import as_text
from hotzone.server.api.streaming import ReplyResponse, Writer, notices
from hotzone.server.chat.prompt.abilities import Ending
from hotzone.server.chat.reply.events import Event
from hotzone.server.chat.types import ChatRequest, Constraints, Turn
from hotzone.server.engine.request import RequestError, Sampling


class ChatBody(GenerationBody, Markable):
    chat_template_kwargs: dict[str, Any] | None = None
    compression: Mode | None = None
    thinking_token_budget: int | None = None
    chat_template: Annotated[Any, unsupported("start the server with --chat-template FILE")] = None

    @abstractmethod
    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest: ...

    def prepare(self, server: Server, *, read_only: bool = False) -> Turn:
        """It may take a while, so call it on one of the chat's workers."""
        return server.chat.prepare(self.request(server.engine.defaults, server.owner), read_only=read_only)

    def assemble(
        self,
        conversation: Conversation,
        *,
        owner: str | None,
        sampling: Sampling,
        constraints: Constraints,
        variables: Json,
        tools: Iterable[Markable] = (),
        ending: Ending = "reply",
    ) -> ChatRequest:
        """`tools` are the client's own objects, for their `cache_control` marks. Null `variables` are left out."""
        marks = [cache_marks(tools), *(message.cache_marks for message in conversation.messages)]
        marks[-1] |= cache_marks([self])
        variables = {name: value for name, value in variables.items() if value is not None}
        if self.thinking_token_budget is not None and self.thinking_token_budget >= 0:
            constraints = replace(constraints, thinking_tokens=self.thinking_token_budget)
        return ChatRequest(
            as_text(conversation),
            sampling,
            self.scope(owner),
            template_variables=variables | (self.chat_template_kwargs or {}),
            mode=self.compression,
            constraints=self.shaped(constraints),
            ending=ending,
            lifetimes={seconds: messages for messages, own in enumerate(marks) for seconds in own},
        )


def effort_variables(effort: str | None) -> Json:
    """What an OpenAI client's reasoning effort means for a template."""
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}


async def respond(body: ChatBody, server: Server, writer: Callable[[Turn], Writer[Event]]) -> Response:
    def start() -> tuple[AsyncGenerator[Event, None], Writer[Event]]:
        turn = body.prepare(server)
        server.trace.conversation = turn.conversation_id
        server.trace.ignored = body.ignored_names
        return server.chat.run(turn), writer(turn)

    return ReplyResponse(*await server.chat.workers.run(start), server, stream=body.stream)


async def count_tokens(body: ChatBody, server: Server, **others: str) -> Response:
    """The length of the prompt, beside the `others` that the dialect's answer has."""

    def counted() -> Response:
        tokens = body.prepare(server, read_only=True).prompt.tokens
        return JSONResponse({**others, "input_tokens": len(tokens)}, headers=notices(body.ignored_names))

    return await server.chat.workers.run(counted)


# Chat completions nest the details of a tool choice and of a format one level deeper than Responses do.
# These models take both.

Calls = Literal["auto", "none", "required"]


class Name(Wire):
    name: str | None = None


class NamedTool(Name):
    type: Literal["function", "allowed_tools"] | str | None = None
    function: Name | None = None
    custom: Name | None = None

    @property
    def chosen(self) -> str | None:
        """None for a tool that the provider would run."""
        if self.type in OPENAI_TOOLS:
            return self.type
        return None if self.type == "mcp" else (self.function or self.custom or self).name


class AllowedTools(Wire):
    mode: Calls = "auto"
    tools: list[NamedTool] | None = None


class ToolChoice(NamedTool, AllowedTools, Verbatim):
    allowed_tools: AllowedTools | None = None


OpenAIToolChoice = Annotated[Calls | ToolChoice | None, EMPTY_IS_ABSENT]


class JsonSchema(Wire):
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None
    description: Any = None


class OutputFormat(JsonSchema, Verbatim):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def ignored(self, place: str) -> Iterator[str]:
        """The model is held to the schema, but is not shown it."""
        if (self.json_schema or self).description:
            yield f"{place}{'.json_schema' * bool(self.json_schema)}.description"


def openai_constraints(choice: OpenAIToolChoice, parallel: bool | None, output: OutputFormat | None) -> Constraints:
    calls: Calls
    only: tuple[str, ...] | None = None
    if not isinstance(choice, ToolChoice):
        calls = choice or "auto"
    elif choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        calls, only = allowed.mode, tuple(tool.chosen for tool in allowed.tools or () if tool.chosen is not None)
        if not only and calls == "required":
            raise RequestError("tool_choice requires a call, but allowed_tools names no tool that can be called")
        calls = calls if only else "none"
    elif choice.chosen is not None:
        calls, only, parallel = "required", (choice.chosen,), False
    else:
        raise RequestError(
            f"tool_choice of the type {(choice.type or '')[:100]!r} is not supported: "
            "it must be auto, none, required, a named tool or allowed_tools"
        )

    schema, strict = None, False
    if output and output.type != "text":
        details = output.json_schema or output
        schema, strict = {"type": "object"} if output.type == "json_object" else details.schema_, bool(details.strict)
        if schema is None:
            raise RequestError("the output format json_schema needs a schema")
    return Constraints(calls, only, several_calls=parallel is not False, schema=schema, strict=strict)
