"""The engine core: the one owner of the scheduler and the cache, and the loop that steps them."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, NoReturn

from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.occupancy import holdings, occupancy
from hotzone.server.cache.transfers import Offloaded
from hotzone.server.engine import messages
from hotzone.server.engine.messages import Answer, Command, Counters, Event, Stats, StepOutputs
from hotzone.server.engine.output.acceptance import accept_tokens
from hotzone.server.engine.output.grammar import Matcher
from hotzone.server.engine.output.outbox import Outbox
from hotzone.server.engine.output.request_state import ReplyRules, RequestState
from hotzone.server.engine.request import EngineError, Grammar, Output, Request, RequestError, Sampling
from hotzone.server.engine.scheduling.costs import CostMeter
from hotzone.server.engine.scheduling.drafting import Drafter, EarlierReplies
from hotzone.server.engine.scheduling.plan import (
    Draw,
    PendingStep,
    Runner,
    ScheduledSequence,
    StepLimits,
    StepPlan,
    StepResult,
)
from hotzone.server.engine.scheduling.planner import Planner
from hotzone.server.engine.scheduling.scheduler import Scheduler

log = logging.getLogger("hotzone")

_POLL_SECONDS = 0.0005
"""Between looks at the disk's worker or the grammar compiler, while there is nothing else to do."""
_EXPIRY_SECONDS = 0.25


@dataclass(frozen=True)
class CoreSettings:
    rules: ReplyRules
    limits: StepLimits
    streaming_budget: int
    speculation: bool
    overlap: bool
    """It has all of a draft's rows drawn at once. Without it, those after a wrong guess are skipped."""
    paces_prefill: bool
    """Whether measured costs replace the streaming budget."""
    ttl: float | None
    clock: Callable[[], float] = time.time


class _Launched(NamedTuple):
    plan: StepPlan
    step: PendingStep


@dataclass
class _FailedStep:
    """A launch that raised. It fails when it is waited for, so that the step before it is taken first."""

    error: Exception
    offloaded: Offloaded = field(default_factory=dict)

    def finish(self, draws: Sequence[Draw]) -> None:
        pass

    def wait(self) -> NoReturn:
        raise self.error

    def sample(self, draws: Sequence[Draw]) -> NoReturn:
        raise self.error


