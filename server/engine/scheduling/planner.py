"""From the scheduler's choice to a step's plan: where its states go, what is drafted, and what is sampled."""

from collections.abc import Collection, Mapping

from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.engine.output.request_state import RequestState
from hotzone.server.engine.scheduling.costs import CostMeter
from hotzone.server.engine.scheduling.plan import ScheduledSequence, StepPlan
from hotzone.server.engine.scheduling.scheduler import Scheduler

_USUAL_ROW_SHARE = 0.05
"""The share of a decoding step's time that one more token takes, until that has been measured."""
_USUAL_GAIN = 2.0
"""The tokens that a step with a draft gives."""
_LEAST_CHANCE = 0.1
_WORTH_A_WAIT = 0.4
"""A draft needs the last token on the host, which costs a GPU its head start. So it has to be this likely."""


class Planner:
    """Makes each step's plan. With `overlap`, it also plans a step while the one before is still running."""

    def __init__(
        self, scheduler: Scheduler[RequestState], cache: KVCache, *, overlap: bool, draws_drafts_at_once: bool
    ) -> None:
        """A GPU samples a draft's rows at once, to save waits. A CPU is quicker to skip those after a wrong guess."""
        self.meter = CostMeter()
        self._scheduler, self._cache = scheduler, cache
        self._overlap, self._draws_drafts_at_once = overlap, draws_drafts_at_once

    def plan(self) -> StepPlan | None:
        """For when no step is pending. Returns None if there is nothing for the device to do."""
        scheduler, costs = self._scheduler, self.meter.costs
        if costs and scheduler.waiting:
            scheduler.seconds_per_token = costs.prefill(len(scheduler.waiting[0].tokens) // 2)
        chunks = scheduler.schedule()
        spare, worthwhile = scheduler.token_budget - sum(chunks.values()), self._worthwhile(chunks)
        sequences, draws = [], []
        for state, count in chunks.items():
            draft = state.draft(worthwhile, spare) if state.pending == 1 and not state.is_suspect else []
            while draft and not self._cache.extend(state.tokens, len(state.tokens) + len(draft)):
                draft.pop()
            spare -= len(draft)
            sequences.append(self._scheduled(state, count, draft))
            if sequences[-1].samples and state.is_memoryless:
                rows = 1 + len(draft) if self._draws_drafts_at_once else 1
                draws += [state.draw(row=row, ahead=row) for row in range(rows)]
        transfers = self._cache.transfers(state.restore for state in scheduler.running if state.restore)
        if sequences or any(transfers):
            return StepPlan(sequences, draws, transfers)
        self._cache.finish_offloads({})  # A tier may have had all the due blocks already.
        return None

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
        if not (self._overlap and previous.draws) or scheduler.may_admit:
            return None
        if any(one.draft or one.scored or one.id not in states for one in previous.sequences):
            return None
        if not len(previous.draws) == len(previous.sequences) == len(scheduler.running):
            return None
        going_on = [states[one.id] for one in previous.sequences]
        worthwhile = max(self._worthwhile(going_on), _WORTH_A_WAIT)
        for state in going_on:
            if state.generated + 1 >= state.max_tokens or state.is_suspect or state.draft(worthwhile, 1):
                return None
            if not self._cache.extend(state.tokens, len(state.tokens) + 1):
                return None
        sequences = [ScheduledSequence(one.id, self._cache.span(one.tokens, [0], len(one.tokens))) for one in going_on]
        draws = [state.draw(row=0, ahead=1) for state in going_on]
        return StepPlan(sequences, draws, self._cache.transfers(()), follows=True)

    def _worthwhile(self, states: Collection[RequestState]) -> float:
        """The chance above which a drafted token saves more time than its row costs. It rises with the load."""
        contexts, costs = [len(state.tokens) for state in states], self.meter.costs
        row_share = costs.prefill(max(contexts)) / costs.decode(contexts) if costs and contexts else _USUAL_ROW_SHARE
        return max(_LEAST_CHANCE, _USUAL_GAIN * row_share * len(contexts))
