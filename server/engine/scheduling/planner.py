"""From the scheduler's choice to a step's plan: where its states go, what is drafted, and what is sampled."""

from collections.abc import Collection, Mapping

import numpy as np

from hotzone.kernels.prompt_lookup import MAX_TEXT
from hotzone.kernels.spans import Continuation
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.engine.output.request_state import RequestState
from hotzone.server.engine.scheduling.costs import CostMeter, Costs
from hotzone.server.engine.scheduling.plan import NO_TOKENS, ScheduledSequence, StepLimits, StepPlan
from hotzone.server.engine.scheduling.scheduler import Scheduler

_USUAL_ROW_SHARE = 0.05
"""The share of a decoding step's time that one more token takes, until that has been measured."""
_USUAL_GAIN = 2.0
"""The tokens that a step with a draft gives."""
_LEAST_CHANCE = 0.1
_PREFILL_SECONDS, _PREFILL_STEPS = 0.04, 3
"""Prompts may hold a stream up for this long, or for the time of this many of its steps if that is longer."""
_TOKEN_MULTIPLE = 128
"""A GPU multiplies so many rows at once, so a step of a few more takes as long as one of the next multiple."""


class Planner:
    """Makes each step's plan. With `overlap`, it also plans a step while the one before is still running."""

    def __init__(
        self, scheduler: Scheduler[RequestState], cache: KVCache, limits: StepLimits, *, overlap: bool, paces: bool
    ) -> None:
        """If it `paces`, measured costs set the scheduler's streaming budget."""
        self.meter = CostMeter()
        self._scheduler, self._cache, self._limits = scheduler, cache, limits
        self._overlap, self._paces = overlap, paces

    def plan(self) -> StepPlan | None:
        """For when no step is pending. Returns None if there is nothing for the device to do."""
        scheduler, costs = self._scheduler, self.meter.costs
        if costs and scheduler.waiting:
            scheduler.seconds_per_token = costs.prefill(len(scheduler.waiting[0].tokens) // 2)
        if costs and self._paces:
            self._pace(costs)
        chunks = scheduler.schedule()
        spare, worthwhile = self._room_for_drafts(len(chunks), sum(chunks.values())), self._worthwhile(chunks)
        if self._paces and len(chunks) < (tokens := sum(chunks.values())):
            spare = min(spare, -tokens % _TOKEN_MULTIPLE)
        sequences, draws = [], []
        for state, count in chunks.items():
            draft = state.draft(worthwhile, spare) if state.pending == 1 and not state.is_suspect else []
            while draft and not self._cache.extend(state.tokens, len(state.tokens) + len(draft)):
                draft.pop()
            spare -= len(draft)
            sequences.append(self._scheduled(state, count, draft))
            if sequences[-1].samples and state.is_plain:
                draws += state.draws(draft if self._overlap else ())
        transfers = self._cache.transfers(state.restore for state in scheduler.running if state.restore)
        if sequences or any(transfers):
            return StepPlan(sequences, draws, transfers)
        self._cache.finish_offloads({})  # A tier may have had all the due blocks already.
        return None

    def _pace(self, costs: Costs) -> None:
        scheduler = self._scheduler
        streams = [len(state.tokens) for state in scheduler.running if state.pending == 1]
        contexts = [state.computed for state in scheduler.running if state.pending > 1]
        context = max(contexts + [len(state.tokens) for state in scheduler.waiting[:1]], default=0)
        tokens = max(_PREFILL_SECONDS, _PREFILL_STEPS * costs.decode(streams)) / costs.prefill(context)
        whole_step = _TOKEN_MULTIPLE * round((tokens + len(streams)) / _TOKEN_MULTIPLE)
        scheduler.streaming_budget = max(_TOKEN_MULTIPLE // 2, whole_step - len(streams))

    def _room_for_drafts(self, sequences: int, tokens: int) -> int:
        return min(self._limits.tokens - tokens, self._limits.draws - sequences)

    def _scheduled(self, state: RequestState, count: int, draft: list[int]) -> ScheduledSequence:
        start, stop = state.computed, state.computed + count
        first_output = max(start, state.reuse_limit)
        # At least one row comes out of every chunk, to show whether its states are numbers.
        outputs = max(1, stop - first_output) + len(draft)
        return ScheduledSequence(
            id=state.id,
            span=self._cache.span(state.tokens, [*state.tokens.ids[start:stop], *draft], start, outputs),
            draft=draft,
            samples=count == state.pending,
            scored=state.tokens.ids[first_output + 1 : stop + 1],
            alternatives=state.sampling.logprobs or 0,
        )

    def plan_after(self, previous: StepPlan, states: Mapping[int, RequestState]) -> StepPlan | None:
        """While the same sequences just go on decoding, the device need not wait for the host between steps."""
        scheduler = self._scheduler
        if not self._overlap or scheduler.may_admit or not 0 < len(previous.sequences) == len(scheduler.running):
            return None
        if any(one.scored or not one.samples or one.id not in states for one in previous.sequences):
            return None
        going_on = {states[one.id]: one for one in previous.sequences}
        if any(state.is_suspect for state in going_on) or (lengths := self._next_drafts(going_on)) is None:
            return None
        sequences, draws, row = [], [], 0
        searched = MAX_TEXT // max(1, sum(map(bool, lengths)))
        for (state, earlier), length in zip(going_on.items(), lengths, strict=True):
            text = state.drafter.latest(searched) if state.drafter and length else NO_TOKENS
            follows = Continuation(row, len(earlier.draft), np.append(text, np.array(earlier.draft, np.int32)))
            span = self._cache.span(state.tokens, [0] * (1 + length), len(state.tokens), 1 + length, follows)
            sequences.append(ScheduledSequence(state.id, span, [0] * length))
            row += 1 + follows.slack
            # After a draft, a token's place in the reply is not known yet, and so neither is its random number.
            if state.is_plain and not (follows.slack or length):
                draws += state.draws(ahead=1)
        return StepPlan(sequences, draws, self._cache.transfers(()))

    def _next_drafts(self, going_on: Mapping[RequestState, ScheduledSequence]) -> list[int] | None:
        """The length of each sequence's next draft, with room made for it. None if one of them may not go on."""
        spare, worthwhile, lengths = self._room_for_drafts(len(going_on), len(going_on)), self._worthwhile(going_on), []
        for state, earlier in going_on.items():
            slack = len(earlier.draft)
            most = min(spare, state.max_tokens - state.generated - slack - 2)
            length = min(most, state.drafter.length_after(earlier.draft, worthwhile) if state.drafter else 0)
            while length >= 0 and not self._cache.extend(state.tokens, len(state.tokens) + slack + 1 + length, slack):
                length -= 1
            if length < 0:
                return None
            lengths.append(length)
            spare -= length
        return lengths

    def _worthwhile(self, states: Collection[RequestState]) -> float:
        """The chance above which a drafted token saves more time than its row costs. It rises with the load."""
        contexts, costs = [len(state.tokens) for state in states], self.meter.costs
        row_share = costs.prefill(max(contexts)) / costs.decode(contexts) if costs and contexts else _USUAL_ROW_SHARE
        return max(_LEAST_CHANCE, _USUAL_GAIN * row_share * len(contexts))