class EngineCore:
    """Only one thread ever calls it, so it has no lock. Other threads put `commands` in its queue, and get events."""

    def __init__(
        self, runner: Runner, cache: KVCache, settings: CoreSettings, compile_grammar: Callable[[Grammar], Matcher]
    ) -> None:
        self.runner, self.cache, self.settings = runner, cache, settings
        self.commands: SimpleQueue[Command] = SimpleQueue()
        self.emit: Callable[[Event], object] = lambda event: None
        self.scheduler: Scheduler[RequestState] = Scheduler(
            cache, settings.limits.tokens, settings.limits.sequences, settings.streaming_budget
        )
        self.planner = Planner(
            self.scheduler, cache, settings.limits, overlap=settings.overlap, paces=settings.paces_prefill
        )
        self.counters = Counters()
        self._states: dict[int, RequestState] = {}
        """The sequences that have not ended, by their ids."""
        self._ids = count()
        self._launched: _Launched | None = None
        self._outbox = Outbox(lambda outputs: self.emit(StepOutputs(outputs, self.planner.meter.costs)))
        self._replies = EarlierReplies()
        self._compile_grammar, self._compiler = compile_grammar, ThreadPoolExecutor(1, "hotzone-grammar")
        self._awaited: dict[int, tuple[Future[Any], Callable[[Future[Any]], None]]] = {}
        """By command id: work on another thread, and what to do here once it is done."""
        self._stopping = False

    @property
    def busy(self) -> bool:
        return bool(self._launched or self._awaited) or self.scheduler.busy or self.cache.has_offloads_due

    def run(self) -> None:
        """Serve until a `Stop` has been carried out. It raises if the engine can serve no more."""
        while self.busy or not self._stopping:
            if not self.step() and (self.busy or not self._stopping):
                timeout = _POLL_SECONDS if self.busy else _EXPIRY_SECONDS if self.settings.ttl else None
                with suppress(Empty):
                    self._handle(self.commands.get(timeout=timeout))

    def step(self) -> bool:
        """Launch the next step, take the results of the last, and then queue the draws that depend on those.

        Returns whether there was either step.
        """
        self._drain_commands()
        previous = self._launched
        plan = self._plan(after=previous)
        self._launched = self._launch(plan) if plan else None
        taken = self._update(*previous) if previous else {}
        if self._launched:
            self._launched = self._finish(*self._launched, taken)
        self._outbox.flush(may_hold=bool(plan or previous))
        return bool(plan or previous)

    def _plan(self, after: _Launched | None) -> StepPlan | None:
        """While a step is pending, another can be planned only if overlap is on and it is mere decoding."""
        if after is None:
            return self.planner.plan()
        return None if isinstance(after.step, _FailedStep) else self.planner.plan_after(after.plan, self._states)

    def _launch(self, plan: StepPlan) -> _Launched:
        if not all(one.span.is_decode for one in plan.sequences):  # This step may take long.
            self._outbox.flush()
        step: PendingStep
        try:
            step = self.runner.launch(plan)
        except Exception as error:
            step = _FailedStep(error)
        self.cache.finish_offloads(step.offloaded)
        return _Launched(plan, step)

    def _finish(self, plan: StepPlan, step: PendingStep, taken: Mapping[int, list[int]]) -> _Launched:
        """The device is busy with the step meanwhile. `taken` has each sequence's tokens from the step before."""
        drawn, sequences, draws = {draw.sequence for draw in plan.draws}, [], []
        for one in plan.sequences:
            if (state := self._states.get(one.id)) and one.samples and one.id not in drawn:
                if follows := one.span.follows:
                    one = one._replace(draft=follows.draft(taken[one.id], len(one.draft)))
                try:
                    draws += state.draws(one.draft if self.settings.overlap else ())
                except EngineError as error:
                    self._fail(state, error)
            sequences.append(one)
        try:
            step.finish(draws)
        except Exception as error:
            step = _FailedStep(error)
        return _Launched(plan._replace(sequences=sequences), step)

    def _update(self, plan: StepPlan, step: PendingStep) -> dict[int, list[int]]:
        """Returns the tokens that each sequence took."""
        # A sequence may have ended while its step was pending. Whatever reuses its blocks is queued behind that step.
        sequences = {self._states[one.id]: one for one in plan.sequences if one.id in self._states}
        try:
            result = step.wait()
        except Exception as error:
            self._recover(plan, error)
            return {}
        self._measure(plan, result, [state for state in sequences if not state.generated])
        accepted = accept_tokens(sequences, step, result)
        for state, fault in accepted.errors.items():
            self._fail(state, fault)
        # The outputs leave first, because committing and freeing a long sequence's blocks takes a while.
        outputs = {state: Output.joined(own) for state, own in accepted.outputs.items() if own}
        for state, output in outputs.items():
            self._outbox.put(state.request_id, output, is_first=state.generated == len(output.tokens))
        self._outbox.flush(may_hold=True)
        for state in accepted.outputs:
            self._advance(state, sequences[state], outputs.get(state))
        if accepted.failure:
            self._recover(plan, accepted.failure)
        return {state.id: output.tokens for state, output in outputs.items()}

    def _measure(self, plan: StepPlan, result: StepResult, prefilling: list[RequestState]) -> None:
        lengths = {one.id: len(one.span.tokens) for one in plan.sequences}
        total = sum(lengths.values())
        self.counters.computed_tokens += total
        for state in prefilling:
            state.prefill_seconds += result.seconds * lengths[state.id] / total
        if plan.sequences:
            self.planner.meter.observe([one.span for one in plan.sequences], result.seconds)
        # The disk's worker times its own reading, which is what takes the time there.
        for tier in self.cache.tiers if plan.transfers.loads else ():
            if not tier.writes_through:
                tier.timed(result.seconds_per_load)

    def _advance(self, state: RequestState, scheduled: ScheduledSequence, output: Output | None) -> None:
        """Only the accepted part of a draft is committed. A chunk in the middle of a prompt has no output."""
        counters, scope = self.counters, state.tokens.scope
        right_guesses = max(0, len(output.tokens) - 1) if output else 0
        self.scheduler.advance(state, len(scheduled.span.tokens) - len(scheduled.draft) + right_guesses)
        if not output:
            return
        counters.drafted_tokens += len(scheduled.draft)
        counters.accepted_tokens += right_guesses
        counters.generated_tokens += len(output.tokens)
        if state.generated == len(output.tokens):  # This is its first output.
            self.cache.hits[scope.api_key] += bool(state.reused)
            counters.prompt_tokens += len(state.request.prompt)
            counters.reused_tokens += state.reused
            if self.settings.speculation and not output.finish:
                state.drafter = Drafter(self._replies.of(scope), state.tokens.ids)
        if output.finish:
            if state.drafter and state.tokens.cacheable:
                self._replies.add(scope, state.tokens.ids[len(state.request.prompt) :], self.settings.clock())
            self._end(state)

    def _recover(self, plan: StepPlan, error: Exception) -> None:
        """A step has failed, most likely for want of memory. Its sequences are tried again, each by itself.

        One that then fails again gets the error. If even the smallest step fails after that, the device is lost.
        """
        log.warning("A step failed: %s", _summary(error))
        self._launched = None  # A step that was launched behind it has read its tokens.
        suspects = [self._states[one.id] for one in plan.sequences if one.id in self._states]
        if len(plan.sequences) == 1 and suspects and suspects[0].is_suspect:
            log.error("A request failed by itself too", exc_info=error)
            self._fail(suspects.pop(), EngineError(f"the model failed: {_summary(error)}"))
            self._outbox.flush()
            self.runner.probe()
        self.scheduler.recover(suspects)

    def _fail(self, state: RequestState, error: Exception) -> None:
        self._outbox.put(state.request_id, error)
        self._end(state)

    def _end(self, state: RequestState) -> None:
        del self._states[state.id]
        self.scheduler.remove(state)

    def _drain_commands(self) -> None:
        while not self.commands.empty():
            self._handle(self.commands.get())
        for id in [id for id, (future, _) in self._awaited.items() if future.done()]:
            future, resume = self._awaited.pop(id)
            resume(future)
        if ttl := self.settings.ttl:
            self.cache.expire(self.settings.clock() - ttl)
            self._replies.expire(self.settings.clock() - ttl)

    def _handle(self, command: Command) -> None:
        scheduler = self.scheduler
        match command:
            case messages.Add(id, request) if request.grammar:
                compiled = self._compiler.submit(self._compile_grammar, request.grammar)
                self._awaited[id] = compiled, partial(self._add_compiled, command)
            case messages.Add():
                self._add(command)
            case messages.Abort(id):
                self._awaited.pop(id, None)
                for state in [state for state in self._states.values() if state.request_id == id]:
                    self._end(state)
            case messages.Clear(id, api_key):
                for state in self._states.values():  # What its open requests go on to compute is not kept either.
                    state.tokens.cacheable &= state.tokens.scope.api_key != api_key
                self._replies.clear(api_key)
                if removal := self.cache.clear(api_key):
                    self._awaited[id] = removal, lambda done: self._answer(id, done.exception())
                else:
                    self._answer(id, None)
            case messages.GetCachedTokens(id, tokens, scope):
                self._answer(id, self.cache.resumable(self.cache.hashed(tokens, scope), len(tokens), below=True))
            case messages.GetStats(id, api_keys):
                pools = occupancy(self.cache, {state.tokens: state.restore for state in scheduler.running}, api_keys)
                sizes = len(scheduler.running), len(scheduler.waiting), scheduler.preemptions
                self._answer(id, Stats(pools, *sizes, replace(self.counters)))
            case messages.GetHoldings(id, api_key):
                self._answer(id, holdings(self.cache, (state.tokens for state in scheduler.running), api_key))
            case messages.ShareCpu(wanted):
                self.runner.share_cpu(wanted)
            case messages.Signalled():
                self.emit(command)
            case messages.Stop():
                self._stopping = True
                self._awaited.clear()
                for state in list(self._states.values()):
                    self._end(state)

    def _answer(self, id: int, value: object) -> None:
        self.emit(Answer(id, value))

    def _add_compiled(self, added: messages.Add, compiled: Future[Matcher]) -> None:
        if isinstance(error := compiled.exception(), Exception):
            self._outbox.put(added.id, error)
        else:
            self._add(added, compiled.result())

    def _add(self, added: messages.Add, matcher: Matcher | None = None) -> None:
        """The later choices reuse the first one's prompt, as any concurrent request would."""
        request = added.request
        try:
            states = [
                RequestState(
                    self.cache.hashed(request.prompt, request.scope),
                    added,
                    id=next(self._ids),
                    choice=choice,
                    rules=self.settings.rules,
                    matcher=matcher.fork() if matcher else None,
                    may_redraw=not self.settings.overlap,
                )
                for choice in range(request.sampling.n)
            ]
        except Exception as error:  # A value that no check has caught must not end the engine for everyone.
            self._outbox.put(added.id, RequestError(f"the request cannot be served: {_summary(error)}"))
            return
        for state in states:
            self._states[state.id] = state
            self.scheduler.add(state)

    def warm_up(self) -> None:
        """Compile the kernels now, and leave no trace of it. Raises EngineError if the model cannot run."""

        def raise_errors(event: Event) -> None:
            for _, output in event.outputs if isinstance(event, StepOutputs) else ():
                if isinstance(output, Exception):
                    raise output

        emit, self.emit = self.emit, raise_errors
        prompt = [0] * min(self.settings.rules.context - 1, 40)
        sampling = Sampling(max_tokens=2, top_p=0.9, ignore_eos=True)
        self._add(messages.Add(-1, Request(prompt, sampling, Scope("warm-up")), arrived=0))
        for state in self._states.values():
            state.tokens.cacheable = False
        while self.busy:
            self.step()
        self.cache.hits.clear()
        self.emit, self.counters, self.planner.meter = emit, Counters(), CostMeter()


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
