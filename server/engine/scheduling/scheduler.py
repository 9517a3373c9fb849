"""Which tokens each step computes: continuous batching under one token budget."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from hotzone.server.cache.hashing import HashedTokens
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.tiers.tier import Restore


@dataclass(eq=False)
class Job:
    """A sequence, as far as scheduling cares. Prefill and decode are alike: both compute its pending tokens."""

    chain: HashedTokens
    computed: int = 0
    reused: int = 0
    """Tokens found in the cache when it was first admitted."""
    restore: Restore | None = None
    """It waits while states are on their way to it from lower tiers."""
    preempted: bool = False

    @property
    def pending(self) -> int:
        return len(self.chain) - self.computed

    @property
    def reuse_limit(self) -> int:
        """The cache holds no logits, so the last token is always computed."""
        return len(self.chain) - 1


_STEPS_BETWEEN_TRIES = 32  # to admit a job that found no room: matching a long prompt takes as long as a GPU step

J = TypeVar("J", bound=Job)


class Chunk(NamedTuple, Generic[J]):
    job: J
    tokens: int


class Scheduler(Generic[J]):
    def __init__(
        self, cache: KVCache, token_budget: int, max_running: int, streaming_budget: int | None = None
    ) -> None:
        """`streaming_budget` is the most of a prefill that a step takes while some job is decoding."""
        self._streaming_budget = streaming_budget or token_budget
        self._cache = cache
        self.token_budget = token_budget
        self._max_running = min(max_running, token_budget)
        self.waiting: deque[J] = deque()
        self.running: list[J] = []  # oldest first
        self.preemptions = 0
        self._steps_until_next_try = 0
        self.seconds_per_token = math.inf
        """Of computing a prompt, which is what fetching its states has to beat."""

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, job: J) -> None:
        self.waiting.append(job)

    def remove(self, job: J) -> None:
        """For a job that is finished or cancelled."""
        self._steps_until_next_try = 0
        if job in self.running:
            self.running.remove(job)
            self._end_restore(job)
            self._cache.close(job.chain)
        else:
            self.waiting.remove(job)

    def schedule(self) -> list[Chunk[J]]:
        self._steps_until_next_try -= 1
        if self._make_room() and self._steps_until_next_try <= 0:
            self._admit()
        # Short work goes first, so that neither a stream nor a warm turn waits for a long prefill.
        chunks, budget = [], self.token_budget
        if decoding := sum(job.pending == 1 for job in self.running):
            budget = min(budget, decoding + self._streaming_budget)
        for job in sorted(self.running, key=lambda job: min(job.pending, self.token_budget)):
            if not job.restore and (tokens := min(job.pending, budget)):
                chunks.append(Chunk(job, tokens))
                budget -= tokens
        return chunks

    def advance(self, job: J, tokens: int) -> None:
        """The states of the job's next `tokens` tokens have been written."""
        job.computed += tokens
        self._cache.publish(job.chain, job.computed)

    def restored(self, job: J) -> None:
        """Nothing more will arrive for it. If something was lost, it starts again from what is left."""
        assert job.restore
        if job.restore.lost:
            self._put_back(job)
            return
        self.advance(job, job.restore.end - job.computed)
        job.reused = job.reused if job.preempted else job.computed
        self._end_restore(job)

    def _end_restore(self, job: J) -> None:
        if job.restore:
            job.restore.close()
            job.restore = None

    def _put_back(self, job: J) -> None:
        self.remove(job)
        self.waiting.appendleft(job)

    def _make_room(self) -> bool:
        """Give each running job room for its new tokens, preempting the youngest. True if none had to go."""
        before = self.preemptions
        for job in self.running:  # only the end of the list is ever removed
            while not self._cache.extend(job.chain, len(job.chain)):
                youngest = self.running[-1]
                self._put_back(youngest)
                youngest.preempted = True
                self.preemptions += 1
                if youngest is job:
                    break
        return self.preemptions == before

    def _admit(self) -> None:
        following = []
        while self.waiting and len(self.running) < self._max_running:
            job = self.waiting[0]
            if self._wait_for_prefix(job):
                following.append(self.waiting.popleft())
                continue
            opening = self._cache.open(job.chain, job.reuse_limit, self.seconds_per_token)
            if opening is None:
                self._steps_until_next_try = _STEPS_BETWEEN_TRIES
                break  # nothing overtakes it, or a long prompt could wait for ever
            job.restore = Restore(opening.pieces, opening.start) if opening.pieces else None
            job.computed = opening.resident if opening.pieces else opening.start
            job.reused = job.reused if job.preempted else job.computed
            self.running.append(self.waiting.popleft())
        self.waiting.extendleft(reversed(following))

    def _wait_for_prefix(self, job: J) -> bool:
        """If a running prefill has yet to compute tokens that `job` could then reuse, ask it to keep them."""
        for other in self.running:
            if other.pending > 1 and other.computed < (
                shared := min(job.chain.shared_with(other.chain), job.reuse_limit)
            ):
                other.chain.fork_at(shared)
                return True
        return False
