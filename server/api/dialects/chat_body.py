"""What the requests of the three chat dialects share."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from fastapi import Response

from hotzone.compression.conversation import Conversation
from hotzone.compression.modes import Mode
from hotzone.server.api.context import Server
from hotzone.server.api.dialects.bodies import GenerationBody
from hotzone.server.api.streaming import Json, ReplyResponse, Writer
from hotzone.server.chat.prompt.template import Ending
from hotzone.server.chat.reply.events import Event
from hotzone.server.chat.types import ChatRequest, Constraints, Turn
from hotzone.server.engine.request import RequestError, Sampling


class ChatBody(GenerationBody):
    chat_template_kwargs: dict[str, Any] | None = None
    compression: Mode | None = None
    cache_control: Json | None = None

    @abstractmethod
    def request(self, defaults: Sampling, owner: str | None) -> ChatRequest: ...

    def prepare(self, server: Server, *, read_only: bool = False) -> Turn:
        return server.chat.prepare(self.request(server.engine.defaults, server.owner), read_only=read_only)

    def assemble(
        self,
        owner: str | None,
        conversation: Conversation,
        sampling: Sampling,
        constraints: Constraints,
        thinks: bool | None,
        ending: Ending = "reply",
    ) -> ChatRequest:
        variables = ({} if thinks is None else {"enable_thinking": thinks}) | (self.chat_template_kwargs or {})
        return ChatRequest(
            conversation,
            sampling,
            self.scope(owner),
            variables,
            self.compression,
            constraints,
            ending,
            self._lifetimes(conversation),
        )

    def _lifetimes(self, conversation: Conversation) -> dict[int, int]:
        """For each lifetime that a `cache_control` mark names, how many messages its last mark covers."""
        places = [message.index for message in conversation.messages]
        ends = {index: count for count, index in enumerate(places, 1)}
        fields = vars(self)
        marked = [(item, 0) for item in fields.get("tools") or ()]
        marked.append(({"content": fields.get("system")}, ends.get(None, 0)))
        marked += ((item, ends.get(index, 0)) for index, item in enumerate(fields.get("messages") or ()))
        marked.append(({"cache_control": self.cache_control}, len(places)))
        return {seconds: count for item, count in marked for seconds in _marks(item)}


def _marks(item: Any) -> Iterator[int]:
    """The seconds of each `cache_control` on an item or on its content."""
    if isinstance(item, dict):
        if isinstance(mark := item.get("cache_control"), dict):
            yield 3600 if mark.get("ttl") == "1h" else 300
        for part in item["content"] if isinstance(item.get("content"), list) else ():
            yield from _marks(part)


async def respond(body: ChatBody, server: Server, writer: Callable[[Turn], Writer[Event]]) -> Response:
    def start() -> tuple[AsyncGenerator[Event, None], Writer[Event]]:
        turn = body.prepare(server)
        return server.chat.run(turn), writer(turn)

    return ReplyResponse(*await asyncio.to_thread(start), server.metrics, stream=body.stream)


def openai_constraints(choice: str | Json | None, parallel: bool | None, output: Json | None) -> Constraints:
    """Chat completions nest a choice's and a format's details one level deeper than Responses do."""

    def details(fields: Any) -> Json:
        inner = fields.get(str(fields.get("type"))) if isinstance(fields, dict) else None
        return inner if isinstance(inner, dict) else fields if isinstance(fields, dict) else {}

    calls: Any = choice or "auto"
    only = None
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        calls, listed = details(choice).get("mode", "auto"), details(choice).get("tools")
        only = tuple(str(details(tool).get("name")) for tool in listed) if isinstance(listed, list) else ()
    elif isinstance(choice, dict) and "name" in details(choice):
        calls, only, parallel = "required", (str(details(choice)["name"]),), False
    if calls not in ("auto", "none", "required"):
        raise RequestError("tool_choice must be auto, none, required, a function or allowed_tools")

    kind = (output or {}).get("type", "text")
    schema = (
        {"type": "object"}
        if kind == "json_object"
        else details(output).get("schema")
        if kind == "json_schema"
        else None
    )
    if kind != "text" and not isinstance(schema, dict):
        raise RequestError("the output format must be text, json_object, or json_schema with a schema")
    return Constraints(calls, only, parallel is not False, schema, bool(details(output).get("strict")))
