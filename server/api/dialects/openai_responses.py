"""OpenAI's Responses, without stored state."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from fastapi import APIRouter, Response
from pydantic import BaseModel

from hotzone.compression.conversation import Conversation, ConversationError, Message, ToolCall
from hotzone.compression.openai_format import expect, optional_text, read_role, read_text, read_tools
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import TextRoute
from hotzone.server.api.dialects.chat_body import ChatBody, openai_constraints, respond
from hotzone.server.api.dialects.content_blocks import BlockWriter, ContentBlock
from hotzone.server.api.errors import Failure
from hotzone.server.api.streaming import Json
from hotzone.server.chat.types import ChatRequest
from hotzone.server.engine.request import RequestError, Sampling

router = APIRouter(route_class=TextRoute)

_FREE_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Declared(NamedTuple):
    """A tool as the client declared it. The model sees a plain function, named with its namespace."""

    name: str
    namespace: str | None
    custom: bool
    function: Json


def _flat_name(name: object, namespace: object) -> str:
    return f"{namespace}.{name}" if namespace else str(name)


def _declared(tools: list[Any], place: str = "tools", namespace: str | None = None) -> Iterator[_Declared]:
    """Tools that OpenAI would run itself, such as its web search, are passed over."""
    for index, tool in enumerate(tools):
        here = f"{place}[{index}]"
        kind = expect(tool, dict, here).get("type")
        if kind not in ("function", "custom", "namespace"):
            continue
        name = expect(tool.get("name"), str, f"{here}.name")
        if kind == "namespace":
            yield from _declared(expect(tool.get("tools"), list, f"{here}.tools"), f"{here}.tools", name)
            continue
        function: Json = {"name": _flat_name(name, namespace)}
        function |= {key: tool[key] for key in ("description", "parameters", "strict") if tool.get(key)}
        if kind == "custom":
            function["parameters"] = _FREE_INPUT
            if isinstance(tool.get("format"), dict) and (grammar := tool["format"].get("definition")):
                function["description"] = f"{tool.get('description', '')}\nThe input follows this grammar:\n{grammar}"
        yield _Declared(name, namespace, kind == "custom", function)


class TextOptions(BaseModel):
    format: Json | None = None


class ResponsesBody(ChatBody):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: Json | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    conversation: Any = None

    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest:
        if self.previous_response_id or self.conversation:
            name = "previous_response_id" if self.previous_response_id else "conversation"
            raise RequestError(f"{name} is not supported: this server stores no responses, so send the whole input")
        messages = [Message("system", self.instructions)] if self.instructions else []
        for index, item in enumerate(
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        ):
            if message := _read(item, index):
                joins = messages and messages[-1].role == message.role == "assistant"
                messages.append(_joined(messages.pop(), message) if joins else message)
        tools = read_tools([{"type": "function", "function": tool.function} for tool in _declared(self.tools or [])])
        effort = (self.reasoning or {}).get("effort")
        return self.assemble(
            owner,
            Conversation(tuple(messages), tools),
            self.sampling(defaults, max_tokens=self.max_output_tokens),
            openai_constraints(self.tool_choice, self.parallel_tool_calls, self.text.format if self.text else None),
            effort != "none" if effort else None,
        )


def _read(item: Json, index: int) -> Message | None:
    place = f"input[{index}]"
    identifier = optional_text(item, "call_id", place) or ""
    match kind := item.get("type") or "message":
        case "message":
            return Message(read_role(item, place), read_text(item.get("content"), f"{place}.content"), index=index)
        case "reasoning":
            return Message(
                "assistant", reasoning=read_text(item.get("content") or item.get("summary"), place), index=index
            )
        case "function_call" | "custom_tool_call":
            name = _flat_name(expect(item.get("name"), str, f"{place}.name"), item.get("namespace"))
            free = json.dumps({"input": item.get("input")}, ensure_ascii=False)
            arguments = free if kind == "custom_tool_call" else optional_text(item, "arguments", place) or "{}"
            return Message("assistant", tool_calls=(ToolCall(identifier, name, arguments),), index=index)
        case "function_call_output" | "custom_tool_call_output":
            return Message(
                "tool", read_text(item.get("output"), f"{place}.output"), tool_call_id=identifier, index=index
            )
        case "web_search_call":
            return None
    raise ConversationError(f"{place} has the type {kind!r}, which is not supported")


def _joined(first: Message, second: Message) -> Message:
    """One reply is sent as several items."""
    reasoning = (first.reasoning or "") + (second.reasoning or "") or None
    return replace(
        first,
        content=first.content + second.content,
        reasoning=reasoning,
        tool_calls=first.tool_calls + second.tool_calls,
    )


@router.post("/v1/responses")
async def responses(body: ResponsesBody, server: ThisServer) -> Response:
    return await respond(body, server, lambda turn: _ResponseWriter(body, server))


class _ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, server: Server) -> None:
        super().__init__()
        self._id = uuid.uuid4().hex
        self._control_tokens = server.chat.template.control_tokens
        self._numbers = count()
        self._tools = {tool.function["name"]: tool for tool in _declared(body.tools or [])}
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": server.model_name,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "store": False,
            "metadata": {},
            "error": None,
            "incomplete_details": None,
            **body.model_dump(include={"instructions", "temperature", "top_p", "max_output_tokens"}),
        }

    def start(self) -> Iterable[Json]:
        return [self._progress("created"), self._progress("in_progress")]

    def heartbeat(self) -> Json:
        return self._progress("in_progress")

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def extended(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if not self._is_custom(block):  # whose input is known only once its JSON is whole
            yield self._about(block, f"{self._channel(block)}.delta", delta=text)

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        item, done = self._item(block), f"{self._channel(block)}.done"
        if self._is_custom(block):
            yield self._about(block, f"{self._channel(block)}.delta", delta=item["input"])
            yield self._about(block, done, input=item["input"])
        elif block.kind == "call":
            yield self._about(block, done, name=item["name"], arguments=block.text)
        else:
            yield self._about(block, done, text=block.text)
            yield self._about(block, "content_part.done", part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response, **self.extension)

    def error(self, failure: Failure) -> Json:
        error = {"code": "server_error", "message": failure.message}
        return self._event("failed", response={**self._head, "status": "failed", "output": [], "error": error})

    def whole(self) -> Json:
        usage, cut = self.usage, self.finishes[0].reason == "length"
        return {
            **self._head,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.reused_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": self._count_reasoning()},
                "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            },
            **self.extension,
        }

    def _count_reasoning(self) -> int:
        thoughts = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        return min(self._control_tokens.count(thoughts), self.usage.generated_tokens)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _progress(self, name: str) -> Json:
        return self._event(name, response={**self._head, "status": "in_progress", "output": [], "usage": None})

    def _about(self, block: ContentBlock, name: str, /, **fields: Any) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.name in self._tools and self._tools[block.name].custom

    def _channel(self, block: ContentBlock) -> str:
        call = "custom_tool_call_input" if self._is_custom(block) else "function_call_arguments"
        return {"text": "output_text", "reasoning": "reasoning_text", "call": call}[block.kind]

    def _part(self, block: ContentBlock) -> Json:
        return {"type": self._channel(block), "text": block.text} | (
            {"annotations": []} if block.kind == "text" else {}
        )

    def _item_id(self, block: ContentBlock) -> str:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[block.kind]
        return f"{prefix}_{self._id}_{block.index}"

    def _item(self, block: ContentBlock) -> Json:
        cut = block is self.blocks[-1] and 0 in self.finishes and self.finishes[0].reason == "length"
        item: Json = {"id": self._item_id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        tool = self._tools.get(block.name) or _Declared(block.name, None, False, {})
        item |= {"call_id": block.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.custom:
            return item | {
                "type": "custom_tool_call",
                "input": str(ToolCall("", "", block.text).values.get("input", block.text)),
            }
        return item | {"type": "function_call", "arguments": block.text}
