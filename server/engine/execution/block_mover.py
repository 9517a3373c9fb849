"""Carries out a step's transfers, and holds the host tier's memory. With a GPU, copies are queued like other work."""

import logging
import time
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import LayerKind
from hotzone.kernels.transfer import on_huge_pages, upload
from hotzone.server.cache.transfers import Bytes, Copy, Load, Offload, Offloaded

log = logging.getLogger("hotzone")

_SLAB_BYTES = 2**28  # torch rounds a pinned allocation up to a power of two.


class BlockMover:
    def __init__(
        self, pools: Mapping[LayerKind, Tensor], kernels: Kernels, host_slots: Mapping[LayerKind, int]
    ) -> None:
        """Each pool is `[layers, blocks, ...]`."""
        self._pools, self._kernels, self._host_slots = pools, kernels, host_slots
        self._slabs: dict[tuple[LayerKind, int], Tensor] = {}
        self._has_complained = False

    def offload(self, offloads: Sequence[Offload]) -> Offloaded:
        """One that fails costs only a later miss, so the step goes on without it."""
        done: dict[Offload, Bytes | None] = {}
        for offload in offloads:
            try:
                done[offload] = self._offload(offload)
            except (MemoryError, RuntimeError) as error:
                if not self._has_complained:
                    log.warning("Cannot copy a block to a lower tier: %s", error)
                self._has_complained = True
        return done

    def _offload(self, offload: Offload) -> Bytes | None:
        states = self._pools[offload.kind][:, offload.source]
        if offload.host_slot is not None:
            self._host_memory(offload.kind, offload.host_slot).copy_(states, non_blocking=True)
            return None
        states = states.to("cpu", copy=True).contiguous()
        if offload.kind is not LayerKind.RECURRENT:
            self._kernels.erase_after(states, offload.tokens)
        return states.view(-1).view(torch.uint8).numpy()

    def copy(self, copies: Sequence[Copy]) -> None:
        for kind, pool in self._pools.items():
            if pairs := [(copy.source, copy.target) for copy in copies if copy.kind is kind]:
                sources, targets = upload(pairs, pool.device).T
                pool.index_copy_(1, targets, pool.index_select(1, sources))

    def load(self, loads: Sequence[Load]) -> float:
        """Returns the host's time for each."""
        started = time.perf_counter()
        for kind, source, target in loads:
            states = self._pools[kind][:, target]
            if isinstance(source, int):
                states.copy_(self._host_memory(kind, source), non_blocking=True)
            else:
                states.copy_(torch.from_numpy(source).view(states.dtype).view_as(states))
        return (time.perf_counter() - started) / max(1, len(loads))

    def _host_memory(self, kind: LayerKind, slot: int) -> Tensor:
        """Memory is taken in slabs, each when it is first needed. With a GPU it is pinned."""
        block = self._pools[kind][:, 0]
        per_slab = max(1, _SLAB_BYTES // block.nbytes)
        slab, place = divmod(slot, per_slab)
        if (kind, slab) not in self._slabs:
            shape = min(per_slab, self._host_slots[kind] - slab * per_slab), *block.shape
            self._slabs[kind, slab] = (
                torch.empty(shape, dtype=block.dtype, pin_memory=True)
                if block.is_cuda
                else on_huge_pages(shape, block.dtype)
            )
        return self._slabs[kind, slab][place]
