"""Who answers the items: the engine in this process, or a server that speaks OpenAI's chat completions."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hotzone.compression.conversation import Message
from hotzone.compression.library import rough_count
from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.server.cache.hashing import Scope
from hotzone.server.client import Remote
from hotzone.server.engine.request import Sampling

if TYPE_CHECKING:
    from hotzone.server.chat.service import Chat


class Answer(NamedTuple):
    reply: Message
    prompt_tokens: int
    prefill_seconds: float
    from_hotzone: bool = True


class Respondent(Protocol):
    async def answer(self, body: dict[str, Any]) -> Answer:
        """`body` is a chat completion's, with our `compression` and `cache_salt` fields."""

    def count(self, text: str) -> int:
        """Its tokens, by which a fold is judged to pay."""


class LocalRespondent:
    def __init__(self, chat: "Chat") -> None:
        self._chat = chat

    def count(self, text: str) -> int:
        return self._chat.template.control_tokens.count(text)

    async def answer(self, body: dict[str, Any]) -> Answer:
        from hotzone.server.chat.reply.events import Content, Reported
        from hotzone.server.chat.reply.parsing import message_of
        from hotzone.server.chat.types import ChatRequest, Constraints

        request = ChatRequest(
            read_conversation(body["messages"], body["tools"]),
            Sampling(max_tokens=body["max_tokens"], temperature=body["temperature"]),
            Scope(salt=body["cache_salt"]),
            template_variables=body["chat_template_kwargs"],
            mode=Mode(body["compression"]),
            constraints=Constraints(body["tool_choice"]),
        )
        events = [event async for event in self._chat.run(self._chat.prepare(request))]
        (report,) = (event.report for event in events if isinstance(event, Reported))
        reply = message_of(event for event in events if isinstance(event, Content))
        return Answer(reply, report.prompt_tokens, report.prefill_ms / 1000)


class RemoteRespondent:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def count(self, text: str) -> int:
        return rough_count(text)

    async def answer(self, body: dict[str, Any]) -> Answer:
        sent = time.perf_counter()
        try:
            completion = await self._remote.post("/v1/chat/completions", body)
            seconds = time.perf_counter() - sent
            (reply,) = read_conversation([completion["choices"][0]["message"]]).messages
            report, tokens = completion.get("hotzone"), completion["usage"]["prompt_tokens"]
            if tokens < 1:
                raise ValueError("it counted no tokens")
        except (LookupError, TypeError, ValueError) as error:
            raise ConnectionError(f"{self._remote.url} did not answer with a chat completion and its usage") from error
        return Answer(reply, tokens, report["prefill_ms"] / 1000 if report else seconds, bool(report))
