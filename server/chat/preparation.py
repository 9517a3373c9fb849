"""From a request to its prompt, and what is remembered of that. A tokenizer is enough: the engine is optional."""

import time
from collections.abc import Collection
from dataclasses import replace

from hotzone.compression.conversation import Conversation, digest
from hotzone.compression.folds.catalogue import SMALL_GRANITE_FOLDS
from hotzone.compression.modes import Mode
from hotzone.compression.policy import Policy
from hotzone.compression.session import Cache, SessionEngine, Size
from hotzone.server.chat.prompt import dates, echoes, limits, retrieval
from hotzone.server.chat.prompt.builder import PromptBuilder
from hotzone.server.chat.prompt.pairing import in_order_of_calls
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.prompt.tools import as_first_seen
from hotzone.server.chat.sessions import history
from hotzone.server.chat.sessions.outline import Outline, PastTurn
from hotzone.server.chat.sessions.store import SessionStore
from hotzone.server.chat.types import ChatRequest, Turn
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import ContextOverflowError, RequestError

_SMALL_MODEL = 10**9  # parameters


def for_model(policy: Policy, family: str, parameters: int) -> Policy:
    """Models differ in what they can read. Where `hotzone eval` has shown that of a model, its defaults follow."""
    is_small_granite = family == "Granite" and parameters < _SMALL_MODEL
    return replace(policy, model_folds=SMALL_GRANITE_FOLDS) if is_small_granite else policy


class Preparer:
    """Prepares turns, and records them once their prompts are computed. Both may take a while."""

    def __init__(
        self,
        template: ChatTemplate,
        store: SessionStore,
        *,
        mode: Mode,
        policy: Policy,
        engine: Engine | None = None,
        end_tokens: Collection[int] = (),
    ) -> None:
        self._template, self._store, self._engine = template, store, engine
        self._mode, self._policy = mode, policy
        self._splicer = echoes.Splicer(template.control_tokens, end_tokens)
        self._sessions = SessionEngine(template.control_tokens.count, policy)
        self.compressor_failures = 0

    def prepare(self, request: ChatRequest, *, read_only: bool = False) -> Turn:
        """A turn that is `read_only` is only looked at, so it changes nothing and need not fit the context."""
        conversation, mode, engine = request.conversation, request.mode or self._mode, self._engine
        context = engine.context if engine and not read_only else None
        conversation.require_text()
        limits.refuse_too_large(conversation, request.template_variables, self._template.control_tokens)
        if context:
            limits.refuse_if_it_cannot_fit(conversation, mode, self._policy, context)
        # A fold may refer to an earlier result, so compression has to see results in the order that the model will.
        conversation = replace(conversation, messages=in_order_of_calls(conversation.messages))
        request = replace(request, conversation=conversation)
        outline = Outline.of(conversation)
        if mode.elides and retrieval.RETRIEVE in outline.tools:
            raise RequestError(f"the tool name {retrieval.RETRIEVE} is reserved in the modes token and auto")

        records, memos = self._store.of(request.scope, read_only=read_only)
        tools = as_first_seen(conversation.tools, outline, records)
        plain = PromptBuilder(
            template=self._template,
            splicer=self._splicer,
            variables=request.template_variables,
            ending=request.ending,
            memos=memos,
            tools=tools,
            ours=echoes.find_echoes(conversation, outline.prefixes, records),
            context=context,
            date=dates.beginning(outline, records) if self._template.writes_date else None,
        )
        # The tool is offered before anything is elided, because adding it later would break the cached prefix.
        # A conversation with neither tools nor their results has nothing to elide.
        retrieves = mode.elides and bool(tools or "tool" in outline.roles)
        builder = replace(plain, tools=(*tools, retrieval.DEFINITION)) if retrieves else plain

        plan = self._sessions.plan(
            conversation,
            mode,
            hot_levels=records.levels,
            memos=memos,
            cache=_cache(engine, builder, request) if engine and mode is Mode.AUTO else None,
            may_elide=request.constraints.allow_retrieval,
        )
        self.compressor_failures += 0 if read_only else plan.compressed.failures
        prompt = builder(plan.compressed.conversation)
        previous = history.previous_turn(outline, records)
        ttl = engine and engine.settings.cache_ttl
        needs_points = engine and not (read_only or engine.resumes_anywhere)
        return Turn(
            request=request,
            records=records,
            plan=plan,
            builder=builder,
            prompt=prompt,
            plain=plain,
            outline=outline,
            previous=previous,
            conversation_id=previous.conversation if previous else history.new_conversation(),
            expired=bool(ttl and previous and time.time() > previous.ended_at + ttl),
            resume_points=builder.resume_points(plan.compressed.conversation) if needs_points else (),
        )

    def finalize(self, turn: Turn) -> PastTurn:
        """Call it once the prompt is computed, even if the client then leaves."""
        tokens, levels = turn.prompt.tokens, turn.plan.compressed.levels
        past = PastTurn(
            outline=turn.outline,
            levels=levels,
            retrieves=turn.retrieves,
            prompt_tokens=len(tokens),
            prompt_digest=digest(tokens.tobytes()),
            conversation=turn.conversation_id,
            stem_digest=digest(tokens[:-1].tobytes()),
            forms_digest=turn.plan.compressed.forms_digest(len(levels)),
        )
        with turn.records.writing():
            turn.records.put_levels(levels, turn.plan.new_prefixes)
            history.remember(past, turn.previous, turn.records)
            if turn.builder.date:
                dates.remember(turn.outline, turn.builder.date, turn.records)
        return past


def _cache(engine: Engine, builder: PromptBuilder, request: ChatRequest) -> Cache:
    def measure(conversation: Conversation) -> Size:
        try:
            tokens = builder(conversation).tokens
        except ContextOverflowError as overflow:
            return Size(overflow.tokens, 0)
        return Size(len(tokens), engine.cached_tokens(tokens, request.scope).result())

    # An agent needs room to answer in, too.
    context = engine.context - min(engine.context // 16, request.sampling.max_tokens or 1024)
    costs = engine.costs()
    return Cache(measure, context, costs.prefill, costs.carried) if costs else Cache(measure, context)
