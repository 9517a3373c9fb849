"""The host tier's memory, which is taken a slab at a time as the tier fills."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from hotzone.kernels.transfer import on_huge_pages

_SLAB_BYTES = 2**28  # torch rounds a pinned allocation up to a power of two.


class HostSlots:
    """`count` slots, each like `block`. Indexing raises MemoryError or RuntimeError if a slot has no memory."""

    def __init__(self, block: Tensor, count: int) -> None:
        self._per_slab, self._dtype = max(1, _SLAB_BYTES // block.nbytes), block.dtype
        self._shapes = [(min(self._per_slab, count - first), *block.shape) for first in range(0, count, self._per_slab)]
        self._slabs: dict[int, Tensor] = {}

    def __getitem__(self, slot: int) -> Tensor:
        slab, place = divmod(slot, self._per_slab)
        if slab not in self._slabs:
            self._slabs[slab] = self._take(slab)
        return self._slabs[slab][place]

    def _take(self, slab: int) -> Tensor:
        return on_huge_pages(self._shapes[slab], self._dtype)


class PinnedSlots(HostSlots):
    """For a GPU. Pinning a slab takes as long as many steps, so a thread keeps `ahead` of them ready."""

    def __init__(self, block: Tensor, count: int, ahead: int) -> None:
        super().__init__(block, count)
        self._ahead, self._pinner = ahead, ThreadPoolExecutor(1, "hotzone-pin")
        self._pinning: dict[int, Future[Tensor]] = {}
        self._pin(range(ahead))
        wait(self._pinning.values())

    def _pin(self, slabs: range) -> None:
        for slab in slabs:
            if slab < len(self._shapes) and slab not in self._slabs and slab not in self._pinning:
                shape = self._shapes[slab]
                self._pinning[slab] = self._pinner.submit(torch.empty, shape, dtype=self._dtype, pin_memory=True)

    def _take(self, slab: int) -> Tensor:
        """A slab that could not be pinned is tried again when it is next asked for."""
        self._pin(range(slab, slab + 1 + self._ahead))
        if not self._pinning[slab].done():
            raise MemoryError("blocks are being evicted faster than host memory can be pinned for them")
        return self._pinning.pop(slab).result()
