"""The engine's KV memory as a whole: the device's pool, the tiers below it, and how long blocks are kept."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hotzone.kernels.batch import BLOCK_SIZE, Span
from hotzone.server.cache.chain import Chain
from hotzone.server.cache.coordinator import KVCache
from hotzone.server.cache.full_attention import FullAttentionKeeper
from hotzone.server.cache.pool import BlockPool
from hotzone.server.cache.tiers import Restore, Tier, Tiers
from hotzone.server.engine.generation import Generation
from hotzone.server.engine.runner import Runner
from hotzone.server.engine.scheduler import Scheduler

_MOVED_IN_A_STEP = 4
_RESTORED_IN_A_STEP = 16


class Occupancy(NamedTuple):
    """Of one tier, in blocks."""

    total: int
    in_use: int
    cached: int
    hits: int
    """On the device, prompts of which some part was reused. Below it, blocks that were brought back."""
    evictions: int


class Store:
    def __init__(self, runner: Runner, tiers: Sequence[Tier], ttl: float | None) -> None:
        self.pool = BlockPool(runner.pool.shape[1])
        self.tiers = Tiers(self.pool, tiers, BLOCK_SIZE)
        self.keeper = FullAttentionKeeper(self.pool, BLOCK_SIZE, self.tiers.released)
        self.cache = KVCache([self.keeper], BLOCK_SIZE, runner.model.identity)
        self.ttl = ttl
        self.hits: Counter[str | None] = Counter()
        self._runner = runner
        self._restores: dict[Generation, Restore] = {}

    def cached_tokens(self, chain: Chain) -> int:
        """In any tier."""
        start = self.cache.resumable(chain, len(chain))
        return max([start, *(piece.end for piece in self.tiers.continuation(chain, start, len(chain)))])

    def admitted(self, generation: Generation, seconds_per_token: float) -> None:
        """If lower tiers hold more of its prompt, it waits for that instead of computing it."""
        if pieces := self.tiers.continuation(
            generation.chain, generation.computed, generation.reuse_limit, seconds_per_token
        ):
            self._restores[generation], generation.stalled = Restore(pieces), True

    def transfer(self, scheduler: Scheduler[Generation]) -> bool:
        """The copies that fall between two steps. Returns whether any stalled generation got on."""
        copies = self.keeper.take_copies()
        self.tiers.before_writing([copy.target for copy in copies])
        self._runner.copy_blocks(copies)
        self.tiers.move_some(_MOVED_IN_A_STEP)
        left = _RESTORED_IN_A_STEP
        for generation, restore in list(self._restores.items()):
            running = generation.stalled and not generation.ended
            while running and left and (arrived := restore.next_arrived()):
                (tier, _, end), arrive = arrived
                target = self.keeper.block_numbers(generation.chain)[(end - 1) // BLOCK_SIZE]
                self.tiers.before_writing([target])
                arrive(target)
                tier.hits[generation.chain.scope.api_key] += 1
                scheduler.advance(generation, end - generation.computed, restored=True)
                left -= 1
            if not (running and restore.pieces):
                self.drop_restore(generation)
        return left < _RESTORED_IN_A_STEP

    def drop_restore(self, generation: Generation) -> None:
        if restore := self._restores.pop(generation, None):
            restore.close()
        generation.stalled = False

    def before_writing(self, spans: Iterable[Span]) -> None:
        if self.tiers.busy:
            parts = (
                span.blocks[span.start // BLOCK_SIZE : (span.start + len(span.tokens) - 1) // BLOCK_SIZE + 1]
                for span in spans
            )
            self.tiers.before_writing([number for part in parts for number in part])

    def expire(self) -> None:
        for pool in (self.pool, *(tier.pool for tier in self.tiers.tiers)) if self.ttl else ():
            pool.expire(time.time() - (self.ttl or 0))

    def clear(self, api_key: str | None) -> None:
        self.cache.clear(api_key)
        self.tiers.clear(api_key)

    def settle(self) -> None:
        for tier in self.tiers.tiers:
            tier.settle()

    def save(self) -> None:
        while self.tiers.busy:
            self.tiers.move_some(_RESTORED_IN_A_STEP)
            self.settle()
        self.settle()

    def occupancy(self, running: Iterable[Generation], api_keys: Sequence[str | None] | None) -> dict[str, Occupancy]:
        """Of these keys alone, or of all."""

        def own(counts: Counter[str | None]) -> int:
            return counts.total() if api_keys is None else sum(counts[key] for key in api_keys)

        def cached(pool: BlockPool) -> int:
            return own(Counter(block.scope.api_key for block in pool.blocks if block.scope and not block.users))

        held = {n: one.chain.scope.api_key for one in running for n in self.keeper.block_numbers(one.chain)}
        result = {
            "device": Occupancy(
                len(self.pool.blocks),
                own(Counter(held.values())),
                cached(self.pool),
                own(self.hits),
                own(self.pool.evictions),
            )
        }
        for tier in self.tiers.tiers:
            fetching = Counter(block.scope.api_key for block in tier.pool.blocks if block.scope and block.users)
            result[tier.name] = Occupancy(
                len(tier.pool.blocks), own(fetching), cached(tier.pool), own(tier.hits), own(tier.pool.evictions)
            )
        return result
