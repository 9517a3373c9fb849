"""Carries out a step's transfers. With a GPU they are only queued, and those of the tiers on a stream of their own."""

import logging
import time
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.transfers import Bytes, Copy, Load, Offload, Offloaded, PendingBytes
from hotzone.server.engine.execution.copy_stream import CopyStream
from hotzone.server.engine.execution.host_slots import HostSlots, PinnedSlots

log = logging.getLogger("hotzone")

_SLABS_PINNED_AHEAD = 8
"""Over all kinds of layer. That is more than one step of a long prompt evicts."""


class BlockMover:
    """Every step must call `offload`, `copy` and `load`, in that order, even with nothing to move."""

    def __init__(
        self, pools: Mapping[LayerKind, Tensor], kernels: Kernels, host_slots: Mapping[LayerKind, int]
    ) -> None:
        """Each pool is `[layers, blocks, ...]`."""
        self._pools, self._kernels = pools, kernels
        self._stream = CopyStream(pools) if kernels.device.type == "cuda" else None
        self._host = {
            kind: PinnedSlots(pools[kind][:, 0], count, _SLABS_PINNED_AHEAD // len(host_slots))
            if self._stream
            else HostSlots(pools[kind][:, 0], count)
            for kind, count in host_slots.items()
        }
        self._has_complained = False

    def offload(self, offloads: Sequence[Offload]) -> Offloaded:
        """One that fails costs only a later miss, so the step goes on without it."""
        if self._stream:
            self._stream.await_loads()
        done: dict[Offload, PendingBytes | None] = {}
        for offload in offloads:
            try:
                done[offload] = self._queue_offload(offload, self._stream) if self._stream else self._offload(offload)
            except (MemoryError, RuntimeError) as error:
                if not self._has_complained:
                    log.warning("Cannot copy a block to a lower tier: %s", error)
                self._has_complained = True
        return done

    def _offload(self, offload: Offload) -> PendingBytes | None:
        states = self._pools[offload.kind][:, offload.source]
        if offload.host_slot is not None:
            self._host[offload.kind][offload.host_slot].copy_(states)
            return None
        states = states.to("cpu", copy=True).contiguous()
        self._erase_unused(states, offload)
        return lambda: _as_bytes(states)

    def _queue_offload(self, offload: Offload, stream: CopyStream) -> PendingBytes | None:
        states = self._pools[offload.kind][:, offload.source]
        if offload.host_slot is not None:
            host = self._host[offload.kind][offload.host_slot]
            stream.offload(stream.gather(offload.kind, states), host)
            return None
        host = torch.empty(states.shape, dtype=states.dtype, pin_memory=True)
        staging = stream.gather(offload.kind, states)
        self._erase_unused(staging.states, offload)
        arrival = stream.offload(staging, host)

        def when_arrived() -> Bytes:
            arrival.synchronize()
            return _as_bytes(host)

        return when_arrived

    def _erase_unused(self, states: Tensor, offload: Offload) -> None:
        if offload.kind is not LayerKind.RECURRENT:
            self._kernels.erase_after(states, offload.tokens)

    def copy(self, copies: Sequence[Copy]) -> None:
        """One at a time, because gathering a block for each of many choices would take gigabytes beside the pools."""
        for kind, source, target in copies:
            self._pools[kind][:, target].copy_(self._pools[kind][:, source])

    def load(self, loads: Sequence[Load]) -> float:
        """Returns the seconds that a load takes. On a GPU, that is known only of earlier ones."""
        if not loads:
            return 0.0
        started = time.perf_counter()
        moves = [(load.kind, self._source(load), self._pools[load.kind][:, load.target]) for load in loads]
        if self._stream:
            self._stream.load(moves)
            return self._stream.seconds_per_load
        for _, source, target in moves:
            target.copy_(source)
        return (time.perf_counter() - started) / len(loads)

    def _source(self, load: Load) -> Tensor:
        if isinstance(load.source, int):
            return self._host[load.kind][load.source]
        block = self._pools[load.kind][:, 0]
        source = torch.from_numpy(load.source).view(block.dtype).view(block.shape)
        return source.pin_memory() if self._stream else source  # A copy from pageable memory makes the host wait.


def _as_bytes(states: Tensor) -> Bytes:
    return states.view(-1).view(torch.uint8).numpy()
