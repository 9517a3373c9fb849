"""OpenAI's Responses, without stored state."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, dropwhile
from typing import Any

from fastapi import APIRouter, Response

from hotzone.compression.conversation import ToolCall
from hotzone.compression.openai_format import Json
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import TextRoute
from hotzone.server.api.dialects.chat_body import ToolChoice, count_tokens, respond
from hotzone.server.api.dialects.content_blocks import BlockWriter, ContentBlock
from hotzone.server.api.dialects.openai_chat import write_logprob
from hotzone.server.api.dialects.responses_request import ResponsesBody
from hotzone.server.api.dialects.responses_tools import ARGUMENTS_FIELD, DeclaredTool, write_arguments
from hotzone.server.api.errors import Failure
from hotzone.server.chat.reply.events import Event, Scored
from hotzone.server.chat.reply.parsing import is_whole

router = APIRouter(route_class=TextRoute)


@router.post("/v1/responses")
async def responses(body: ResponsesBody, server: ThisServer) -> Response:
    return await respond(body, server, lambda turn: _ResponseWriter(body, server))


@router.post("/v1/responses/input_tokens")
async def input_tokens(body: ResponsesBody, server: ThisServer) -> Response:
    return await count_tokens(body, server, object="response.input_tokens")


class _ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, server: Server) -> None:
        super().__init__()
        self._id = uuid.uuid4().hex
        self._control_tokens = server.chat.template.control_tokens
        self._numbers = count()
        self._tools = {tool.function["name"]: tool for tool in body.declared()}
        self._token_bytes = server.engine.token_bytes
        self._unseen_tokens = {*self._control_tokens.ids.values(), *server.engine.info.end_tokens}
        self._unplaced: list[Json] = []
        """Log-probabilities arrive ahead of their text, which alone tells the block that they belong to."""
        self._logprobs: defaultdict[int, list[Json]] = defaultdict(list)
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": server.model_name,
            "tools": [tool.sent for tool in body.tools or ()],
            "tool_choice": body.tool_choice.sent
            if isinstance(body.tool_choice, ToolChoice)
            else body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": {"format": body.output_format.sent if body.output_format else {"type": "text"}},
            "store": False,
            "metadata": {},
            "truncation": body.truncation or "disabled",
            "error": None,
            "incomplete_details": None,
            **body.model_dump(include={"instructions", "temperature", "top_p", "max_output_tokens", "top_logprobs"}),
        }

    def feed(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Scored):
            seen = (logprob for logprob in event.logprobs if logprob.token not in self._unseen_tokens)
            self._unplaced += (write_logprob(logprob, self._token_bytes) for logprob in seen)
        return super().feed(event)

    def start(self) -> Iterable[Json]:
        return [self._progress("created"), self._progress("in_progress")]

    def heartbeat(self) -> Json:
        return self._progress("in_progress")

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        return iter(()) if self._is_held(block) else self._added(block)

    def _added(self, block: ContentBlock) -> Iterator[Json]:
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        item |= {"input": ""} if self._is_custom(block) else {}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def extended(self, block: ContentBlock, text: str) -> Iterator[Json]:
        logprobs, self._unplaced = self._unplaced, []
        if block.kind == "text":
            if len(block.parts) == 1 and not text[:1].isspace():  # The space before a text is no part of it.
                logprobs = list(dropwhile(lambda logprob: logprob["token"].isspace(), logprobs))
            self._logprobs[block.index] += logprobs
            yield self._about(block, "output_text.delta", delta=text, logprobs=logprobs)
        elif not self._is_held(block):
            yield self._about(block, f"{self._channel(block)}.delta", delta=text)

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        if self._is_held(block):
            if not is_whole(block.text):
                return
            yield from self._added(block)
        item, done = self._item(block), f"{self._channel(block)}.done"
        if self._is_custom(block):
            yield self._about(block, f"{self._channel(block)}.delta", delta=item["input"])
            yield self._about(block, done, input=item["input"])
        elif item["type"] == "function_call":
            yield self._about(block, done, name=item["name"], arguments=block.text)
        elif block.kind != "call":
            scores = {"logprobs": self._logprobs[block.index]} if block.kind == "text" else {}
            yield self._about(block, done, text=block.text, **scores)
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
            "output": [self._item(block) for block in self.whole_blocks],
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
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _is_held(self, block: ContentBlock) -> bool:
        """Only a function's arguments can stream. Any other call has no form until its JSON is whole."""
        return block.kind == "call" and self._tool(block).type != "function"

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.kind == "call" and self._tool(block).type == "custom"

    def _tool(self, call: ContentBlock) -> DeclaredTool:
        return self._tools.get(call.name) or DeclaredTool(call.name, None, "function", {})

    def _channel(self, block: ContentBlock) -> str:
        call = "custom_tool_call_input" if self._is_custom(block) else "function_call_arguments"
        return {"text": "output_text", "reasoning": "reasoning_text", "call": call}[block.kind]

    def _part(self, block: ContentBlock) -> Json:
        return {"type": self._channel(block), "text": block.text} | (
            {"annotations": [], "logprobs": list(self._logprobs[block.index])} if block.kind == "text" else {}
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
        tool = self._tool(block)
        if tool.type in ARGUMENTS_FIELD:
            arguments = write_arguments(tool.type, ToolCall("", "", block.text or "{}").values)
            return item | {"type": f"{tool.type}_call", "call_id": block.id} | arguments
        item |= {"call_id": block.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.type == "custom":
            return item | {
                "type": "custom_tool_call",
                "input": str(ToolCall("", "", block.text).values.get("input", block.text)),
            }
        return item | {"type": "function_call", "arguments": block.text}
