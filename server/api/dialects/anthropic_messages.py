"""Anthropic's Messages."""

import json
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from hotzone.compression.conversation import Conversation, Message, ToolCall
from hotzone.compression.openai_format import expect, optional_text, read_part, read_role, read_text, read_tools
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import TextRoute
from hotzone.server.api.dialects.chat_body import ChatBody, respond
from hotzone.server.api.dialects.content_blocks import BlockWriter, ContentBlock
from hotzone.server.api.errors import Failure
from hotzone.server.api.streaming import Json
from hotzone.server.chat.types import ChatRequest, Constraints, Turn
from hotzone.server.engine.request import Sampling

router = APIRouter(route_class=TextRoute)

_BILLING_HEADER = "x-anthropic-billing-header:"  # Claude Code's, and different each time
_SIGNATURE = "hotzone"  # clients drop a thinking block that has none


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputFormat(BaseModel):
    schema_: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None


class MessagesBody(ChatBody):
    messages: list[Json]
    system: str | list[Any] | None = None
    tools: list[Json] | None = None
    tool_choice: ToolChoice | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    thinking: Json | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None

    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest:
        messages = [*self._system(), *(part for index, item in enumerate(self.messages) for part in _read(item, index))]
        # Tools that Anthropic would run itself, such as its web search, have no schema and are passed over.
        tools = [_as_function(tool) for tool in self.tools or () if "input_schema" in tool]
        choice = self.tool_choice or ToolChoice()
        output = (self.output_config and self.output_config.format) or self.output_format
        constraints = Constraints(
            "required" if choice.type in ("any", "tool") else "none" if choice.type == "none" else "auto",
            (choice.name,) if choice.type == "tool" else None,
            not (choice.disable_parallel_tool_use or choice.type == "tool"),
            output.schema_ if output else None,
            strict=True,
        )
        prefilled = bool(
            messages and messages[-1].role == "assistant" and messages[-1].content and not messages[-1].tool_calls
        )
        return self.assemble(
            owner,
            Conversation(tuple(messages), read_tools(tools)),
            self.sampling(defaults, stop=self.stop_sequences),
            constraints,
            self.thinking.get("type") != "disabled" if self.thinking else None,
            "open" if prefilled else "reply",
        )

    def _system(self) -> list[Message]:
        blocks = self.system if isinstance(self.system, list) else [self.system or ""]
        texts = (read_part(block, f"system[{index}]") for index, block in enumerate(blocks))
        kept = (text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts)
        return [Message("system", text)] if (text := "\n".join(filter(None, kept))) else []


def _as_function(tool: Json) -> Json:
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {"type": "function", "function": {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}}


def _read(item: Json, index: int) -> Iterator[Message]:
    """A user's message holds tool results as blocks. Each becomes a message of its own."""
    place, content = f"messages[{index}]", item.get("content")
    role = read_role(item, place)
    texts, thoughts, calls, results = [], [], [], 0
    blocks: list[Any] = content if isinstance(content, list) else [read_text(content, f"{place}.content")]
    for number, block in enumerate(blocks):
        here = f"{place}.content[{number}]"
        match block.get("type") if isinstance(block, dict) else None:
            case "tool_result":
                results += 1
                text = read_text(block.get("content"), f"{here}.content")
                yield Message("tool", text, tool_call_id=optional_text(block, "tool_use_id", here), index=index)
            case "tool_use":
                arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
                calls.append(
                    ToolCall(
                        optional_text(block, "id", here) or "",
                        expect(block.get("name"), str, f"{here}.name"),
                        arguments,
                    )
                )
            case "thinking":
                thoughts.append(optional_text(block, "thinking", here) or "")
            case "redacted_thinking":
                pass
            case _:
                texts.append(read_part(block, here))
    if texts or not results:
        # An assistant's blocks are pieces of one stream.
        text = ("" if role == "assistant" else "\n").join(texts)
        yield Message(role, text, "".join(thoughts) or None, tuple(calls), index=index)


@router.post("/v1/messages")
async def messages(body: MessagesBody, server: ThisServer) -> Response:
    return await respond(body, server, lambda turn: _MessageWriter(turn, server))


@router.post("/v1/messages/count_tokens")
def count_tokens(body: MessagesBody, server: ThisServer) -> Json:
    return {"input_tokens": len(body.prepare(server, read_only=True).prompt.tokens)}


def _usage(prompt: int, reused: int, generated: int) -> Json:
    """The three kinds of input add up to the prompt."""
    return {
        "input_tokens": prompt - reused,
        "cache_read_input_tokens": reused,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


class _MessageWriter(BlockWriter):
    def __init__(self, turn: Turn, server: Server) -> None:
        super().__init__()
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": server.model_name,
        }
        tokens = turn.prompt.tokens
        # The stream opens before the engine has counted. Its last event corrects this.
        self._expected = _usage(len(tokens), server.engine.cached_tokens(tokens[:-1], turn.request.scope), 0)

    def start(self) -> Iterable[Json]:
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._expected,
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
        content = [self._content(block) for block in self.blocks]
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
