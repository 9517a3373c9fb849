"""A sequence, as far as scheduling cares."""

from collections.abc import Hashable

from hotzone.server.cache.hashing import HashedTokens
from hotzone.server.cache.tiers.restore import Restore


class Sequence:
    """A prompt and what has been generated after it. Prefill and decode are alike: both compute its pending tokens."""

    def __init__(self, tokens: HashedTokens, group: Hashable = None) -> None:
        self.tokens = tokens
        self.group = self if group is None else group
        """Sequences of one group, such as a request's `n` choices, have one share of the device between them."""
        self.leads_group = True
        """The later sequences of a group reuse its prompt, which does not make them warm turns."""
        self.computed = 0
        """How many of the leading tokens have their states written."""
        self.reused = 0
        """How many were found in the cache when it was first admitted."""
        self.restore: Restore | None = None
        """It waits while states are on their way to it from lower tiers."""
        self.preempted = False
        self.virtual_finish = 0.0
        """When its prefill is due, on the clock of `FairQueue`."""
        self.patience = len(tokens)
        """How many more tokens of warm turns may be computed ahead of its prompt out of turn."""
        self.passed_by: list[Sequence] = []
        """The warm turns that were admitted while it waited for room."""
        self.waits_for: Sequence | None = None
        """The running sequence that was last found to be computing a part of its prompt."""
        self.failed_at = -1
        """Its `computed` when a step that it was in last failed."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - (self.restore.end if self.restore else self.computed)

    @property
    def reuse_limit(self) -> int:
        """The cache holds no logits, so the last token is always computed."""
        return len(self.tokens) - 1

    @property
    def is_suspect(self) -> bool:
        """It may have made a step fail, so it runs alone until it has got past that place."""
        return self.computed <= self.failed_at
