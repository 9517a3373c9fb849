"""One step of the engine: schedule, run the model, sample, and hand out the results."""

import logging
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from transformers import PreTrainedTokenizerFast

from hotzone.models.tokenizer import TokenBytes
from hotzone.server.engine.disk_tier import Disk
from hotzone.server.engine.execution import sampler
from hotzone.server.engine.execution.pending_step import PendingStep, Sample, ScheduledSequence
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.output.request_state import Listener, RequestState
from hotzone.server.engine.request import ContextOverflowError, EngineError, Output, Request, RequestError, Sampling
from hotzone.server.engine.scheduling.drafting import Drafter, EarlierReplies
from hotzone.server.engine.scheduling.planner import Planner
from hotzone.server.engine.scheduling.scheduler import Scheduler
from hotzone.server.engine.store import Store

log = logging.getLogger("hotzone")


@dataclass
class Counters:
    """Since the start."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    computed_tokens: int = 0
    """Every token that went through the model, whether of a prompt, generated, or after a preemption."""
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class EngineCore:
    """The engine without its thread. `lock` guards the scheduler and the cache, and is free while the model runs."""

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: PreTrainedTokenizerFast,
        store: Store,
        disk: Disk | None,
        *,
        defaults: Sampling,
        end_tokens: frozenset[int],
        context: int,
        token_budget: int,
        max_running: int,
        streaming_budget: int,
        speculation: bool,
        overlap: bool,
    ) -> None:
        self.runner = runner
        self.tokenizer = tokenizer
        self.token_bytes = TokenBytes(tokenizer)
        self.defaults = defaults
        self.end_tokens = end_tokens
        self.context = context
        self.store, self.disk = store, disk
        self.cache = store.cache
        self.scheduler: Scheduler[RequestState] = Scheduler(self.cache, token_budget, max_running, streaming_budget)
        self.planner = Planner(self.scheduler, store)
        self.counters = Counters()
        self.sample: Sample = sampler.sample
        """Tests and benchmarks may put their own in its place."""
        self.lock = threading.RLock()
        self._cancelled: list[RequestState] = []
        self._speculation, self._overlap = speculation, overlap
        self._replies = EarlierReplies()
        self._ahead: PendingStep | None = None

    def check(self, request: Request) -> None:
        """Raises RequestError if the request cannot be served."""
        prompt = request.prompt
        if not prompt:
            raise RequestError("the prompt is empty")
        if len(prompt) >= self.context:
            raise ContextOverflowError(len(prompt), self.context - 1)
        self.check_tokens("prompt", prompt)
        self.check_tokens("logit_bias", request.sampling.logit_bias.keys())
        if request.score_from is not None and not 1 <= request.score_from <= len(prompt):
            raise RequestError(f"score_from must be between 1 and {len(prompt)}")

    def check_tokens(self, name: str, tokens: Collection[int]) -> None:
        vocabulary = self.runner.model.config.vocabulary
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < vocabulary:
                raise RequestError(f"{name} has the token id {token}, but ids run from 0 to {vocabulary - 1}")

    def add(self, request: Request, listener: Listener) -> list[RequestState]:
        """Queue the request's choices. The later ones reuse the first one's prompt, like any concurrent request."""
        self.check(request)
        generations = [
            RequestState(
                request,
                choice,
                self.cache.chain(request.prompt, request.scope),
                listener,
                context=self.context,
                end_tokens=self.end_tokens,
                token_bytes=self.token_bytes,
            )
            for choice in range(request.sampling.n)
        ]
        with self.lock:
            for generation in generations:
                self.scheduler.add(generation)
            self.planner.settled = False
        return generations

    def cancel(self, generations: Iterable[RequestState]) -> None:
        """Takes effect before the next step: this one may be writing to their blocks."""
        with self.lock:
            self._cancelled += (generation for generation in generations if not generation.ended)

    def fail(self, generations: Iterable[RequestState], message: str) -> None:
        with self.lock:
            for generation in [generation for generation in generations if not generation.ended]:
                self._end(generation)
                generation.listener(EngineError(message))

    def clear(self, api_key: str | None) -> None:
        with self.lock:
            self.cache.clear(api_key)
            self._replies.clear(api_key)
            for generation in self.scheduler.running:
                generation.drafter = None if generation.chain.scope.api_key == api_key else generation.drafter

    def expire(self) -> None:
        if self.store.ttl:
            with self.lock:
                self.store.expire(time.time() - self.store.ttl)
                self._replies.expire(time.time() - self.store.ttl)

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or self.store.busy

    def step(self) -> None:
        self.expire()
        flight, self._ahead = self._ahead, None
        with self.lock:
            # A step in the air may be writing to their blocks, but whatever reuses those is queued behind it.
            while self._cancelled:
                self._end(self._cancelled.pop())
            works = flight.works if flight else self.planner.next_step()
            restored = self.store.transfer(self.scheduler)
        if works:
            self._run(works, flight)
        elif not restored:
            time.sleep(0.0005)  # for the disk, and to let other threads have the lock

    def _run(self, works: list[ScheduledSequence], flight: PendingStep | None = None) -> None:
        try:
            flight = flight or PendingStep(self.runner, self.sample, works)
        except Exception as error:  # out of memory, most likely. Nothing is published, so the cache stays right
            log.exception("A step failed")
            if len(works) == 1:
                self.fail([works[0].generation], f"the model failed: {error}")
            for work in works if len(works) > 1 else ():  # alone, so that only the one at fault fails
                self.planner.settled = False
                self._run([work])
            return
        try:
            self._ahead = self._launch_ahead(flight)
        except Exception:  # this step is still sound, and the next is planned again once its tokens are known
            log.exception("A step failed")
        try:
            self._land(flight)
        except Exception as error:
            log.exception("Sampling failed")
            self.fail((work.generation for work in works), f"sampling failed: {error}")

    def _launch_ahead(self, flight: PendingStep) -> PendingStep | None:
        if not (self._overlap and flight.can_be_followed):
            return None
        with self.lock:
            works = self.planner.step_after(flight.works)
        return PendingStep(self.runner, self.sample, works, after=flight) if works else None

    def _land(self, flight: PendingStep) -> None:
        seconds, spans = flight.seconds(), [work.span for work in flight.works]
        total = sum(len(span.tokens) for span in spans)
        starting = {work.generation for work in flight.works if not work.generation.generated}
        for generation, span, *_ in flight.works:
            generation.prefill_seconds += seconds * len(span.tokens) / total if generation in starting else 0
        results = list(flight.land())
        with self.lock:
            self.counters.computed_tokens += total
            self.planner.meter.observe(spans, seconds)
            for work, outputs in results:
                if isinstance(outputs, EngineError):
                    self._end(work.generation)
                else:
                    self._record(work, outputs, work.generation in starting)
        for work, outputs in results:
            if outputs:
                work.generation.listener(outputs if isinstance(outputs, EngineError) else Output.joined(outputs))

    def _record(self, work: ScheduledSequence, outputs: list[Output], starting: bool) -> None:
        generation, counters, accepted = work.generation, self.counters, max(0, len(outputs) - 1)
        self.scheduler.advance(generation, len(work.span.tokens) - len(work.draft) + accepted)
        counters.drafted_tokens += len(work.draft)
        counters.accepted_tokens += accepted
        counters.generated_tokens += sum(len(output.tokens) for output in outputs)
        if outputs and starting:
            self.store.hits[generation.chain.scope.api_key] += bool(generation.reused)
            counters.prompt_tokens += len(generation.request.prompt)
            counters.reused_tokens += generation.reused
        if outputs and outputs[-1].finish:
            if generation.drafter:
                self._replies.add(generation.chain.scope, generation.chain.tokens[len(generation.request.prompt) :])
            self._end(generation)
        elif outputs and starting and self._speculation:
            generation.drafter = Drafter(self._replies.of(generation.chain.scope), generation.chain.tokens)

    def _end(self, generation: RequestState) -> None:
        if not generation.ended:
            generation.ended, self.planner.settled = True, False
            self.scheduler.remove(generation)
