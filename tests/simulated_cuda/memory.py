"""Device memory, handed out as torch's caching allocator does, so that rounding and fragmentation count too.

It is real address space, whose pages cost nothing until they are written. A freed block is soon handed out again, so
whatever still points to it reads another tensor's values, as it would on a card.
"""

import mmap
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from simulated_cuda.cards import MIB

_MAP_NORESERVE = 0x4000
_ALIGNMENT = 512
_SMALL = MIB
"""Blocks up to this size have segments of their own."""


def untouched(size: int) -> Tensor:
    """Bytes of host memory that read as zero. There may be more of them than the machine has."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class Segment:
    """What one call of cudaMalloc gives."""

    _numbers = count()

    def __init__(self, size: int, owner: Hashable, *, small: bool) -> None:
        self.number, self.size, self.owner, self.small = next(self._numbers), size, owner, small
        self.bytes = untouched(size)
        self.address = self.bytes.data_ptr()
        self.free_by_start: dict[int, Block] = {}
        self.free_by_stop: dict[int, Block] = {}


class Block(NamedTuple):
    """A part of a segment. Blocks are ordered so that the first that is large enough is the best fit."""

    size: int
    segment_number: int
    start: int
    segment: Segment

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def address(self) -> int:
        return self.segment.address + self.start

    @property
    def bytes(self) -> Tensor:
        return self.segment.bytes[self.start : self.stop]


class Allocator:
    """Each segment has an owner, a stream or a pool of graphs, and its blocks are given to no other."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.requested = self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.outside = 0
        """Bytes that the driver has taken for graphs, of which torch knows nothing."""
        self.kept: list[Hashable] = []
        """The pools of the graphs that are alive, once for each graph. Their segments are never released."""
        self._free: dict[tuple[Hashable, bool], list[Block]] = defaultdict(list)

    @property
    def available(self) -> int:
        return self.capacity - self.reserved - self.outside

    def allocate(self, requested: int, owner: Hashable, *, may_release: bool = True) -> Block:
        size = _rounded_up(max(1, requested), _ALIGNMENT)
        free = self._free[owner, size <= _SMALL]
        place = bisect_left(free, (size,))
        block = self._unlist(free[place]) if place < len(free) else self._reserve(size, owner, may_release)
        if block.size - size >= (_ALIGNMENT if block.segment.small else _SMALL + 1):
            self._list(Block(block.size - size, block.segment_number, block.start + size, block.segment))
            block = Block(size, *block[1:])
        self.requested += requested
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def free(self, block: Block, requested: int) -> None:
        self.requested -= requested
        self.allocated -= block.size
        segment, start, stop = block.segment, block.start, block.stop
        if before := segment.free_by_stop.get(start):
            start = self._unlist(before).start
        if after := segment.free_by_start.get(stop):
            stop = self._unlist(after).stop
        self._list(Block(stop - start, segment.number, start, segment))

    def release(self) -> None:
        """Give the driver back the segments that are wholly free."""
        for block in [block for free in self._free.values() for block in free]:
            if block.size == block.segment.size and block.segment.owner not in self.kept:
                self.reserved -= self._unlist(block).size

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _reserve(self, needed: int, owner: Hashable, may_release: bool) -> Block:
        size = 2 * MIB if needed <= _SMALL else 20 * MIB if needed < 10 * MIB else _rounded_up(needed, 2 * MIB)
        if size > self.available and may_release:
            self.release()
        if size > self.available:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size // MIB} MiB, with {self.available // MIB} MiB free and "
                f"{(self.reserved - self.allocated) // MIB} MiB reserved but unallocated"
            )
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        segment = Segment(size, owner, small=needed <= _SMALL)
        return Block(size, segment.number, 0, segment)

    def _list(self, block: Block) -> None:
        segment = block.segment
        insort(self._free[segment.owner, segment.small], block)
        segment.free_by_start[block.start] = segment.free_by_stop[block.stop] = block

    def _unlist(self, block: Block) -> Block:
        segment = block.segment
        free = self._free[segment.owner, segment.small]
        del free[bisect_left(free, block)], segment.free_by_start[block.start], segment.free_by_stop[block.stop]
        return block


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
