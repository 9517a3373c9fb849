"""Anthropic's Messages."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Discriminator, Field, Tag

from hotzone.compression.conversation import ContentPart, Conversation, Message, TextPart, Tool, ToolCall
from hotzone.compression.openai_format import (
    EMPTY_IS_ABSENT,
    ROLES,
    Content,
    Json,
    Markable,
    Verbatim,
    Wire,
    WirePart,
    WireRole,
    as_parts,
    cache_marks,
    distinct_tools,
    read_parts,
    unsupported,
)
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import TextRoute, by_type
from hotzone.server.api.dialects.chat_body import ChatBody, count_tokens, respond
from hotzone.server.api.dialects.client_tools import ANTHROPIC_TOOLS, SCREEN_TOOLS, Callers, described
from hotzone.server.api.dialects.content_blocks import BlockWriter, ContentBlock
from hotzone.server.api.errors import Failure
from hotzone.server.chat.types import ChatRequest, Constraints, Turn
from hotzone.server.engine.request import RequestError, Sampling

router = APIRouter(route_class=TextRoute)

_BILLING_HEADER = "x-anthropic-billing-header:"  # Claude Code starts its system prompt with this, and it varies.
_SIGNATURE = "hotzone"  # Clients drop a thinking block that has none.
_TOOL_FIELDS = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
_NO_STATE = unsupported("this server stores no conversations, so send all the messages")


class ToolUse(Markable):
    type: Literal["tool_use"]
    id: str | None = None
    name: str
    input: Any = None


class ToolResult(Markable):
    type: Literal["tool_result"]
    tool_use_id: str | None = None
    content: Content = []
    is_error: bool | None = None
    status: str | None = None

    def read(self, place: str) -> tuple[ContentPart, ...]:
        """Templates have no place for a result's state, so its first line tells it."""
        state = "Error:" if self.is_error or self.status == "failed" else "Still running:" * (self.status == "running")
        return (*([TextPart(state)] if state else []), *read_parts(self.content, f"{place}.content"))


class Thinking(Markable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None


InputBlock = Annotated[
    Annotated[ToolUse, Tag("ToolUse")]
    | Annotated[ToolResult, Tag("ToolResult")]
    | Annotated[Thinking, Tag("Thinking")]
    | Annotated[WirePart, Tag("WirePart")],
    Discriminator(by_type(ToolUse, ToolResult, Thinking, otherwise=WirePart)),
]


class InputMessage(Markable):
    role: WireRole
    content: Annotated[
        list[InputBlock], BeforeValidator(as_parts, json_schema_input_type=str | list[InputBlock] | None)
    ] = []

    def read(self, index: int) -> Iterator[Message]:
        """A user's message holds tool results as blocks. Each becomes a message of its own."""
        parts: list[ContentPart] = []
        thoughts, calls, has_results = [], [], False
        for number, block in enumerate(self.content):
            place = f"messages[{index}].content[{number}]"
            match block:
                case ToolResult():
                    has_results, result = True, block.read(place)
                    marks = cache_marks([self, block, *block.content])
                    yield Message("tool", result, tool_call_id=block.tool_use_id, index=index, cache_marks=marks)
                case ToolUse():
                    calls.append(
                        ToolCall(block.id or "", block.name, json.dumps(block.input or {}, ensure_ascii=False))
                    )
                case Thinking():
                    thoughts.append(block.thinking or "")
                case WirePart():
                    parts.append(block.read(place))
        if has_results and not parts:
            return
        message = Message(
            role=ROLES[self.role],
            parts=tuple(parts),
            reasoning="".join(thoughts) or None,
            tool_calls=tuple(calls),
            index=index,
            cache_marks=cache_marks([self, *(block for block in self.content if not isinstance(block, ToolResult))]),
        )
        # An assistant's blocks are pieces of one stream, so no line break goes between them.
        texts = [part.text for part in parts if isinstance(part, TextPart)]
        yield message.with_text("".join(texts)) if message.role == "assistant" and texts[1:] else message


class InputTool(Verbatim, Markable):
    name: str | None = None
    type: str | None = None
    input_schema: Annotated[Json | None, EMPTY_IS_ABSENT] = None
    input_examples: list[Any] | None = None
    allowed_callers: Callers = None

    @property
    def kind(self) -> str:
        """Its type, less the date that gives the version."""
        return re.sub(r"_\d{8}$", "", self.type or "custom")

    @property
    def is_hosted(self) -> bool:
        """Whether Anthropic would run it, as it does its web search. Such a tool is passed over."""
        return "input_schema" not in self.sent and self.kind not in (*ANTHROPIC_TOOLS, *SCREEN_TOOLS)

    def read(self) -> Tool:
        if self.kind in SCREEN_TOOLS:
            raise RequestError(f"tools of the type {self.type} are not supported: the model cannot see a screen")
        if self.name is None:
            raise RequestError("a tool needs a name")
        function = {ours: self.sent[theirs] for theirs, ours in _TOOL_FIELDS.items() if theirs in self.sent}
        if "input_schema" not in self.sent:
            function |= ANTHROPIC_TOOLS[self.kind]
        if self.input_examples:
            function = described(function, f"Example inputs: {json.dumps(self.input_examples, ensure_ascii=False)}")
        return {"type": "function", "function": function}


class InputToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Wire):
    type: Literal["enabled", "disabled"] | str | None = None
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class SchemaFormat(Wire):
    schema_: Json = Field(alias="schema")


