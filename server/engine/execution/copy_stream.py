"""Copies between a GPU's pools and host memory that run beside the forward pass, and never make the host wait."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from hotzone.kernels.spans import LayerKind

_STAGING_SHARE = 1 / 256
"""Of the card's memory."""
_MOST_STAGED_BLOCKS = 128
"""Of one kind. A step seldom offloads more."""


def staging_bytes(block_bytes: Mapping[LayerKind, int], device: torch.device) -> int:
    """The most device memory that a `CopyStream` holds, for pools whose blocks have these sizes."""
    return sum(size * _staged_blocks(size, len(block_bytes), device) for size in block_bytes.values())


def _staged_blocks(block_bytes: int, kinds: int, device: torch.device) -> int:
    room = int(_STAGING_SHARE * torch.cuda.get_device_properties(device).total_memory) // kinds
    return max(1, min(_MOST_STAGED_BLOCKS, room // block_bytes))


@dataclass
class Staging:
    """Device memory for one block in one piece. In a pool, a block is scattered over the layers."""

    states: Tensor
    last_use: torch.cuda.Event | None = None
    """The end of the latest offload from it."""


class CopyStream:
    """A stream beside the compute stream, which alone reads and writes host memory.

    It does so in order, so a host slot can be offloaded to, loaded from and reused with no more care. The two streams
    wait for each other in four places:

    - An offload waits for the compute stream to gather its block into staging. The block may then be overwritten.
    - The gathering waits for that staging's last copy, which holds a step up only if it offloads many blocks.
    - Loads wait for all the work queued before them, which may still use their targets.
    - The next step waits for those loads, in `await_loads`.
    """

    def __init__(self, pools: Mapping[LayerKind, Tensor]) -> None:
        self._pools, self._device = pools, next(iter(pools.values())).device
        self._stream = torch.cuda.Stream(self._device)
        self._staging: dict[LayerKind, Iterator[Staging]] = {}
        self._is_loading = False
        self._timed: tuple[torch.cuda.Event, torch.cuda.Event, int] | None = None
        self.seconds_per_load = 0.0
        """Of the latest loads that are known to have finished."""

    def _next_staging(self, kind: LayerKind) -> Staging:
        if kind not in self._staging:
            block = self._pools[kind][:, 0]
            buffers = block.new_empty(_staged_blocks(block.nbytes, len(self._pools), self._device), *block.shape)
            for tensor in (buffers, self._pools[kind]):  # If freed, neither may be reused while a copy is running.
                tensor.record_stream(self._stream)
            self._staging[kind] = cycle([Staging(states) for states in buffers])
        return next(self._staging[kind])

    def gather(self, kind: LayerKind, block: Tensor) -> Staging:
        """Copy a block of a pool into staging, on the compute stream. `offload` must follow."""
        staging = self._next_staging(kind)
        if staging.last_use:
            torch.cuda.current_stream().wait_event(staging.last_use)
        staging.states.copy_(block)
        return staging

    def offload(self, staging: Staging, host: Tensor) -> torch.cuda.Event:
        """`host` is pinned. Returns the event of the block's arrival there."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            host.copy_(staging.states, non_blocking=True)
            staging.last_use = torch.cuda.Event(blocking=True)  # A thread that waits for it sleeps.
            staging.last_use.record()
        return staging.last_use

    def load(self, loads: Iterable[tuple[LayerKind, Tensor, Tensor]]) -> None:
        """Each is a kind, a block in pinned memory, and its target in the pool."""
        staged = [(host, self._next_staging(kind).states, target) for kind, host, target in loads]
        if self._timed and self._timed[1].query():
            start, end, count = self._timed
            self.seconds_per_load, self._timed = start.elapsed_time(end) / 1000 / count, None
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._stream.wait_stream(torch.cuda.current_stream())
        self._is_loading = True
        with torch.cuda.stream(self._stream):
            start.record()
            for host, states, target in staged:
                target.copy_(states.copy_(host, non_blocking=True))
            end.record()
        self._timed = self._timed or (start, end, len(staged))

    def await_loads(self) -> None:
        """The compute stream's later work may use the blocks that were loaded, and the staging that they went by."""
        if self._is_loading:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._is_loading = False
