"""One step of the engine: schedule, run the model, sample, and hand out the results."""

import logging
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedTokenizerFast

from hotzone.kernels.batch import BLOCK_SIZE, Span
from hotzone.models.tokenizer import TokenBytes
from hotzone.server.cache.coordinator import KVCache
from hotzone.server.cache.full_attention import FullAttentionKeeper
from hotzone.server.cache.pool import BlockPool
from hotzone.server.engine import sampler
from hotzone.server.engine.costs import CostMeter
from hotzone.server.engine.generation import Generation, Listener
from hotzone.server.engine.request import ContextOverflowError, EngineError, Logprob, Request, RequestError, Sampling
from hotzone.server.engine.runner import Runner
from hotzone.server.engine.scheduler import Chunk, Scheduler

log = logging.getLogger("hotzone")

_SCORED_AT_ONCE = 128  # rows of logits, which are as wide as the vocabulary


@dataclass
class Counters:
    """Since the start."""

    hits: int = 0
    """Prompts of which some part was reused."""
    prompt_tokens: int = 0
    reused_tokens: int = 0
    computed_tokens: int = 0
    """Every token that went through the model, whether of a prompt, generated, or after a preemption."""
    generated_tokens: int = 0


class Core:
    """The engine without its thread. `lock` guards the scheduler and the cache, and is free while the model runs."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: PreTrainedTokenizerFast,
        *,
        defaults: Sampling,
        end_tokens: frozenset[int],
        context: int,
        token_budget: int,
        max_running: int,
    ) -> None:
        self.runner = runner
        self.tokenizer = tokenizer
        self.token_bytes = TokenBytes(tokenizer)
        self.defaults = defaults
        self.end_tokens = end_tokens
        self.context = context
        self.keeper = FullAttentionKeeper(BlockPool(runner.pool.shape[1]), BLOCK_SIZE)
        self.cache = KVCache([self.keeper], BLOCK_SIZE, runner.model.identity)
        self.scheduler: Scheduler[Generation] = Scheduler(self.cache, token_budget, max_running)
        self.counters = Counters()
        self.meter = CostMeter()
        self.sample = sampler.sample
        """Tests and benchmarks may put their own in its place."""
        self.lock = threading.RLock()
        self._cancelled: list[Generation] = []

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

    def add(self, request: Request, listener: Listener) -> list[Generation]:
        """Queue the request's choices. The later ones reuse the first one's prompt, like any concurrent request."""
        self.check(request)
        generations = [
            Generation(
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
        return generations

    def cancel(self, generations: Iterable[Generation]) -> None:
        """Takes effect before the next step: this one may be writing to their blocks."""
        with self.lock:
            self._cancelled += (generation for generation in generations if not generation.ended)

    def fail(self, generations: Iterable[Generation], message: str) -> None:
        with self.lock:
            for generation in list(generations):
                self._end(generation)
                generation.listener(EngineError(message))

    def step(self) -> None:
        with self.lock:
            while self._cancelled:
                self._end(self._cancelled.pop())
            chunks = self.scheduler.schedule()
            copies = self.keeper.take_copies()
            spans = [self._span(chunk) for chunk in chunks]
        if not chunks:
            return
        elapsed = self.runner.stopwatch()
        self.runner.copy_blocks(copies)
        try:
            hidden = self.runner.forward(spans)
            sampled = self._sample(chunks, spans, hidden)
            seconds = elapsed()
        except Exception as error:  # nothing of this step is published, so the cache stays right
            log.exception("A step failed")
            self.fail((chunk.job for chunk in chunks), f"the model failed: {error}")
            return
        self._record(chunks, sampled, seconds)
        self.meter.observe(spans, seconds)

    def _span(self, chunk: Chunk[Generation]) -> Span:
        generation, start, stop = chunk.job, chunk.job.computed, chunk.job.computed + chunk.tokens
        outputs = max(0, stop - max(start, generation.reuse_limit))
        return Span(generation.chain.tokens[start:stop], start, self.keeper.block_numbers(generation.chain), outputs)

    def _sample(
        self, chunks: list[Chunk[Generation]], spans: list[Span], hidden: Tensor
    ) -> dict[Generation, tuple[int, Logprob | None]]:
        rows: dict[Generation, int] = {}
        first = 0
        for (generation, tokens), span in zip(chunks, spans, strict=True):
            complete = tokens == generation.pending
            if scored := span.outputs - complete:
                self._score_prompt(generation, hidden[first : first + scored])
            first += span.outputs
            if complete:
                rows[generation] = first - 1
        if not rows:
            return {}
        logits = self.runner.model.logits(hidden if len(rows) == len(hidden) else hidden[list(rows.values())])
        sampled = {}
        for row, (generation, token) in enumerate(zip(rows, self.sample(logits, list(rows)), strict=True)):
            wanted = generation.sampling.logprobs
            logprob = None if wanted is None else sampler.logprobs(logits[row : row + 1], [token], wanted)[0]
            sampled[generation] = token, logprob
        return sampled

    def _score_prompt(self, generation: Generation, hidden: Tensor) -> None:
        for part in hidden.split(_SCORED_AT_ONCE):
            first = generation.reuse_limit + 1
            tokens = generation.request.prompt[first : first + len(part)]
            logits = self.runner.model.logits(part)
            generation.prompt_logprobs += sampler.logprobs(logits, tokens, generation.sampling.logprobs or 0)

    def _record(
        self, chunks: list[Chunk[Generation]], sampled: dict[Generation, tuple[int, Logprob | None]], seconds: float
    ) -> None:
        total = sum(chunk.tokens for chunk in chunks)
        outputs = []
        with self.lock:
            self.counters.computed_tokens += total
            for generation, tokens in chunks:
                self.scheduler.advance(generation, tokens)
                if not generation.generated:
                    generation.prefill_seconds += seconds * tokens / total
                if generation not in sampled:
                    continue
                if not generation.generated:
                    self.counters.hits += bool(generation.reused)
                    self.counters.prompt_tokens += len(generation.chain)
                    self.counters.reused_tokens += generation.reused or 0
                output = generation.accept(*sampled[generation])
                self.counters.generated_tokens += len(output.tokens)
                if output.finish:
                    self._end(generation)
                outputs.append((generation.listener, output))
        for listener, output in outputs:
            listener(output)

    def _end(self, generation: Generation) -> None:
        if not generation.ended:
            generation.ended = True
            self.scheduler.remove(generation)
