"""The request of OpenAI's Responses: its items, and its tools."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator, Tag

from hotzone.compression.conversation import Conversation, ConversationError, Message, ToolCall
from hotzone.compression.openai_format import (
    EMPTY_IS_ABSENT,
    ROLES,
    Content,
    Json,
    Markable,
    Verbatim,
    Wire,
    WireRole,
    distinct_tools,
    read_parts,
)
from hotzone.server.api.dialects.bodies import by_type
from hotzone.server.api.dialects.chat_body import (
    ChatBody,
    OpenAIToolChoice,
    OutputFormat,
    openai_constraints,
)
from hotzone.server.chat.types import ChatRequest
from hotzone.server.engine.request import RequestError, Sampling

_FREE_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class DeclaredTool(NamedTuple):
    """A tool as the client declared it. The model sees a plain function, named with its namespace."""

    name: str
    namespace: str | None
    custom: bool
    function: Json


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class CustomFormat(Wire):
    definition: str | None = None


class FunctionTool(Verbatim, Markable):
    type: Literal["function", "custom"]
    name: str
    parameters: Annotated[Json | None, EMPTY_IS_ABSENT] = None
    format: CustomFormat | None = None

    def declared(self, namespace: str | None) -> DeclaredTool:
        function: Json = {"name": _flat_name(self.name, namespace)}
        function |= {key: self.sent[key] for key in ("description", "parameters", "strict") if self.sent.get(key)}
        if self.type == "custom":
            function["parameters"] = _FREE_INPUT
            if self.format and (grammar := self.format.definition):
                description = self.sent.get("description", "")
                function["description"] = f"{description}\nThe input follows this grammar:\n{grammar}"
        return DeclaredTool(self.name, namespace, self.type == "custom", function)


class HostedTool(Verbatim, Markable):
    """One that OpenAI would run itself, such as its web search. It is passed over."""


class Namespace(Verbatim, Markable):
    type: Literal["namespace"]
    name: str
    tools: list[
        Annotated[
            Annotated[FunctionTool, Tag("FunctionTool")] | Annotated[HostedTool, Tag("HostedTool")],
            Discriminator(by_type(FunctionTool, otherwise=HostedTool)),
        ]
    ]


ResponsesTool = Annotated[
    Annotated[FunctionTool, Tag("FunctionTool")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[HostedTool, Tag("HostedTool")],
    Discriminator(by_type(FunctionTool, Namespace, otherwise=HostedTool)),
]


def declared_tools(tools: Iterable[ResponsesTool], namespace: str | None = None) -> Iterator[DeclaredTool]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from declared_tools(tool.tools, tool.name)
        elif isinstance(tool, FunctionTool):
            yield tool.declared(namespace)


class MessageItem(Wire):
    type: Literal["message", None] = None
    role: WireRole
    content: Content = []

    def read(self, index: int) -> Message:
        return Message(ROLES[self.role], read_parts(self.content, f"input[{index}].content"), index=index)


class ReasoningItem(Wire):
    type: Literal["reasoning"]
    content: Content = []
    summary: Content = []

    def read(self, index: int) -> Message:
        thought = Message("assistant", read_parts(self.content or self.summary, f"input[{index}]"))
        return Message("assistant", reasoning=thought.content, index=index)


class CallItem(Wire):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: Any = None

    def read(self, index: int) -> Message:
        is_custom = self.type == "custom_tool_call"
        arguments = json.dumps({"input": self.input}, ensure_ascii=False) if is_custom else self.arguments or "{}"
        call = ToolCall(self.call_id or "", _flat_name(self.name, self.namespace), arguments)
        return Message("assistant", tool_calls=(call,), index=index)


class OutputItem(Wire):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content = []

    def read(self, index: int) -> Message:
        parts = read_parts(self.output, f"input[{index}].output")
        return Message("tool", parts, tool_call_id=self.call_id or "", index=index)


class OtherItem(Wire):
    type: Literal["web_search_call"] | str

    def read(self, index: int) -> None:
        if self.type != "web_search_call":
            raise ConversationError(f"input[{index}] has the type {self.type[:100]!r}, which is not supported")


Item = Annotated[
    Annotated[MessageItem, Tag("MessageItem")]
    | Annotated[ReasoningItem, Tag("ReasoningItem")]
    | Annotated[CallItem, Tag("CallItem")]
    | Annotated[OutputItem, Tag("OutputItem")]
    | Annotated[OtherItem, Tag("OtherItem")],
    Discriminator(by_type(MessageItem, ReasoningItem, CallItem, OutputItem, otherwise=OtherItem)),
]


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextOptions(Wire):
    format: OutputFormat | None = None


class ReasoningOptions(Wire):
    effort: str | None = None


class ResponsesBody(ChatBody):
    input: Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])]
    instructions: str | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: OpenAIToolChoice = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    conversation: Any = None

    @property
    def output_format(self) -> OutputFormat | None:
        return self.text.format if self.text else None

    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest:
        if self.previous_response_id or self.conversation:
            name = "previous_response_id" if self.previous_response_id else "conversation"
            raise RequestError(f"{name} is not supported: this server stores no responses, so send the whole input")
        messages = [Message.of("system", self.instructions)] if self.instructions else []
        items = filter(None, (item.read(index) for index, item in enumerate(self.input)))
        for role, group in groupby(items, key=lambda message: message.role):
            run = list(group)
            messages += [_joined(run)] if role == "assistant" else run
        tools = distinct_tools(
            {"type": "function", "function": tool.function} for tool in declared_tools(self.tools or ())
        )
        effort = self.reasoning and self.reasoning.effort
        return self.assemble(
            Conversation(tuple(messages), tools),
            owner=owner,
            sampling=self.sampling(defaults, max_tokens=self.max_output_tokens),
            constraints=openai_constraints(self.tool_choice, self.parallel_tool_calls, self.output_format),
            thinks=effort != "none" if effort else None,
            tools=self.tools or (),
        )


def _joined(items: list[Message]) -> Message:
    """One reply is sent as several items."""
    reply = replace(
        items[0],
        parts=tuple(part for item in items for part in item.parts),
        reasoning="".join(item.reasoning or "" for item in items) or None,
        tool_calls=tuple(call for item in items for call in item.tool_calls),
    )
    return reply.with_text("".join(item.content for item in items))
