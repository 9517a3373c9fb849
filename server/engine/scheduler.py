"""Which tokens each step computes: continuous batching under one token budget."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from hotzone.server.cache.chain import Chain
from hotzone.server.cache.coordinator import KVCache


@dataclass(eq=False)
class Job:
    """A sequence, as far as scheduling cares. Prefill and decode are alike: both compute its pending tokens."""

    chain: Chain
    computed: int = 0
    reused: int = 0
    """Tokens found in the cache when it was first admitted."""
    stalled: bool = False
    """While states are on their way to it from a lower tier."""
    preempted: bool = False

    @property
    def pending(self) -> int:
        return len(self.chain) - self.computed

    @property
    def reuse_limit(self) -> int:
        """The cache holds no logits, so the last token is always computed."""
        return len(self.chain) - 1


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
        self.on_admit: Callable[[J], object] = id

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, job: J) -> None:
        self.waiting.append(job)

    def remove(self, job: J) -> None:
        """For a job that is finished or cancelled."""
        if job in self.running:
            self.running.remove(job)
            self._cache.close(job.chain)
        else:
            self.waiting.remove(job)

    def schedule(self) -> list[Chunk[J]]:
        if self._make_room():
            self._admit()
        # Short work goes first, so that neither a stream nor a warm turn waits for a long prefill.
        chunks, budget = [], self.token_budget
        if decoding := sum(job.pending == 1 for job in self.running):
            budget = min(budget, decoding + self._streaming_budget)
        for job in sorted(self.running, key=lambda job: min(job.pending, self.token_budget)):
            if not job.stalled and (tokens := min(job.pending, budget)):
                chunks.append(Chunk(job, tokens))
                budget -= tokens
        return chunks

    def advance(self, job: J, tokens: int, *, restored: bool = False) -> None:
        """The states of the job's next `tokens` tokens have been written."""
        job.computed += tokens
        if restored and not job.preempted:
            job.reused = job.computed
        self._cache.publish(job.chain, job.computed)

    def _make_room(self) -> bool:
        """Give each running job room for its new tokens, preempting the youngest. True if none had to go."""
        before = self.preemptions
        for job in self.running:  # only the end of the list is ever removed
            while not self._cache.extend(job.chain, len(job.chain)):
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                youngest.stalled, youngest.preempted = False, True
                self.preemptions += 1
                if youngest is job:
                    break
        return self.preemptions == before

    def _admit(self) -> None:
        following = []
        while self.waiting and len(self.running) < self._max_running:
            job = self.waiting[0]
            if self._prefix_is_on_its_way(job):
                following.append(self.waiting.popleft())
                continue
            start = self._cache.open(job.chain, job.reuse_limit)
            if start is None:
                break  # nothing overtakes it, or a long prompt could wait for ever
            job.computed = start
            if not job.preempted:
                job.reused = start
            self.running.append(self.waiting.popleft())
            self.on_admit(job)
        self.waiting.extendleft(reversed(following))

    def _prefix_is_on_its_way(self, job: J) -> bool:
        """Whether a running prefill has yet to compute tokens that `job` could then reuse."""
        return any(
            other.pending > 1 and other.computed < min(job.chain.shared_with(other.chain), job.reuse_limit)
            for other in self.running
        )
