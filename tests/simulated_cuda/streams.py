"""Streams, events and graphs.

Queued work runs as late as CUDA would allow: only when the host, or work that has to run, waits for it. So a missing
wait reads values that are not there yet. With `side_streams_first`, every stream but the default one runs its work at
once instead, and overtakes whatever it forgot to wait for.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from simulated_cuda.cards import KIB

if TYPE_CHECKING:
    from simulated_cuda.device import Device

_NODE_BYTES = 2 * KIB
"""An estimate of the device memory that the driver takes for each operation in a graph."""


class Work(NamedTuple):
    name: str
    """Empty for what the simulation itself has queued."""
    run: Callable[[], object] | None
    seconds: float = 0.0
    site: str = ""
    uploads: Tensor | None = None
    """The host's memory that it reads."""
    downloads: Tensor | None = None
    """The host's memory that it writes."""


@contextmanager
def plain_torch() -> Iterator[None]:
    """In here, the device's tensors are the CPU tensors that they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        yield


def is_arriving(tensor: Tensor) -> bool:
    """Whether a copy to some of this host memory has been queued, and not yet waited for."""
    if not (downloads := getattr(tensor.untyped_storage(), "downloads", None)):
        return False
    downloads[:] = [download for download in downloads if not download[0].is_done]
    first = tensor.data_ptr()
    return any(start < first + tensor.nbytes and first < stop for _, start, stop in downloads)


class Stream:
    def __init__(self, simulated: "Device") -> None:
        self._device, self.cuda_stream = simulated, len(simulated.streams)
        simulated.streams.append(self)
        self.graph: Graph | None = None
        """The one that is capturing this stream's work."""
        self.queued = self.done = self._last_operation = 0
        self.seconds = 0.0
        """The simulated time at which all that is queued will be done."""
        self._queue: deque[Work] = deque()
        self._outer: list[Stream] = []

    def __enter__(self) -> "Stream":
        self._outer.append(self._device.thread.stream)
        self._device.thread.stream = self
        return self

    def __exit__(self, *_: object) -> None:
        self._device.thread.stream = self._outer.pop()

    @property
    def is_computing(self) -> bool:
        """Whether it has an operation that nothing has waited for."""
        return self.done < self._last_operation

    def submit(self, work: Work) -> None:
        if self.graph:
            self.graph.add(work)
            return
        if not self._device.values:  # No order can then be wrong, and a freed block can be wiped at once.
            with plain_torch() if work.run else nullcontext():
                self._run(work)
            work = work._replace(run=None)
        elif work.uploads is not None and not is_arriving(work.uploads):
            work = work._replace(run=partial(self._upload_unchanged, work, _bytes(work.uploads)))
        with self._device.lock:
            self._queue.append(work)
            self.queued += 1
        self.seconds += work.seconds
        if work.name:
            self._last_operation = self.queued
        if (target := work.downloads) is not None:
            arrival = self.record_event(), target.data_ptr(), target.data_ptr() + target.nbytes
            vars(target.untyped_storage()).setdefault("downloads", []).append(arrival)
        if self._device.side_streams_first and self is not self._device.default_stream:
            self.run_until(self.queued)

    def run_until(self, count: int) -> None:
        with self._device.lock, plain_torch():
            while self.queued - len(self._queue) < count:
                self._run(self._queue.popleft())
            self.done = max(self.done, count)

    def _run(self, work: Work) -> None:
        try:
            if work.run:
                work.run()
        except Exception as error:
            if str(error) in self._device.faults:
                raise
            raise self._device.fault(f"{work.name} failed on the device with {error!r}", work.site) from error

    def _upload_unchanged(self, work: Work, expected: bytes) -> None:
        if _bytes(work.uploads) != expected:
            raise self._device.fault("pinned memory was changed before its upload had run", work.site)
        work.run()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event(self._device)
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        if not event.stream:
            return
        if event.stream.graph:
            event.stream.graph.include(self)
        elif self.graph:
            raise self._device.fault("a capture waits for work from outside it")
        else:
            self.seconds = max(self.seconds, event.seconds)
            self.submit(Work("", partial(event.stream.run_until, event.count) if self._device.values else None))

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self, reason: str = "Stream.synchronize") -> None:
        self._device.about_to("wait", reason)
        self.run_until(self.queued)

    def query(self) -> bool:
        return self.record_event().query()


class Event:
    def __init__(self, simulated: "Device", enable_timing: bool = False, **_: bool) -> None:
        self._device, self._is_timed = simulated, enable_timing
        self.stream: Stream | None = None
        self.count, self.seconds = 0, 0.0

    @property
    def is_done(self) -> bool:
        return not self.stream or self.stream.done >= self.count

    def record(self, stream: Stream | None = None) -> None:
        self.stream = stream or self._device.thread.stream
        self.count, self.seconds = self.stream.queued, self.stream.seconds

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self._device.thread.stream).wait_event(self)

    def synchronize(self) -> None:
        if not self.is_done:
            self._device.about_to("wait", "Event.synchronize")
            self.stream.run_until(self.count)

    def query(self) -> bool:
        """The first answer is no, and the work is done by the second."""
        if was_pending := not self.is_done:
            self.stream.run_until(self.count)
        return not was_pending

    def elapsed_time(self, end: "Event") -> float:
        if not all(event._is_timed and event.stream and event.is_done for event in (self, end)):
            raise self._device.fault("elapsed_time needs two timing events that have both happened")
        return 1000 * (end.seconds - self.seconds)


class Graph:
    """It replays on the very addresses that it captured, whatever has become of their tensors."""

    def __init__(self, simulated: "Device") -> None:
        self._device, self._pool = simulated, object()
        self._work: list[Work] = []
        self._seconds, self._nodes = 0.0, 0
        self._capturing, self._holdings = ExitStack(), ExitStack()

    def __del__(self) -> None:
        self.reset()

    def pool(self) -> object:
        return self._pool

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        device = self._device
        if device.thread.stream is device.default_stream:
            raise device.fault("the default stream cannot be captured")
        self._pool = pool or self._pool
        device.memory.kept.append(self._pool)
        self._holdings.callback(device.memory.kept.remove, self._pool)
        device.take_back()
        self._capturing.enter_context(device.forbidding("wait", "compile", when="during a capture"))
        self.include(device.thread.stream)

    def capture_end(self) -> None:
        self._device.take_back()
        self._capturing.close()

    def include(self, stream: Stream) -> None:
        stream.graph = self
        self._capturing.callback(setattr, stream, "graph", None)

    def add(self, work: Work) -> None:
        if work.name:
            self._device.memory.outside += _NODE_BYTES
            self._seconds += work.seconds
            self._nodes += 1
        if work.run:
            self._work.append(work._replace(seconds=0.0))

    def replay(self) -> None:
        device = self._device
        with device.lock, plain_torch():
            device.submit("graph", None, ())
            device.thread.stream.seconds += self._seconds
            for work in self._work:
                device.thread.stream.submit(work)

    def reset(self) -> None:
        self._device.memory.outside -= _NODE_BYTES * self._nodes
        self._work, self._seconds, self._nodes = [], 0.0, 0
        self._holdings.close()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
