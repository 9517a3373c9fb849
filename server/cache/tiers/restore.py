"""Bringing a sequence's states back from lower tiers."""

from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from hotzone.server.cache.block_pool import Block
from hotzone.server.cache.tiers.tier import Tier
from hotzone.server.cache.transfers import Bytes, Load

_FETCHED_AHEAD = 8


class Piece(NamedTuple):
    tier: Tier
    block: Block
    target: int
    """The id of its block on the device."""


class Restore:
    """The blocks that are on their way to one sequence, in order. It holds them in their tiers until it is closed."""

    def __init__(self, pieces: list[Piece], end: int) -> None:
        """With all the pieces, the sequence can go on from position `end`."""
        self.pieces, self.end = pieces, end
        self.lost = False
        """Whether a piece turned out to be damaged or cleared, which makes the others useless too."""
        self._taken = 0
        self._latest: list[Piece] = []
        self._fetches: deque[Future[int | Bytes]] = deque()
        for tier, block, _ in pieces:
            tier.pool.acquire(block)

    @property
    def over(self) -> bool:
        return self.lost or self._taken == len(self.pieces)

    def take_arrived(self, limit: int) -> list[Load]:
        """The loads that the next step can make."""
        loads: list[Load] = []
        self._latest = []
        while not self.over:
            unfetched = self.pieces[self._taken + len(self._fetches) : self._taken + _FETCHED_AHEAD]
            self._fetches += (tier.fetch(block) for tier, block, _ in unfetched)
            if len(loads) == limit or not self._fetches[0].done():
                break
            tier, block, target = piece = self.pieces[self._taken]
            fetch = self._fetches.popleft()
            if fetch.exception() or not block.tokens:
                tier.pool.forget(block)
                self.lost = True
                break
            loads.append(Load(tier.kind, fetch.result(), target))
            tier.hits[block.api_key] += 1
            self._latest.append(piece)
            self._taken += 1
        return loads

    def forget_latest(self) -> None:
        """The step that held the latest loads failed. They may be the cause, so they are not tried again."""
        for tier, block, _ in self._latest:
            tier.pool.forget(block)

    def close(self) -> None:
        for fetch in self._fetches:
            fetch.cancel()
        for tier, block, _ in reversed(self.pieces):
            tier.pool.release(block)
