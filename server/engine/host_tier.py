"""Evicted blocks in host memory. With a GPU it is pinned, and copies are queued like any other work."""

import time
from concurrent.futures import Future

import torch
from torch import Tensor

from hotzone.kernels.transfer import on_huge_pages
from hotzone.server.cache.block_pool import Block
from hotzone.server.cache.tiers.tier import Arrival, Tier

_SLAB_BYTES = 2**28  # torch rounds a pinned allocation up to a power of two


class HostTier(Tier):
    name = "host"

    def __init__(self, pool: Tensor, size: int) -> None:
        self._pool, self._per_slab = pool, max(1, _SLAB_BYTES // pool[:, 0].nbytes)
        self._slabs: dict[int, Tensor] = {}
        super().__init__(size // pool[:, 0].nbytes)

    def _memory(self, block: Block) -> Tensor:
        """Slabs are taken as they are first needed."""
        slab, place = divmod(block.number, self._per_slab)
        if slab not in self._slabs:
            shape = min(self._per_slab, self.pool.size - slab * self._per_slab), *self._pool[:, 0].shape
            pinned = self._pool.is_cuda
            dtype = self._pool.dtype
            self._slabs[slab] = (
                torch.empty(shape, dtype=dtype, pin_memory=True) if pinned else on_huge_pages(shape, dtype)
            )
        return self._slabs[slab][place]

    def store(self, source: int, block: Block) -> None:
        self._memory(block).copy_(self._pool[:, source], non_blocking=True)

    def fetch(self, block: Block) -> Future[Arrival]:
        def arrive(target: int) -> None:
            started = time.perf_counter()
            self._pool[:, target].copy_(self._memory(block), non_blocking=True)
            self.timed(time.perf_counter() - started)

        done: Future[Arrival] = Future()
        done.set_result(arrive)
        return done
