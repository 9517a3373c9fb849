"""The state of one simulation: what is in the device's memory, what has been asked of it, and what went wrong."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor

from simulated_cuda.cards import MIB, Card
from simulated_cuda.memory import Allocator, Block
from simulated_cuda.streams import Event, Stream, Work, plain_torch

Restricted = Literal["wait", "compile", "run out of memory"]

_LAUNCH_SECONDS = 3e-6
_DISTINCT_STREAMS = 32
"""torch hands out so many in turn."""
_POISON = 0x7FFF
"""Repeated, it is NaN in every kind of float, and far out of range as an index."""
_MOST_POISONED = 64 * MIB
_NOT_THE_PROGRAM = (
    *(str(Path(file).parent) for file in (torch.__file__, triton.__file__)),
    *(str(file) for file in Path(__file__).parent.glob("*.py") if file.stem != "workload"),
    sys.modules["contextlib"].__file__,
)


class Fault(RuntimeError):
    """Something that would fail on a card, give a wrong answer there, or break one of the engine's rules."""


class Step(NamedTuple):
    """One of an engine's steps, as the device saw it."""

    plan: Any
    operations: list[str]
    """Those that were queued from its launch until the next step's."""
    overlapped: bool
    """Whether it was launched before the host had waited for the step before."""


class Allocation:
    """It hangs on a tensor's storage, which marks that as the device's, and gives the block back when that dies."""

    def __init__(self, block: Block, requested: int, stream: Stream, dead: deque) -> None:
        self.block, self.requested, self.stream, self._dead = block, requested, stream, dead
        self.other_streams: list[Stream] = []
        """Those named to `Tensor.record_stream`."""
        self.is_written = False

    def __del__(self) -> None:
        # This can run in the middle of anything, so the device takes the block back later.
        events = [stream.record_event() for stream in self.other_streams]
        self._dead.append(_Freed(self.block, self.requested, self.stream, events, self.is_written))


class _Freed(NamedTuple):
    block: Block
    requested: int
    stream: Stream
    awaited: list[Event]
    is_written: bool


class _Thread(threading.local):
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.restrictions: dict[Restricted, str] = {}
        self.makes_on_device = False
        """Whether the torch function that is being called puts its new tensors on the device."""


def allocation_of(tensor: Tensor) -> Allocation | None:
    """None for a tensor on the host."""
    return getattr(tensor.untyped_storage(), "allocation", None)


def is_pinned(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


def pointer_to(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it allocated. Queued work and graphs hold no more than this on a card."""
    if not (allocation := allocation_of(tensor)):
        return tensor
    block = allocation.block
    offset = block.start // tensor.element_size() + tensor.storage_offset()
    return block.segment.bytes.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)


def call_site() -> str:
    """The line of the program under test that is running."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
        frame = frame.f_back
    return f"{_within_the_repository(frame.f_code.co_filename)}:{frame.f_lineno}"


@cache
def _within_the_repository(file: str) -> str:
    """The same name whether the sources are installed or reached through the links in `build`."""
    return str(Path(file).resolve()).removeprefix(f"{Path(__file__).resolve().parents[2]}/")


class Device:
    def __init__(self, card: Card, *, values: bool, side_streams_first: bool) -> None:
        self.card, self.values, self.side_streams_first = card, values, side_streams_first
        self.memory = Allocator(card.memory - card.context)
        self.lock = threading.RLock()
        self.streams: list[Stream] = []
        self.default_stream = Stream(self)
        self.thread = _Thread(self.default_stream)
        self.operations: list[str] = []
        """The name of each kernel, copy and graph that has been queued."""
        self.compiled: list[str] = []
        """The name of a Triton kernel, for each time that it would have been compiled."""
        self.steps: list[Step] = []
        self.faults: list[str] = []
        self.raises_at_waits = False
        """What `torch.cuda.set_sync_debug_mode` sets."""
        self._dead: deque[_Freed] = deque()
        self._blas_workspaces: dict[int, Tensor] = {}

    def fault(self, message: str, site: str | None = None) -> Fault:
        """It is noted too, because the engine catches what a step raises."""
        self.faults.append(f"{message}, at {site or call_site()}")
        return Fault(self.faults[-1])

    @contextmanager
    def forbidding(self, *actions: Restricted, when: str) -> Iterator[None]:
        before = self.thread.restrictions
        self.thread.restrictions = before | dict.fromkeys(actions, when)
        try:
            yield
        finally:
            self.thread.restrictions = before

    def about_to(self, action: Restricted, subject: str) -> None:
        if when := self.thread.restrictions.get(action):
            raise self.fault(f"{subject} must not {action} {when}")

    def wait(self, reason: str) -> None:
        """The host waits for the current stream."""
        if self.raises_at_waits:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.thread.stream.synchronize(reason)

    def submit(self, name: str, run: Callable[[], object] | None, tensors: Sequence[Tensor], **host: Tensor) -> None:
        """Queue an operation on the current stream. It takes as long as reading its tensors does."""
        self.take_back()
        seconds = _LAUNCH_SECONDS + sum(tensor.nbytes for tensor in tensors) / self.card.bandwidth
        if not self.thread.stream.graph:
            self.operations.append(name)
        self.thread.stream.submit(Work(name, run, seconds, call_site() if run else "", **host))

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.take_back()
        cells = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
        size, stream = cells * dtype.itemsize, self.thread.stream
        try:
            owner = stream.graph.pool() if stream.graph else stream
            block = self.memory.allocate(size, owner, may_release=not stream.graph)
        except torch.OutOfMemoryError as error:
            self.about_to("run out of memory", f"{error}, but a step")
            raise
        storage = torch._C._construct_storage_from_data_pointer(block.address, torch.device("cpu"), size)
        storage.allocation = Allocation(block, size, stream, self._dead)
        self._poison(block, stream)
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    def prepare_blas(self) -> None:
        """cuBLAS gets a workspace for each stream that it runs on, and keeps it."""
        number = self.thread.stream.cuda_stream % _DISTINCT_STREAMS
        if number not in self._blas_workspaces:
            self._blas_workspaces[number] = self.empty([self.card.blas_workspace], [1], torch.uint8)

    def take_back(self) -> None:
        """Free the blocks of dead tensors. Their own stream may write to them at once, so it does."""
        for _ in range(len(self._dead)):
            freed = self._dead.popleft()
            if not all(event.is_done for event in freed.awaited):
                self._dead.append(freed)
                continue
            self.memory.free(freed.block, freed.requested)
            is_of_graphs = freed.block.segment.owner is not freed.stream
            if is_of_graphs == bool(freed.stream.graph):
                self._poison(freed.block, freed.stream)
            if freed.is_written and not self.values:
                with plain_torch():
                    freed.block.bytes.zero_()

    def _poison(self, block: Block, stream: Stream) -> None:
        if self.values and block.size <= _MOST_POISONED:
            stream.submit(Work("", partial(_fill_with_poison, block.segment.bytes, block.start, block.stop)))


def _fill_with_poison(segment: Tensor, start: int, stop: int) -> None:
    segment[start:stop].view(torch.int16).fill_(_POISON)
