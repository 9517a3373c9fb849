"""From the scheduler's choice to a step's work: where its states go, what is drafted, and what may follow at once."""

from collections.abc import Sequence

from hotzone.server.engine.execution.pending_step import ScheduledSequence
from hotzone.server.engine.output.request_state import RequestState
from hotzone.server.engine.scheduling.costs import CostMeter
from hotzone.server.engine.scheduling.scheduler import Scheduler
from hotzone.server.engine.store import Store

_USUAL_ROW_SHARE = 0.05  # of a decoding step's time, until that has been measured
_USUAL_GAIN = 2.0  # tokens in a drafted step
_LEAST_CHANCE = 0.1
_WORTH_A_WAIT = 0.4  # a draft needs the last token on the host, which costs a GPU its head start


class Planner:
    def __init__(self, scheduler: Scheduler[RequestState], store: Store) -> None:
        self._scheduler, self._store = scheduler, store
        self.meter = CostMeter()
        self.settled = False
        """Whether the scheduler would choose the same sequences again."""

    def next_step(self) -> list[ScheduledSequence]:
        scheduler, cache, costs = self._scheduler, self._store.cache, self.meter.costs
        if costs and scheduler.waiting:
            scheduler.seconds_per_token = costs.prefill(len(scheduler.waiting[0].chain) // 2)
        chunks = scheduler.schedule()
        self.settled = len(chunks) == len(scheduler.running)
        spare = scheduler.token_budget - sum(chunk.tokens for chunk in chunks)
        worthwhile, works = self._worthwhile([chunk.job for chunk in chunks]), []
        for generation, count in chunks:
            chain, start, stop = generation.chain, generation.computed, generation.computed + count
            draft = _draft(generation, worthwhile, spare) if generation.pending == 1 else []
            while draft and not cache.extend(chain, len(chain) + len(draft)):
                draft.pop()
            spare -= len(draft)
            # At least one row comes out of every chunk, to show whether its states are numbers.
            outputs = max(1, stop - max(start, generation.reuse_limit)) + len(draft)
            span = self._store.span(chain, [*chain.tokens[start:stop], *draft], start, outputs)
            works.append(ScheduledSequence(generation, span, draft, samples=count == generation.pending))
        return works

    def step_after(self, works: Sequence[ScheduledSequence]) -> list[ScheduledSequence]:
        """While the same sequences just go on decoding, the device need not wait for the host between steps."""
        generations = [work.generation for work in works]
        worthwhile = max(self._worthwhile(generations), _WORTH_A_WAIT)
        if not self.settled or not all(
            not generation.ended
            and generation.generated + 1 < generation.max_tokens
            and not _draft(generation, worthwhile, 1)
            and self._store.cache.extend(generation.chain, len(generation.chain) + 1)
            for generation in generations
        ):
            return []
        return [ScheduledSequence(one, self._store.span(one.chain, [0], len(one.chain))) for one in generations]

    def _worthwhile(self, generations: list[RequestState]) -> float:
        """The chance above which a drafted token saves more time than its row costs. It rises with the load."""
        contexts, costs = [len(generation.chain) for generation in generations], self.meter.costs
        row_share = costs.prefill(max(contexts)) / costs.decode(contexts) if costs and contexts else _USUAL_ROW_SHARE
        return max(_LEAST_CHANCE, _USUAL_GAIN * row_share * len(contexts))


def _draft(generation: RequestState, worthwhile: float, limit: int) -> list[int]:
    limit = min(limit, generation.max_tokens - generation.generated - 1)
    return generation.drafter.draft(worthwhile, limit) if generation.drafter else []
