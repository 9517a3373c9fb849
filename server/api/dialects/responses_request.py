"""The request of OpenAI's Responses: its items and its options."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from hotzone.compression.conversation import Conversation, ConversationError, MediaPart, Message, Role, ToolCall
from hotzone.compression.openai_format import (
    ROLES,
    Content,
    Verbatim,
    Wire,
    WireRole,
    distinct_tools,
    read_parts,
    unsupported,
)
from hotzone.server.api.context import Server
from hotzone.server.api.dialects.bodies import by_type
from hotzone.server.api.dialects.chat_body import (
    ChatBody,
    OpenAIToolChoice,
    OutputFormat,
    effort_variables,
    openai_constraints,
)
from hotzone.server.api.dialects.responses_tools import (
    DeclaredTool,
    ResponsesTool,
    declared_tools,
    flat_name,
    hosted_types,
    read_arguments,
)
from hotzone.server.chat.truncation import prepare_truncated
from hotzone.server.chat.types import ChatRequest, Turn
from hotzone.server.engine.request import Sampling

_NO_STATE = unsupported("this server stores no responses, so send the whole input")
_NO_PERSISTENCE = unsupported("reasoning ends with each reply")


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
        call = ToolCall(self.call_id or "", flat_name(self.name, self.namespace), arguments)
        return Message("assistant", tool_calls=(call,), index=index)


class OutputItem(Wire):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content = []

    def read(self, index: int) -> Message:
        parts = read_parts(self.output, f"input[{index}].output")
        return Message("tool", parts, tool_call_id=self.call_id or "", index=index)


class BuiltInCallItem(Verbatim):
    type: Literal["local_shell_call", "shell_call", "apply_patch_call", "tool_search_call"]
    call_id: str | None = None

    def read(self, index: int) -> Message:
        name = self.type.removesuffix("_call")
        arguments = json.dumps(read_arguments(name, self.sent), ensure_ascii=False)
        return Message("assistant", tool_calls=(ToolCall(self.call_id or "", name, arguments),), index=index)


class Outcome(Wire):
    exit_code: int | None = None


class CommandOutput(Wire):
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome = Outcome(exit_code=0)

    @property
    def text(self) -> str:
        code = self.outcome.exit_code
        ending = "Timed out" if code is None else f"Exit code {code}" if code else ""
        return "\n".join(filter(None, (self.stdout, self.stderr, ending)))


class BuiltInOutputItem(Wire):
    type: Literal["local_shell_call_output", "shell_call_output", "apply_patch_call_output"]
    call_id: str | None = None
    id: str | None = None
    """The output of a local shell has its call's id here."""
    output: str | list[CommandOutput] | None = None
    status: str | None = None

    def read(self, index: int) -> Message:
        text = "\n".join(one.text for one in self.output) if isinstance(self.output, list) else self.output or ""
        text = f"Error:\n{text}" if self.status == "failed" else text
        return Message.of("tool", text, tool_call_id=self.call_id or self.id or "", index=index)


