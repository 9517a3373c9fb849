"""One choice of one request, from its arrival to its last token."""

import random
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from hotzone.server.cache.hashing import HashedTokens
from hotzone.server.engine.messages import Add
from hotzone.server.engine.output.detokenizer import Detokenizer
from hotzone.server.engine.output.grammar import Matcher, TriggeredMatcher, permits
from hotzone.server.engine.output.thought_budget import BudgetMatcher
from hotzone.server.engine.request import Finish, FinishReason, Logprob, Output
from hotzone.server.engine.scheduling.drafting import Drafter
from hotzone.server.engine.scheduling.plan import NO_TOKENS, Draw, Sampled
from hotzone.server.engine.scheduling.sequence import Sequence


class ReplyRules(NamedTuple):
    """What the model sets for every reply."""

    context: int
    end_tokens: frozenset[int]
    spell: Callable[[int], bytes]
    """A token's bytes in a reply's text."""


class RequestState(Sequence):
    """A sequence, with all that turns its sampled tokens into a reply: its random numbers, grammar and text."""

    def __init__(
        self,
        tokens: HashedTokens,
        added: Add,
        *,
        id: int,
        choice: int,
        rules: ReplyRules,
        matcher: Matcher | None,
        may_redraw: bool,
    ) -> None:
        """If it `may_redraw`, a step's logits are still there when its tokens are taken."""
        self.request = request = added.request
        self.sampling = sampling = request.sampling
        super().__init__(tokens, group=request.group or added.id)
        tokens.lifetimes, tokens.label = request.lifetimes, request.label
        # The same prompt again has its last token computed, and one that goes on from it does not.
        tokens.resume_points |= {*request.resume_points, *request.lifetimes.values(), len(tokens) - 1, len(tokens)}
        self.id, self.request_id = id, added.id

        if budget := request.thought_budget:
            matcher = BudgetMatcher(budget, matcher, lambda token: request.spellings.get(token) or rules.spell(token))
        room = rules.context - len(tokens)
        self.max_tokens = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self._is_penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        # A model seldom slips in a call, and to check a token costs far less than to mask all the others.
        self._checker = matcher if may_redraw and isinstance(matcher, TriggeredMatcher) else None
        self._masker = None if self._checker else matcher
        self.is_plain = not (self._masker or self._is_penalised or sampling.logit_bias)
        """Whether its tokens are drawn from the logits as they are, and so need nothing of the tokens before."""
        self.drafter: Drafter | None = None
        self.prompt_logprobs: list[Logprob] = []
        self.prefill_seconds = 0.0

        self._choice, self._matcher, self._spell, self._arrived = choice, matcher, rules.spell, added.arrived
        self._end_tokens = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else rules.end_tokens)
        self._random = random.Random(None if sampling.seed is None else f"{sampling.seed}/{choice}")
        self._quantiles: list[float] = []
        self._counts: Counter[int] = Counter()
        self._prompt_tokens = (
            np.unique(np.array(request.prompt, np.int32)) if sampling.repetition_penalty != 1 else NO_TOKENS
        )
        self._text = Detokenizer(sampling.stop)
        self._first_token_seconds: float | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def reuse_limit(self) -> int:
        """It is also the first position whose logits are still needed."""
        first = self.request.score_from
        if first is None or self.generated:
            return super().reuse_limit
        return first + len(self.prompt_logprobs) - 1

    def draft(self, worthwhile: float, limit: int) -> list[int]:
        limit = min(limit, self.max_tokens - self.generated - 1)
        return self.drafter.draft(worthwhile, limit) if self.drafter else []

    def draws(self, draft: Collection[int] = (), *, row: int = 0, ahead: int = 0) -> list[Draw]:
        """For the token that comes `ahead` places after the next, and for the one after each token of the draft.

        They end where the draft cannot be right. Raises EngineError if the grammar fails.
        """
        counts = self._counts if self._is_penalised else Counter()
        draws = [self._draw(row, self.generated + ahead, counts)]
        for token in draft:
            last = draws[-1]
            # llguidance cannot undo an end token, which a reply that ignores them may go on from.
            if token in self._end_tokens or (self.request.grammar and token in self.request.grammar.end_tokens):
                break
            if not permits(last.mask, token):
                break
            if self._matcher:
                self._matcher.accept(token)
            counts = counts + Counter([token]) if self._is_penalised else counts
            draws.append(self._draw(last.row + 1, last.place + 1, counts))
        if self._matcher and len(draws) > 1:
            self._matcher.undo(len(draws) - 1)
        return draws

    def redraws(self, token: int, *, row: int) -> list[Draw]:
        """A draw under the grammar's mask, if `token` was drawn without it and is forbidden. Raises as `draws` does."""
        if not (self._checker and token >= 0 and self._checker.forbids(token)):
            return []
        (draw,) = self.draws(row=row)
        # The first number is known to fall on a forbidden token, so it would favour that token's neighbours.
        quantile = 1 - random.Random(draw.quantile).random()
        return [draw._replace(mask=self._checker.allowed(), quantile=quantile)]

    def _draw(self, row: int, place: int, counts: Counter[int]) -> Draw:
        """A place in the reply has the same random number however often it is drawn, and whatever is in the batch."""
        while len(self._quantiles) <= place:
            self._quantiles.append(1 - self._random.random())
        return Draw(
            sequence=self.id,
            row=row,
            place=place,
            sampling=self.sampling,
            quantile=self._quantiles[place],
            mask=self._masker.allowed() if self._masker else b"",
            prompt=self.request.prompt,
            prompt_tokens=self._prompt_tokens,
            counts=counts,
        )

    def accept(self, sampled: Sampled) -> Output:
        """Take the next token, and return what the client may see of it."""
        if not self.max_tokens:  # The request only scores its prompt, or warms the cache.
            return self._output([], "", [], "length")
        token, logprob = sampled
        self.tokens.ids.append(token)
        self._counts[token] += 1
        if self.drafter:
            self.drafter.accept(token)
        ends, full = token in self._end_tokens, self.generated == self.max_tokens
        if self._matcher and not ends:
            self._matcher.accept(token)
        spelling = self.request.spellings.get(token) or self._spell(token)
        text = self._text.push(b"" if ends else spelling, last=ends or full)
        reason: FinishReason | None = "stop" if ends or self._text.stopped_by else "length" if full else None
        return self._output([token], text, [logprob] if logprob else [], reason)

    def _output(self, tokens: list[int], text: str, logprobs: list[Logprob], reason: FinishReason | None) -> Output:
        elapsed = time.monotonic() - self._arrived
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        if is_first := self._first_token_seconds is None:
            self._first_token_seconds = elapsed
        counts = None
        if reason or is_first:
            counts = Finish(
                reason or "stop",
                self._text.stopped_by,
                prompt_tokens=len(self.request.prompt),
                reused_tokens=self.reused,
                generated_tokens=self.generated,
                prefill_seconds=self.prefill_seconds,
                first_token_seconds=self._first_token_seconds or elapsed,
                total_seconds=elapsed,
            )
        finish, first_counts = counts if reason else None, counts if is_first else None
        return Output(self._choice, tokens, text, logprobs, prompt_logprobs, finish, first_counts)