class OutputConfig(Wire):
    format: SchemaFormat | None = None
    effort: str | None = None
    task_budget: Any = None


class MessagesBody(ChatBody):
    messages: list[InputMessage]
    system: Content = []
    tools: list[InputTool] | None = None
    tool_choice: InputToolChoice | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    thinking: Annotated[ThinkingConfig | None, EMPTY_IS_ABSENT] = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None
    container: Annotated[Any, unsupported("this server runs no code")] = None
    mcp_servers: Annotated[Any, unsupported("this server runs no tools, so declare them in tools")] = None
    compaction: Annotated[Any, unsupported("ask the model for a summary in a message", None)] = None
    thread: Annotated[Any, _NO_STATE] = None
    resumption: Annotated[Any, _NO_STATE] = None

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"tools[{tool.type or tool.name}]" for tool in self.tools or () if tool.is_hosted)
        if self.thinking and self.thinking.display == "omitted":
            yield "thinking.display"
        if self.output_config and self.output_config.task_budget:
            yield "output_config.task_budget"
        for block in (block for message in self.messages for block in message.content):
            for part in block.content if isinstance(block, ToolResult) else [block]:
                match part.model_extra:
                    case {"citations": {"enabled": True}}:
                        yield "citations"

    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest:
        messages = [*self._system(), *(one for index, item in enumerate(self.messages) for one in item.read(index))]
        tools = distinct_tools(tool.read() for tool in self.tools or () if not tool.is_hosted)
        choice = self.tool_choice or InputToolChoice()
        output = (self.output_config and self.output_config.format) or self.output_format
        constraints = Constraints(
            calls="required" if choice.type in ("any", "tool") else "none" if choice.type == "none" else "auto",
            only=(choice.name,) if choice.type == "tool" else None,
            several_calls=not (choice.disable_parallel_tool_use or choice.type == "tool"),
            schema=output.schema_ if output else None,
            strict=True,
            thinking_tokens=self.thinking.budget_tokens if self.thinking else None,
        )
        prefilled = (
            messages and messages[-1].role == "assistant" and messages[-1].content and not messages[-1].tool_calls
        )
        return self.assemble(
            Conversation(tuple(messages), tools),
            owner=owner,
            sampling=self.sampling(defaults, stop=self.stop_sequences),
            constraints=constraints,
            variables={
                "enable_thinking": self.thinking.type != "disabled" if self.thinking else None,
                "reasoning_effort": self.output_config and self.output_config.effort,
            },
            tools=self.tools or (),
            ending="open" if prefilled else "reply",
        )

    def _system(self) -> list[Message]:
        parts = (_without_billing_header(part) for part in read_parts(self.system, "system"))
        kept = tuple(part for part in parts if part != TextPart(""))
        return [Message("system", kept, cache_marks=cache_marks(self.system))] if kept else []


def _without_billing_header(part: ContentPart) -> ContentPart:
    if isinstance(part, TextPart) and part.text.startswith(_BILLING_HEADER):
        return TextPart(part.text.partition("\n")[2])
    return part


@router.post("/v1/messages")
async def messages(body: MessagesBody, server: ThisServer) -> Response:
    return await respond(body, server, lambda turn: _MessageWriter(body, turn, server))


@router.post("/v1/messages/count_tokens")
async def input_tokens(body: MessagesBody, server: ThisServer) -> Response:
    return await count_tokens(body, server)


def _usage(prompt: int, reused: int, generated: int) -> Json:
    """The three kinds of input add up to the prompt."""
    return {
        "input_tokens": prompt - reused,
        "cache_read_input_tokens": reused,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


class _MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, turn: Turn, server: Server) -> None:
        super().__init__()
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": server.model_name,
        }
        tokens, self._prompt_tokens = turn.prompt.tokens, len(turn.prompt.tokens)
        self._cached = server.engine.cached_tokens(tokens[:-1], turn.request.scope) if body.stream else None

    def start(self) -> Iterable[Json]:
        """Its usage is what the cache held when the request arrived. The stream's last event corrects that."""
        asked = self._cached
        cached = asked.result() if asked and asked.done() and not asked.exception() else 0
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(self._prompt_tokens, cached, 0),
        }
        return [{"type": "message_start", "message": message}]

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        empty = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def extended(self, block: ContentBlock, text: str) -> Iterator[Json]:
        kind, key = {
            "text": ("text", "text"),
            "reasoning": ("thinking", "thinking"),
            "call": ("input_json", "partial_json"),
        }[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", key: text}}

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage(), **self.extension}
        yield {"type": "message_stop", **self.extension}

    def heartbeat(self) -> Json:
        return {"type": "ping"}

    def error(self, failure: Failure) -> Json:
        return failure.for_anthropic()

    def whole(self) -> Json:
        content = [self._content(block) for block in self.whole_blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage(), **self.extension}

    def _content(self, block: ContentBlock) -> Json:
        if block.kind == "call":
            values = ToolCall(block.id, block.name, block.text or "{}").values
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": values}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
        return {"type": "text", "text": block.text}

    def _stop(self) -> Json:
        finish, called = self.finishes[0], any(block.kind == "call" for block in self.blocks)
        ordinary = "stop_sequence" if finish.stop_string else "tool_use" if called else "end_turn"
        return {
            "stop_reason": "max_tokens" if finish.reason == "length" else ordinary,
            "stop_sequence": finish.stop_string,
        }

    def _usage(self) -> Json:
        return _usage(self.usage.prompt_tokens, self.usage.reused_tokens, self.usage.generated_tokens)