class ToolsItem(Wire):
    """Tools that join those of the request."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: list[ResponsesTool] = []

    def read(self, index: int) -> Message | None:
        if self.type == "additional_tools":
            return None
        names = ", ".join(tool.function["name"] for tool in declared_tools(self.tools))
        return Message.of("tool", f"Tools found: {names or 'none'}", tool_call_id=self.call_id or "", index=index)


class ReasoningOptions(Wire):
    effort: str | None = None
    context: str | None = None
    mode: Annotated[Any, unsupported("the model has only the standard mode", "standard")] = None
    experimental: Annotated[Any, _NO_PERSISTENCE] = None


class UpdateItem(Wire):
    type: Literal["configuration_update"]
    reasoning: ReasoningOptions | None = None
    text: Annotated[Any, unsupported("set text in the request itself")] = None
    tools: Annotated[Any, unsupported("set tools in the request itself")] = None

    def read(self, index: int) -> None:
        return None


class OtherItem(Wire):
    """The work of a tool that OpenAI ran, or something else that only its own models can read."""

    type: Literal["item_reference", "compaction_trigger"] | str

    def read(self, index: int) -> Message:
        if self.type in ("item_reference", "compaction_trigger"):
            raise ConversationError(
                f"input[{index}] has the type {self.type!r}, which is not supported: send the whole input"
            )
        role: Role = "assistant" if self.type.endswith("_call") else "user"
        return Message(role, (MediaPart(self.type, f"input[{index}]"),), index=index)


Item = Annotated[
    Annotated[MessageItem, Tag("MessageItem")]
    | Annotated[ReasoningItem, Tag("ReasoningItem")]
    | Annotated[CallItem, Tag("CallItem")]
    | Annotated[OutputItem, Tag("OutputItem")]
    | Annotated[BuiltInCallItem, Tag("BuiltInCallItem")]
    | Annotated[BuiltInOutputItem, Tag("BuiltInOutputItem")]
    | Annotated[ToolsItem, Tag("ToolsItem")]
    | Annotated[UpdateItem, Tag("UpdateItem")]
    | Annotated[OtherItem, Tag("OtherItem")],
    Discriminator(
        by_type(
            MessageItem,
            ReasoningItem,
            CallItem,
            OutputItem,
            BuiltInCallItem,
            BuiltInOutputItem,
            ToolsItem,
            UpdateItem,
            otherwise=OtherItem,
        )
    ),
]


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextOptions(Wire):
    format: OutputFormat | None = None
    verbosity: str | None = None


class CacheOptions(Wire):
    prewarm: bool | None = None


class ResponsesBody(ChatBody):
    input: Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])]
    instructions: str | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: OpenAIToolChoice = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    top_logprobs: int | None = None
    include: list[str] | None = None
    prompt_cache_options: CacheOptions | None = None
    previous_response_id: Annotated[Any, _NO_STATE] = None
    conversation: Annotated[Any, _NO_STATE] = None
    prompt: Annotated[Any, _NO_STATE] = None
    background: Annotated[Any, unsupported("this server stores no responses, so wait for the reply")] = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs or "message.output_text.logprobs" in (self.include or ()))

    def declared(self) -> list[DeclaredTool]:
        """The request's tools, and then those that its items add. An item may repeat a tool."""
        tools = list(declared_tools(self.tools or ()))
        names = {tool.function["name"] for tool in tools}
        added = {tool.function["name"]: tool for tool in declared_tools(self._added_tools())}
        return tools + [tool for name, tool in added.items() if name not in names]

    def _added_tools(self) -> Iterator[ResponsesTool]:
        return (tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools)

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"tools[{kind}]" for kind in hosted_types([*(self.tools or ()), *self._added_tools()]))
        yield from self.output_format.ignored("text.format") if self.output_format else ()
        if self.text and self.text.verbosity:
            yield "text.verbosity"
        if self.reasoning and self.reasoning.context not in (None, "auto"):
            yield "reasoning.context"

    def prepare(self, server: Server, *, read_only: bool = False) -> Turn:
        if self.truncation != "auto":
            return super().prepare(server, read_only=read_only)
        return prepare_truncated(server.chat, self.request(server.engine.defaults, server.owner), read_only=read_only)

    @property
    def output_format(self) -> OutputFormat | None:
        return self.text.format if self.text else None

    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest:
        messages = [Message.of("system", self.instructions)] if self.instructions else []
        items = filter(None, (item.read(index) for index, item in enumerate(self.input)))
        for role, group in groupby(items, key=lambda message: message.role):
            run = list(group)
            messages += [_joined(run)] if role == "assistant" else run
        tools = distinct_tools({"type": "function", "function": tool.function} for tool in self.declared())
        options = [self.reasoning, *(item.reasoning for item in self.input if isinstance(item, UpdateItem))]
        effort = next((one.effort for one in reversed(options) if one and one.effort), None)
        only_warms = self.prompt_cache_options and self.prompt_cache_options.prewarm
        sampling = self.sampling(
            defaults,
            max_tokens=0 if only_warms else self.max_output_tokens,
            logprobs=(self.top_logprobs or 0) if self.wants_logprobs else None,
        )
        return self.assemble(
            Conversation(tuple(messages), tools),
            owner=owner,
            sampling=sampling,
            constraints=openai_constraints(self.tool_choice, self.parallel_tool_calls, self.output_format),
            variables=effort_variables(effort),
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
