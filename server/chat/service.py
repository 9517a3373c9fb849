"""Chat turns on an engine: compress, render, generate, and report on the cache."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from hotzone.compression.conversation import Message, digest
from hotzone.compression.modes import Mode
from hotzone.compression.policy import Policy
from hotzone.kernels.prefixes import common_length
from hotzone.server.chat.preparation import Preparer, for_model
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.reply.events import Event, Reported
from hotzone.server.chat.reply.generation import Reply, RequestBuilder
from hotzone.server.chat.sessions.outline import PastTurn
from hotzone.server.chat.sessions.report import Report, report
from hotzone.server.chat.sessions.store import SessionStore
from hotzone.server.chat.types import Turn
from hotzone.server.chat.workers import Workers
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Finish

log = logging.getLogger("hotzone")


class Finished(NamedTuple):
    """A turn, with its first choice."""

    turn: Turn
    reply: Message
    finish: Finish
    report: Report


class Chat:
    """Serves chat turns, whatever their dialect: `prepare` one, and then `run` it."""

    def __init__(
        self, engine: Engine, template: str | None = None, mode: Mode = Mode.CACHE, policy: Policy | None = None
    ) -> None:
        self.engine = engine
        self.template = ChatTemplate(engine.tokenizer, template)
        self.policy = for_model(policy or Policy(), engine.info.family, engine.info.parameters)
        self.store = SessionStore(engine.info.stored_cache, engine.settings.cache_ttl)
        engine.before_close.callback(self.store.close)
        self.workers = Workers(engine.share_cpu)
        self.observers: list[Callable[[Finished], None]] = []
        """Each is called, off the event loop, before a turn's last event."""
        self._requests = RequestBuilder(engine, self.template)
        self.preparer = Preparer(
            self.template,
            self.store,
            mode=mode,
            policy=self.policy,
            engine=engine,
            end_tokens=self._requests.end_tokens,
        )
        self.prepare = self.preparer.prepare

    def run(self, turn: Turn) -> AsyncGenerator[Event, None]:
        """A turn that cannot be served is refused here, before the first event is asked for."""
        reply = partial(Reply, first=self._requests.request(turn, turn.prompt), requests=self._requests)
        return self._events(turn, [reply(turn, n, workers=self.workers) for n in range(turn.request.sampling.n)])

    def reply_tokens(self, turn: Turn, reply: Message) -> list[int]:
        """A reply to the turn as the template writes it, up to its end token."""
        conversation = turn.plan.compressed.conversation
        answered = replace(conversation, messages=(*conversation.messages, reply))
        rendered = replace(turn.builder, ending="closed")(answered).rendered
        tokens = list(self.template.control_tokens.encode(rendered[common_length([rendered, turn.prompt.rendered]) :]))
        return tokens[: next((n + 1 for n, token in enumerate(tokens) if token in self._requests.end_tokens), None)]

    def clear(self, api_key: str | None = None) -> None:
        """Forget one key's states and records. Raises OSError if any are left on disk."""
        try:
            self.engine.clear_cache(api_key)
        finally:
            self.store.clear(api_key)

    async def _events(self, turn: Turn, choices: list[Reply]) -> AsyncGenerator[Event, None]:
        finalize = cache(lambda: self.workers.start(partial(self.preparer.finalize, turn)))
        async with aclosing(_merged([reply.events(finalize) for reply in choices])) as events:
            async for event in events:
                yield event
        past = await finalize()
        yield Reported(await self.workers.run(partial(self._finish, turn, past, choices)))

    def _finish(self, turn: Turn, past: PastTurn, choices: list[Reply]) -> Report:
        records, name, computed = turn.records, turn.outline.prefixes[-1], {}
        with records.writing():
            for reply in choices:
                content_hash, last = reply.message.content_hash, reply.finishes[-1]
                if turn.request.ending == "reply":
                    records.put_reply(digest(name, content_hash), reply.rounds)
                end = last.prompt_tokens + min(len(reply.rounds[-1].tokens), max(0, last.generated_tokens - 1))
                computed[content_hash] = end - len(turn.prompt.tokens)
            records.put_turn(name, replace(past, replies=computed, ended_at=time.time()))

        finish = choices[0].finishes[0]
        reused = finish.reused_tokens
        result = report(turn, reused, self.engine.state_bytes(reused), finish.prefill_seconds)
        for observer in self.observers:
            try:
                observer(Finished(turn, choices[0].message, finish, result))
            except Exception:
                log.exception("An observer of turns failed, and the reply goes on without it")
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
