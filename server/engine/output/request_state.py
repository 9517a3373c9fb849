"""One choice of one request, from its arrival to its last token."""

import random
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from hotzone.models.tokenizer import TokenBytes
from hotzone.server.cache.hashing import HashedTokens
from hotzone.server.engine.output.detokenizer import Detokenizer
from hotzone.server.engine.request import EngineError, Finish, FinishReason, Logprob, Output, Request
from hotzone.server.engine.scheduling.drafting import Drafter
from hotzone.server.engine.scheduling.scheduler import Job

Listener: TypeAlias = Callable[[Output | EngineError], object]


class RequestState(Job):
    def __init__(
        self,
        request: Request,
        choice: int,
        chain: HashedTokens,
        listener: Listener,
        *,
        context: int,
        end_tokens: frozenset[int],
        token_bytes: TokenBytes,
    ) -> None:
        super().__init__(chain)
        chain.lifetimes, chain.label = request.lifetimes, request.label
        # The same prompt again has its last token computed, and one that goes on from it does not.
        chain.resume_points |= {*request.resume_points, *request.lifetimes.values(), len(chain) - 1, len(chain)}
        self.request = request
        self.sampling = sampling = request.sampling
        self.listener = listener
        self._quantiles: list[float] = []
        self._random = random.Random(None if sampling.seed is None else f"{sampling.seed}/{choice}")
        self.grammar = request.grammar and request.grammar.fork()
        self.mask = b""
        """The tokens that the grammar allows next, once `prepare_mask` has run."""
        self.drafter: Drafter | None = None
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        self.memoryless = not (self.grammar or penalised)
        """Whether a token can be sampled before the ones that precede it are known."""
        self.counts: Counter[int] = Counter()  # of generated tokens, for penalties
        self.prompt_logprobs: list[Logprob] = []
        self.prefill_seconds = 0.0
        self.ended = False

        room = context - len(chain)
        self.max_tokens = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self._choice = choice
        self._end_tokens = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else end_tokens)
        self._token_bytes = token_bytes
        self._text = Detokenizer(sampling.stop)
        self._arrived = time.perf_counter()
        self._first_token_seconds: float | None = None

    @property
    def generated(self) -> int:
        return len(self.chain) - len(self.request.prompt)

    @property
    def reuse_limit(self) -> int:
        """Also the first position whose logits are still needed."""
        first = self.request.score_from
        if first is None or self.generated:
            return super().reuse_limit
        return first + len(self.prompt_logprobs) - 1

    def quantile(self, number: int) -> float:
        """In (0, 1], and the same each time that it is asked for a token."""
        while len(self._quantiles) <= number:
            self._quantiles.append(1 - self._random.random())
        return self._quantiles[number]

    def prepare_mask(self) -> None:
        self.mask = self.grammar.allowed() if self.grammar else b""

    def accept(self, token: int, logprob: Logprob | None) -> Output:
        """Take the next token, and return what the client may see of it."""
        if not self.max_tokens:  # the request only scores its prompt, or warms the cache
            return self._output([], "", [], "length")
        self.chain.tokens.append(token)
        self.counts[token] += 1
        if self.drafter:
            self.drafter.accept(token)
        ends, full = token in self._end_tokens, self.generated == self.max_tokens
        if self.grammar and not ends:
            self.grammar.accept(token)
        spelling = self.request.spellings.get(token) or self._token_bytes.as_text(token)
        text = self._text.push(b"" if ends else spelling, last=ends or full)
        reason: FinishReason | None = "stop" if ends or self._text.stopped_by else "length" if full else None
        return self._output([token], text, [logprob] if logprob else [], reason)

    def _output(self, tokens: list[int], text: str, logprobs: list[Logprob], reason: FinishReason | None) -> Output:
        elapsed = time.perf_counter() - self._arrived
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        if self._first_token_seconds is None:
            self._first_token_seconds = elapsed
        finish = None
        if reason is not None:
            finish = Finish(
                reason,
                self._text.stopped_by,
                prompt_tokens=len(self.request.prompt),
                reused_tokens=self.reused,
                generated_tokens=self.generated,
                prefill_seconds=self.prefill_seconds,
                first_token_seconds=self._first_token_seconds,
                total_seconds=elapsed,
            )
        return Output(self._choice, tokens, text, logprobs, prompt_logprobs, finish)
