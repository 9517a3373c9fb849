"""From a request to its prompt, and what is remembered of that. A tokenizer is enough: the engine is optional."""

import time
from collections.abc import Collection
from dataclasses import replace

from hotzone.compression.conversation import Conversation, digest
from hotzone.compression.folds.catalogue import SMALL_GRANITE_FOLDS
from hotzone.compression.modes import Mode
from hotzone.compression.policy import Policy
from hotzone.compression.records import RecordStore
from hotzone.compression.session import Cache, SessionEngine, Size
from hotzone.models.families.config import ModelConfig
from hotzone.models.footprint import Footprint
from hotzone.server.chat.prompt import echoes, retrieval
from hotzone.server.chat.prompt.builder import PromptBuilder
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.prompt.tools import as_first_seen
from hotzone.server.chat.sessions import history
from hotzone.server.chat.types import ChatRequest, Turn
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import ContextOverflowError, RequestError

_SMALL_MODEL = 10**9  # parameters


def for_model(policy: Policy, config: ModelConfig) -> Policy:
    """Models differ in what they can read. Where `hotzone eval` has shown that of a model, its defaults follow."""
    is_small_granite = config.family.name == "Granite" and Footprint.of(config).parameters < _SMALL_MODEL
    return replace(policy, model_folds=SMALL_GRANITE_FOLDS) if is_small_granite else policy


class Preparer:
    def __init__(
        self,
        template: ChatTemplate,
        records: RecordStore,
        mode: Mode,
        policy: Policy,
        engine: Engine | None = None,
        end_tokens: Collection[int] = (),
    ) -> None:
        self._template, self._records, self._mode, self._engine = template, records, mode, engine
        self._splicer = echoes.Splicer(template.control_tokens, end_tokens)
        self._sessions = SessionEngine(template.control_tokens.count, policy)
        self.compressor_failures = 0

    def prepare(self, request: ChatRequest, *, read_only: bool = False) -> Turn:
        """It may take a while, so call it off the event loop."""
        conversation, mode, engine = request.conversation, request.mode or self._mode, self._engine
        outline = history.Outline.of(conversation)
        if mode.elides and retrieval.RETRIEVE in outline.tools:
            raise RequestError(f"the tool name {retrieval.RETRIEVE} is reserved in the modes token and auto")
        records = self._records.of(request.scope, read_only=read_only)
        tools = as_first_seen(conversation.tools, outline, records)
        plain = PromptBuilder(
            self._template,
            self._splicer,
            request.template_variables,
            request.ending,
            records,
            tools,
            echoes.find_echoes(conversation, outline.prefixes, records),
            engine.context if engine and not read_only else None,
        )
        # The tool is offered before anything is elided, because adding it later would break the cached prefix.
        # A conversation with neither tools nor their results has nothing to elide.
        retrieves = mode.elides and bool(tools or "tool" in outline.roles)
        builder = replace(plain, tools=(*tools, retrieval.DEFINITION)) if retrieves else plain

        known = _cache(engine, builder, request) if engine and mode is Mode.AUTO else None
        plan = self._sessions.plan(conversation, mode, records, known, may_elide=request.constraints.allow_retrieval)
        self.compressor_failures += 0 if read_only else plan.compressed.failures
        prompt = builder(plan.compressed.conversation)
        previous = history.previous_turn(outline, records)
        ttl = engine and engine.settings.cache_ttl
        needs_points = engine and not (read_only or engine.resumes_anywhere)
        return Turn(
            request,
            plan,
            builder,
            prompt,
            plain,
            outline,
            previous,
            conversation_id=previous.conversation if previous else history.new_conversation(),
            expired=bool(ttl and previous and time.time() > previous.ended_at + ttl),
            resume_points=builder.resume_points(plan.compressed.conversation) if needs_points else (),
        )

    def finalize(self, turn: Turn) -> history.PastTurn:
        """Once the prompt is computed, even if the client then leaves."""
        records, tokens, levels = turn.builder.records, turn.prompt.tokens, turn.plan.compressed.levels
        self._sessions.finalize(turn.plan, records)
        past = history.PastTurn(
            turn.outline,
            levels,
            turn.retrieves,
            len(tokens),
            digest(tokens.tobytes()),
            turn.conversation_id,
            stem_digest=digest(tokens[:-1].tobytes()),
            forms_digest=turn.plan.compressed.forms_digest(len(levels)),
        )
        history.remember(past, turn.previous, records)
        return past


def _cache(engine: Engine, builder: PromptBuilder, request: ChatRequest) -> Cache:
    def measure(conversation: Conversation) -> Size:
        try:
            tokens = builder(conversation).tokens
        except ContextOverflowError as overflow:
            return Size(overflow.tokens, 0)
        return Size(len(tokens), engine.cached_tokens(tokens, request.scope))

    # An agent needs room to answer in, too.
    context = engine.context - min(engine.context // 16, request.sampling.max_tokens or 1024)
    costs = engine.costs()
    return Cache(measure, context, costs.prefill, costs.carried) if costs else Cache(measure, context)
