"""Chat turns on an engine: compress, render, generate, and report on the cache."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import cache, partial
from os.path import commonprefix
from typing import NamedTuple

from hotzone.compression.conversation import Message, digest
from hotzone.compression.modes import Mode
from hotzone.compression.policy import Policy
from hotzone.server.chat.preparation import Preparer, for_model
from hotzone.server.chat.prompt import echoes
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.reply.events import Event, Reported
from hotzone.server.chat.reply.generation import Reply, RequestBuilder
from hotzone.server.chat.sessions import history
from hotzone.server.chat.sessions.report import Report, report
from hotzone.server.chat.sessions.upkeep import Memory
from hotzone.server.chat.types import Turn
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Finish


class Finished(NamedTuple):
    """A turn, with its first choice."""

    turn: Turn
    reply: Message
    finish: Finish
    report: Report


class Chat:
    def __init__(
        self, engine: Engine, template: str | None = None, mode: Mode = Mode.CACHE, policy: Policy | None = None
    ) -> None:
        self.engine = engine
        self.template = ChatTemplate(engine.tokenizer, template)
        self.policy = for_model(policy or Policy(), engine.core.runner.model.config)
        self.memory = Memory(engine)
        self.observers: list[Callable[[Finished], None]] = []
        """Each is called, off the event loop, before a turn's last event."""
        self._requests = RequestBuilder(engine, self.template)
        self.preparer = Preparer(
            self.template, self.memory.records, mode, self.policy, engine, self._requests.end_tokens
        )
        self.prepare = self.preparer.prepare

    def run(self, turn: Turn) -> AsyncGenerator[Event, None]:
        """A turn that cannot be served is refused here, before the first event is asked for."""
        first = self._requests.request(turn, turn.prompt)
        return self._events(
            turn, [Reply(self._requests, turn, choice, first) for choice in range(turn.request.sampling.n)]
        )

    def reply_tokens(self, turn: Turn, reply: Message) -> list[int]:
        """A reply to the turn as the template writes it, up to its end token."""
        conversation = turn.plan.compressed.conversation
        answered = replace(conversation, messages=(*conversation.messages, reply))
        rendered = replace(turn.builder, ending="closed")(answered).rendered
        tokens = list(
            self.template.control_tokens.encode(rendered[len(commonprefix([rendered, turn.prompt.rendered])) :])
        )
        return tokens[: next((n + 1 for n, token in enumerate(tokens) if token in self._requests.end_tokens), None)]

    def clear(self, api_key: str | None = None) -> None:
        """Forget one key's states and records."""
        self.engine.clear_cache(api_key)
        self.memory.clear(api_key)

    async def _events(self, turn: Turn, choices: list[Reply]) -> AsyncGenerator[Event, None]:
        finalize = cache(partial(self.preparer.finalize, turn))
        async with aclosing(_merged([reply.events(finalize) for reply in choices])) as events:
            async for event in events:
                yield event
        for reply in choices:
            meaning, last = reply.message.content_hash, reply.finishes[-1]
            if turn.request.ending == "reply":
                echoes.remember(digest(turn.outline.prefixes[-1], meaning), reply.rounds, turn.builder.records)
            computed = last.prompt_tokens + min(len(reply.rounds[-1].tokens), max(0, last.generated_tokens - 1))
            finalize().replies[meaning] = computed - len(turn.prompt.tokens)
        history.remember(replace(finalize(), ended_at=time.time()), turn.previous, turn.builder.records)
        yield Reported(await asyncio.to_thread(self._report, turn, choices[0]))

    def _report(self, turn: Turn, reply: Reply) -> Report:
        finish = reply.finishes[0]
        result = report(
            turn, finish.reused_tokens, self.engine.state_bytes(finish.reused_tokens), finish.prefill_seconds
        )
        for observer in self.observers:
            observer(Finished(turn, reply.message, finish, result))
        return result


def _merged(streams: list[AsyncGenerator[Event, None]]) -> AsyncGenerator[Event, None]:
    return streams[0] if len(streams) == 1 else _interleaved(streams)


async def _interleaved(streams: list[AsyncGenerator[Event, None]]) -> AsyncGenerator[Event, None]:
    inbox: asyncio.Queue[Event | asyncio.Task[None]] = asyncio.Queue()

    async def pump(stream: AsyncGenerator[Event, None]) -> None:
        async with aclosing(stream):
            async for event in stream:
                inbox.put_nowait(event)

    tasks = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for task in tasks:
            task.add_done_callback(inbox.put_nowait)
        for _ in tasks:
            while not isinstance(item := await inbox.get(), asyncio.Task):
                yield item
            item.result()
    finally:
        for task in tasks:
            task.cancel()
