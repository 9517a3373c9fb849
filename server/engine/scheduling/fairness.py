"""Whose prompt is computed first: fair queueing (Demers, Keshav and Shenker, 1989), counted in tokens.

Imagine that the device were split evenly among the requests that are prefilling. Prompts are computed one after
another, in the order in which they would then finish. So a short prompt passes a long one, and yet no prompt takes
much longer than its even share would have, however many others arrive.
"""

from collections.abc import Collection

from hotzone.server.engine.scheduling.sequence import Sequence

_WARM_SHARE = 10
"""A turn is warm if one part in this many of its prompt is cached, and at least a block."""
_MOST_DISPLACEMENTS = 4


def warm_from(sequence: Sequence, block_size: int) -> int:
    """How many reused tokens make this sequence a warm turn."""
    return max(block_size, len(sequence.tokens) // _WARM_SHARE)


class FairQueue:
    def __init__(self, block_size: int, token_budget: int) -> None:
        self._block_size, self._token_budget = block_size, token_budget
        self._virtual_time = 0.0
        """The tokens that a request would have been given by now, had it been prefilling all along."""

    def enter(self, sequence: Sequence, prefills: Collection[Sequence]) -> None:
        """Give a sequence that has just been admitted its place among the `prefills` that are running."""
        siblings = [other.virtual_finish for other in prefills if other.group == sequence.group]
        sequence.virtual_finish = max([self._virtual_time, *siblings]) + sequence.pending
        if len(sequence.tokens) - sequence.pending < warm_from(sequence, self._block_size):
            return
        # Someone is in the middle of work with a warm turn, so it passes long cold prompts whatever its own size.
        for other in prefills:
            if self.gives_way(other) and self.due(other) <= sequence.virtual_finish:
                other.patience -= sequence.pending
                sequence.virtual_finish = self.due(other) - 1

    def gives_way(self, running: Sequence) -> bool:
        """Whether it is a long cold prefill that warm turns may still pass."""
        is_cold = running.reused < warm_from(running, self._block_size) and not running.restore
        return is_cold and running.pending > self._token_budget and running.patience > 0

    def displaced(self, sequence: Sequence) -> None:
        """It stands still for a warm turn's whole reply, so that may happen only a few times."""
        sequence.patience -= len(sequence.tokens) // _MOST_DISPLACEMENTS + 1

    def due(self, sequence: Sequence) -> float:
        """Others wait for a prefix that they share with it, so that part is due as soon as it would be by itself."""
        length = len(sequence.tokens)
        awaited = min((fork for fork in sequence.tokens.forks if fork > sequence.computed), default=length)
        return sequence.virtual_finish - (length - awaited)

    def served(self, tokens: int, prefills: Collection[Sequence]) -> None:
        """A step computes this many tokens of prompts."""
        if prefills:
            self._virtual_time += tokens / len({sequence.group for sequence in prefills})
