"""Chat turns on an engine: compress, render, generate, and report on the cache."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from dataclasses import replace
from os.path import commonprefix

from hotzone.compression.conversation import Conversation, Message, digest
from hotzone.compression.records import RecordStore
from hotzone.compression.session import Cache, Mode, SessionEngine, Size
from hotzone.server.chat import history
from hotzone.server.chat.events import Ended, Event, Reported, Text
from hotzone.server.chat.prompts import Prompter
from hotzone.server.chat.report import report
from hotzone.server.chat.template import ChatTemplate
from hotzone.server.chat.turn import ChatRequest, Turn
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Request, RequestError


class Chat:
    def __init__(
        self, engine: Engine, template: str | None = None, mode: Mode = Mode.CACHE, kept_tools: Collection[str] = ()
    ) -> None:
        self.engine = engine
        self.template = ChatTemplate(engine.tokenizer, template)
        self.mode = mode
        self.records = RecordStore()
        self.compressor_failures = 0
        self._sessions = SessionEngine(lambda text: len(self.template.markers.encode_text(text)), kept_tools)

    def prepare(self, request: ChatRequest, *, read_only: bool = False) -> Turn:
        """It may take a while, so call it off the event loop."""
        conversation = request.conversation
        if not conversation.messages:
            raise RequestError("there are no messages")
        records = self.records.of(request.scope, read_only=read_only)
        prompter = Prompter(self.template, request.template_variables, records)
        mode = request.mode or self.mode
        cache = self._cache(prompter, request) if mode is Mode.AUTO else None
        plan = self._sessions.plan(conversation, mode, records, cache)
        self.compressor_failures += 0 if read_only else plan.compressed.failures

        outline = history.Outline.of(conversation)
        previous = history.previous_turn(outline, records)
        prompt = prompter(plan.compressed.conversation)
        return Turn(request, plan, prompt, len(prompter(conversation).tokens), outline, previous)

    def run(self, turn: Turn) -> AsyncGenerator[Event, None]:
        """A prompt that cannot be served is refused here, before the first event is asked for."""
        request = Request(turn.prompt.tokens, turn.request.sampling, turn.request.scope)
        self.engine.check(request)
        return self._events(turn, request)

    def reply_tokens(self, turn: Turn, reply: Message) -> list[int]:
        """A reply to the turn as the template writes it, up to its end token."""
        conversation = turn.plan.compressed.conversation
        answered = replace(conversation, messages=(*conversation.messages, reply))
        rendered = self.template.render(answered, turn.request.template_variables, reply=False)
        start = len(commonprefix([rendered, turn.prompt.rendered]))
        tokens = list(self.template.markers.encode(rendered[start:]))
        return tokens[: next((n + 1 for n, token in enumerate(tokens) if token in self.engine.end_tokens), None)]

    def clear(self, api_key: str | None = None) -> None:
        """Forget one key's states and records."""
        self.engine.clear_cache(api_key)
        self.records.clear(lambda scope: scope.api_key == api_key)

    def _cache(self, prompter: Prompter, request: ChatRequest) -> Cache:
        def measure(conversation: Conversation) -> Size:
            tokens = prompter(conversation).tokens
            return Size(len(tokens), self.engine.cached_tokens(tokens, request.scope))

        # An agent needs room to answer in, too.
        context = self.engine.context - min(self.engine.context // 16, request.sampling.max_tokens or 1024)
        costs = self.engine.costs()
        return Cache(measure, context, costs.prefill, costs.carried) if costs else Cache(measure, context)

    async def _events(self, turn: Turn, request: Request) -> AsyncGenerator[Event, None]:
        past: history.PastTurn | None = None
        texts: defaultdict[int, list[str]] = defaultdict(list)
        finishes = {}
        async with aclosing(self.engine.stream(request)) as outputs:
            async for output in outputs:
                past = past or self._finalize(turn)
                texts[output.choice].append(output.text)
                if output.text or output.logprobs:
                    yield Text(output.choice, output.text, output.logprobs)
                if finish := output.finish:
                    reply = Message("assistant", "".join(texts[output.choice]))
                    past.replies[reply.meaning] = max(0, finish.generated_tokens - 1)
                    finishes[output.choice] = finish
                    yield Ended(output.choice, finish)
        yield Reported(report(turn, finishes[0], self.engine.block_bytes // self.engine.block_size))

    def _finalize(self, turn: Turn) -> history.PastTurn:
        """Once the prompt is computed, even if the client then leaves."""
        records, tokens = self.records.of(turn.request.scope), turn.prompt.tokens
        self._sessions.finalize(turn.plan, records)
        conversation = turn.previous.conversation if turn.previous else history.new_conversation()
        past = history.PastTurn(
            turn.outline, turn.plan.compressed.levels, len(tokens), digest(tokens.tobytes()), conversation
        )
        history.remember(past, turn.previous, records)
        return past
