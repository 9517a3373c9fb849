"""Chat turns on an engine: compress, render, generate, and report on the cache."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from dataclasses import replace
from functools import cache, partial
from os.path import commonprefix

from hotzone.compression.conversation import Conversation, Message, digest
from hotzone.compression.session import Cache, Mode, SessionEngine, Size
from hotzone.server.chat import history, replies, retrieval
from hotzone.server.chat.events import Event, Reported
from hotzone.server.chat.memory import Memory
from hotzone.server.chat.prompts import Prompter
from hotzone.server.chat.replying import Reply, Voice
from hotzone.server.chat.report import report
from hotzone.server.chat.template import ChatTemplate
from hotzone.server.chat.tools import as_first_seen
from hotzone.server.chat.turn import ChatRequest, Turn
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import ContextOverflowError, RequestError


class Chat:
    def __init__(
        self, engine: Engine, template: str | None = None, mode: Mode = Mode.CACHE, kept_tools: Collection[str] = ()
    ) -> None:
        self.engine = engine
        self.template = ChatTemplate(engine.tokenizer, template)
        self.mode = mode
        self._memory = Memory(engine)
        self.records = self._memory.records
        self.compressor_failures = 0
        self._voice = Voice(engine, self.template)
        self._splicer = replies.Splicer(self.template.markers, self._voice.end_tokens)
        self._sessions = SessionEngine(self.template.markers.count, kept_tools)

    def prepare(self, request: ChatRequest, *, read_only: bool = False) -> Turn:
        """It may take a while, so call it off the event loop."""
        conversation, mode = request.conversation, request.mode or self.mode
        outline = history.Outline.of(conversation)
        if mode.elides and retrieval.RETRIEVE in outline.tools:
            raise RequestError(f"the tool name {retrieval.RETRIEVE} is reserved in the modes token and auto")
        records = self.records.of(request.scope, read_only=read_only)
        tools = as_first_seen(conversation.tools, outline, records)
        ours = replies.recall(conversation, outline.prefixes, records)
        plain = Prompter(
            self.template,
            self._splicer,
            request.template_variables,
            request.ending,
            records,
            tools,
            ours,
            None if read_only else self.engine.context,
        )
        prompter = replace(plain, tools=(*tools, retrieval.DEFINITION)) if mode.elides else plain

        known = self._cache(prompter, request) if mode is Mode.AUTO else None
        plan = self._sessions.plan(conversation, mode, records, known, may_elide=request.demands.allow_retrieval)
        self.compressor_failures += 0 if read_only else plan.compressed.failures
        prompt = prompter(plan.compressed.conversation)
        previous = history.previous_turn(outline, records)
        ttl = self.engine.settings.cache_ttl
        expired = bool(ttl and previous and time.time() > previous.ended_at + ttl)
        needs_points = not (read_only or self.engine.resumes_anywhere)
        points = prompter.resume_points(plan.compressed.conversation) if needs_points else ()
        return Turn(request, plan, prompter, prompt, plain, outline, previous, expired, points)

    def run(self, turn: Turn) -> AsyncGenerator[Event, None]:
        """A turn that cannot be served is refused here, before the first event is asked for."""
        first = self._voice.request(turn, turn.prompt)
        return self._events(
            turn, [Reply(self._voice, turn, choice, first) for choice in range(turn.request.sampling.n)]
        )

    def reply_tokens(self, turn: Turn, reply: Message) -> list[int]:
        """A reply to the turn as the template writes it, up to its end token."""
        conversation = turn.plan.compressed.conversation
        answered = replace(conversation, messages=(*conversation.messages, reply))
        rendered = replace(turn.prompter, ending="closed")(answered).rendered
        tokens = list(self.template.markers.encode(rendered[len(commonprefix([rendered, turn.prompt.rendered])) :]))
        return tokens[: next((n + 1 for n, token in enumerate(tokens) if token in self._voice.end_tokens), None)]

    def clear(self, api_key: str | None = None) -> None:
        """Forget one key's states and records."""
        self.engine.clear_cache(api_key)
        self._memory.clear(api_key)

    def _cache(self, prompter: Prompter, request: ChatRequest) -> Cache:
        def measure(conversation: Conversation) -> Size:
            try:
                tokens = prompter(conversation).tokens
            except ContextOverflowError as overflow:
                return Size(overflow.tokens, 0)
            return Size(len(tokens), self.engine.cached_tokens(tokens, request.scope))

        # An agent needs room to answer in, too.
        context = self.engine.context - min(self.engine.context // 16, request.sampling.max_tokens or 1024)
        costs = self.engine.costs()
        return Cache(measure, context, costs.prefill, costs.carried) if costs else Cache(measure, context)

    async def _events(self, turn: Turn, choices: list[Reply]) -> AsyncGenerator[Event, None]:
        finalize = cache(partial(self._finalize, turn))
        async with aclosing(_merged([reply.events(finalize) for reply in choices])) as events:
            async for event in events:
                yield event
        for reply in choices:
            meaning, last = reply.message.meaning, reply.finishes[-1]
            if turn.request.ending == "reply":
                replies.remember(digest(turn.outline.prefixes[-1], meaning), reply.rounds, turn.prompter.records)
            computed = last.prompt_tokens + min(len(reply.rounds[-1].tokens), max(0, last.generated_tokens - 1))
            finalize().replies[meaning] = computed - len(turn.prompt.tokens)
        history.remember(replace(finalize(), ended_at=time.time()), turn.previous, turn.prompter.records)
        yield Reported(await asyncio.to_thread(report, turn, choices[0].finishes[0], self.engine.state_bytes))

    def _finalize(self, turn: Turn) -> history.PastTurn:
        """Once the prompt is computed, even if the client then leaves."""
        records, tokens = turn.prompter.records, turn.prompt.tokens
        self._sessions.finalize(turn.plan, records)
        conversation = turn.previous.conversation if turn.previous else history.new_conversation()
        levels = turn.plan.compressed.levels
        past = history.PastTurn(
            turn.outline, levels, turn.retrieves, len(tokens), digest(tokens.tobytes()), conversation
        )
        history.remember(past, turn.previous, records)
        return past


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
