"""Which tokens each step computes: continuous batching and chunked prefill, under one token budget."""

import math
from collections import Counter
from collections.abc import Collection, Hashable

from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.engine.scheduling.fairness import FairQueue, warm_from
from hotzone.server.engine.scheduling.sequence import Sequence

_STEPS_BETWEEN_TRIES = 32
"""To admit a sequence that found no room. Matching a long prompt takes as long as a step does on a GPU."""


class Scheduler[S: Sequence]:
    """A sequence waits until it has a slot and its blocks, and then runs until it ends or is preempted."""

    def __init__(
        self, cache: KVCache, token_budget: int, max_running: int, streaming_budget: int | None = None
    ) -> None:
        """`streaming_budget` is the most of prompts that a step takes while some sequence is decoding.

        It also bounds the chunk of a long prompt in a step that ends another prompt.
        """
        self.token_budget = token_budget
        self.waiting: list[S] = []
        self.running: list[S] = []
        """Oldest first."""
        self.preemptions = 0
        self.seconds_per_token = math.inf
        """The time to compute a token of a prompt, which is what loading its states has to beat."""
        self._cache = cache
        self.streaming_budget = streaming_budget or token_budget
        self._max_running = min(max_running, token_budget)
        self._queue = FairQueue(cache.block_size, token_budget)
        self._steps_until_next_try = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def may_admit(self) -> bool:
        """Whether the next call of `schedule` would look at the waiting sequences."""
        return bool(self.waiting) and self._steps_until_next_try <= 0

    def add(self, sequence: S) -> None:
        sequence.leads_group = all(other.group != sequence.group for other in self.waiting + self.running)
        self.waiting.append(sequence)
        self._steps_until_next_try = 0

    def remove(self, sequence: S) -> None:
        self._steps_until_next_try = 0
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        if sequence.restore:
            sequence.restore.close()
            sequence.restore = None
        self._cache.free(sequence.tokens)

    def schedule(self) -> dict[S, int]:
        """How many of each sequence's pending tokens the next step computes."""
        self._finish_restores()
        self._steps_until_next_try -= 1
        if self._make_room() and self.may_admit:
            self._admit()
        ready = [sequence for sequence in self.running if not sequence.restore]
        ready = [sequence for sequence in ready if sequence.is_suspect][:1] or ready

        scheduled = {sequence: 1 for sequence in ready if sequence.pending == 1}
        budget = min(self.token_budget - len(scheduled), self.streaming_budget) if scheduled else self.token_budget
        prefills = sorted((sequence for sequence in ready if sequence.pending > 1), key=self._queue.due)
        left = budget
        for sequence in prefills:
            tokens = min(sequence.pending, left)
            if scheduled and tokens < sequence.pending:  # Whoever gets a token from this step waits for this chunk.
                tokens = min(tokens, self.streaming_budget)
            scheduled |= {sequence: tokens} if tokens else {}
            left -= tokens
            if tokens < sequence.pending:
                break
        self._queue.served(budget - left, prefills)
        return scheduled

    def advance(self, sequence: S, tokens: int) -> None:
        """The states of the sequence's next `tokens` tokens have been written."""
        sequence.computed += tokens
        self._cache.commit(sequence.tokens, sequence.computed)

    def recover(self, suspects: list[S]) -> None:
        """A step has failed at some unknown point, so nothing is trusted but what was committed before it.

        Every sequence gives its blocks back, and is admitted again from the cache like any other.
        """
        for sequence in suspects:
            sequence.failed_at = max(sequence.failed_at, sequence.computed)
        for sequence in self.running[::-1]:
            if sequence.restore:
                sequence.restore.forget_latest()
            sequence.preempted |= not sequence.restore
            self._put_back(sequence)

    def _finish_restores(self) -> None:
        """No step is pending, so every load that a restore has handed out is made."""
        for sequence in self.running[::-1]:
            if not ((restore := sequence.restore) and restore.over):
                continue
            if restore.lost:  # It starts again from what is left.
                self._put_back(sequence)
                continue
            sequence.restore = None
            self.advance(sequence, restore.end - sequence.computed)
            sequence.reused = sequence.reused if sequence.preempted else sequence.computed
            restore.close()

    def _put_back(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.insert(0, sequence)

    def _preempt(self, sequence: S) -> None:
        self._put_back(sequence)
        sequence.preempted = True
        self.preemptions += 1

    def _make_room(self) -> bool:
        """Give each running sequence room for its new tokens, preempting the youngest. True if none had to go."""
        before = self.preemptions
        for sequence in self.running:  # Only the end of the list is ever removed.
            while not self._cache.extend(sequence.tokens, len(sequence.tokens)):
                self._preempt(youngest := self.running[-1])
                if youngest is sequence:
                    break
        return self.preemptions == before

    def _admit(self) -> None:
        """Only warm turns pass a sequence that has found no room, and only until they are all that keeps it out."""
        blocked: S | None = None
        # First come, first served, except that every group gets one sequence in before any gets two.
        for sequence, siblings in _by_siblings_ahead(self.waiting, behind=self.running):
            if blocked and (siblings or len(self.running) == self._max_running):
                break
            if (blocked and not self._is_warm(sequence)) or self._waits_for_prefix(sequence):
                continue
            if not blocked:
                blocked = None if self._start_or_displace(sequence) else sequence
                continue
            blocked.passed_by = [other for other in blocked.passed_by if other in self.running]
            if self._would_fit(blocked, without=blocked.passed_by):
                break
            if self._start(sequence):
                blocked.passed_by.append(sequence)
        if blocked:
            # The next room is its own, or an earlier request's choices could take that room one after another.
            self.waiting.remove(blocked)
            self.waiting.insert(0, blocked)
            self._steps_until_next_try = _STEPS_BETWEEN_TRIES

    def _is_warm(self, sequence: S) -> bool:
        enough = warm_from(sequence, self._cache.block_size)
        return enough <= sequence.reuse_limit and any(
            manager.resumable(sequence.tokens, enough, below=True) == enough for manager in self._cache.managers
        )

    def _waits_for_prefix(self, sequence: S) -> bool:
        """If a running prefill has yet to compute tokens that `sequence` could then reuse, ask it to keep them."""
        for other in self.running:
            if other.pending > 1 or other.restore:
                shared = min(sequence.tokens.shared_with(other.tokens), sequence.reuse_limit)
                # This is asked in every step, and looking a long prompt up in the cache is too slow for that.
                if other.computed < shared and (other is sequence.waits_for or self._cached(sequence) < shared):
                    other.tokens.fork_at(shared)
                    sequence.waits_for = other
                    return True
        return False

    def _cached(self, sequence: S) -> int:
        return self._cache.resumable(sequence.tokens, sequence.reuse_limit, below=True)

    def _start_or_displace(self, sequence: S) -> bool:
        """Others are preempted for it only if that makes room. What they have computed stays cached."""
        if self._start(sequence):
            return True
        victims = self._surplus_choices(sequence)
        if sequence.leads_group and not sequence.preempted and self._is_warm(sequence):
            victims += [other for other in self.running[::-1] if self._queue.gives_way(other) and other not in victims]
        if not self._would_fit(sequence, without=victims):
            return False
        for victim in victims:
            self._queue.displaced(victim)
            self._preempt(victim)
            if self._start(sequence):
                return True
        return False

    def _surplus_choices(self, sequence: S) -> list[S]:
        """What groups have running beyond what this sequence's would have with it, the last of the largest first."""
        own = sum(other.group == sequence.group for other in self.running)
        return [other for other, siblings in reversed(_by_siblings_ahead(self.running)) if siblings > own]

    def _would_fit(self, sequence: S, without: Collection[Sequence]) -> bool:
        """It is asked only of a sequence that does not fit as things are."""
        others = [other.tokens for other in without]
        return bool(others) and self._cache.would_fit(sequence.tokens, sequence.reuse_limit, others)

    def _start(self, sequence: S) -> bool:
        if len(self.running) == self._max_running:
            return False
        allocation = self._cache.allocate(sequence.tokens, sequence.reuse_limit, self.seconds_per_token)
        if allocation is None:
            return False
        sequence.computed, sequence.restore = allocation
        sequence.reused = sequence.reused if sequence.preempted else sequence.computed
        self._queue.enter(sequence, [other for other in self.running if other.pending > 1])
        sequence.passed_by, sequence.waits_for = [], None
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True


def _by_siblings_ahead[S: Sequence](sequences: list[S], behind: Collection[S] = ()) -> list[tuple[S, int]]:
    """Each sequence with the number of its group that are ahead of it, fewest first. They all stand `behind` those."""
    siblings: Counter[Hashable] = Counter(sequence.group for sequence in behind)
    ranked = []
    for sequence in sequences:
        ranked.append((sequence, siblings[sequence.group]))
        siblings[sequence.group] += 1
    return sorted(ranked, key=lambda pair: pair[1])
