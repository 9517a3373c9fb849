"""Starts and ends a simulation, and stands in for `torch.cuda` meanwhile."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from hotzone.kernels import nvidia
from hotzone.kernels.gpu import choice
from simulated_cuda.cards import MIB, Card
from simulated_cuda.device import Device, Fault, allocation_of
from simulated_cuda.launches import simulated_triton
from simulated_cuda.operators import Operators
from simulated_cuda.placement import Placement
from simulated_cuda.rules import engine_rules
from simulated_cuda.streams import Event, Graph, Stream


@contextmanager
def simulate(
    card: Card, *, values: bool, side_streams_first: bool = False, cache_home: Path | None = None
) -> Iterator[Device]:
    """It covers this thread, and those that are started inside it. Its faults are raised together when it ends.

    Simulations with the same `cache_home` are starts on one machine, which remember their choices of kernels.
    """
    device = Device(card, values=values, side_streams_first=side_streams_first)
    run_thread = threading.Thread.run

    def run_simulated(thread: threading.Thread) -> None:
        with Placement(device), Operators(device):
            run_thread(thread)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **_card_functions(card)))
        stack.enter_context(patch.multiple(torch.cuda, **_memory_functions(device)))
        stack.enter_context(patch.multiple(torch.cuda, **_stream_functions(device)))
        stack.enter_context(patch.object(torch.accelerator, "synchronize", torch.cuda.synchronize))
        stack.enter_context(patch.object(torch.version, "cuda", "13.0"))
        stack.enter_context(patch.object(torch, "Generator", _AnyGenerator))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", _record_stream))
        stack.enter_context(patch.object(torch.UntypedStorage, "resize_", _resize))
        stack.enter_context(_fresh_machine(cache_home))
        stack.enter_context(patch.object(threading.Thread, "run", run_simulated))
        for part in simulated_triton(device), engine_rules(device), Placement(device), Operators(device):
            stack.enter_context(part)
        try:
            yield device
            torch.cuda.synchronize()
        finally:
            # Whatever else has gone wrong is most likely a consequence.
            if device.faults:
                raise Fault("\n".join(dict.fromkeys(device.faults)))


@contextmanager
def _fresh_machine(cache_home: Path | None) -> Iterator[None]:
    choice.capture_stream.cache_clear()
    with (
        TemporaryDirectory() as empty,
        patch.dict("os.environ", XDG_CACHE_HOME=str(cache_home or empty)),
        patch.object(nvidia, "_triton_cannot_build", _always(None)),
        patch.object(choice, "_TIMED_RUNS", 2),  # Every run takes the same simulated time.
    ):
        yield


class _AnyGenerator(torch.Generator):
    def __new__(cls, device: object = None) -> "_AnyGenerator":
        return super().__new__(cls)


def _record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    allocation_of(tensor).other_streams.append(stream)


def _resize(storage: torch.UntypedStorage, size: int) -> object:
    """The device's memory can be given back in this way, but not resized."""
    if size or not vars(storage).pop("allocation", None):
        return torch._C.StorageBase.resize_(storage, size)
    return storage


def _always(answer: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _card_functions(card: Card) -> dict[str, Any]:
    properties = SimpleNamespace(
        name=f"simulated {card.name}",
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.multiprocessors,
        shared_memory_per_block_optin=card.shared_memory,
        total_memory=card.memory,
        L2_cache_size=4 * MIB,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "init": None,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "is_bf16_supported": card.capability >= (8, 0),
        "get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        "get_device_name": properties.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
    }
    return {name: _always(answer) for name, answer in answers.items()}


def _memory_functions(device: Device) -> dict[str, Any]:
    memory = device.memory

    def settled(function: Callable[[], object]) -> Callable[..., Any]:
        def call(_: object = None) -> object:
            with device.lock, torch._C.DisableTorchFunction():
                device.take_back()
                return function()

        return call

    def statistics() -> dict[str, int]:
        return {
            "requested_bytes.all.current": memory.requested,
            "allocated_bytes.all.current": memory.allocated,
            "allocated_bytes.all.peak": memory.peak_allocated,
            "reserved_bytes.all.current": memory.reserved,
            "reserved_bytes.all.peak": memory.peak_reserved,
        }

    def empty_cache() -> None:
        torch.cuda.synchronize()  # So does cudaFree.
        device.take_back()
        memory.release()

    functions = {
        "mem_get_info": lambda: (memory.available, device.card.memory),
        "memory_allocated": lambda: memory.allocated,
        "memory_reserved": lambda: memory.reserved,
        "max_memory_allocated": lambda: memory.peak_allocated,
        "max_memory_reserved": lambda: memory.peak_reserved,
        "memory_stats": statistics,
        "reset_peak_memory_stats": memory.reset_peaks,
        "empty_cache": empty_cache,
    }
    return {name: settled(function) for name, function in functions.items()}


def _stream_functions(device: Device) -> dict[str, Any]:
    capture_stream = cache(partial(Stream, device))

    def synchronize(_: object = None) -> None:
        for stream in device.streams:
            stream.synchronize("synchronize")

    @contextmanager
    def graph(graph: Graph, pool: object = None, stream: Stream | None = None, **options: str) -> Iterator[None]:
        torch.cuda.empty_cache()
        with stream or capture_stream():
            graph.capture_begin(pool, **options)
            try:
                yield
            finally:
                graph.capture_end()

    def of_device(kind: type) -> type:
        """A class, because annotations name it. Every argument of a stream is one that makes no difference here."""

        def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
            kind.__init__(self, device, *args if kind is Event else (), **kwargs if kind is Event else {})

        return type(kind.__name__, (kind,), {"__init__": initialise})

    return {
        "Stream": of_device(Stream),
        "Event": of_device(Event),
        "CUDAGraph": of_device(Graph),
        "graph": graph,
        "graph_pool_handle": object,
        "MemPool": lambda: SimpleNamespace(id=object()),
        "use_mem_pool": _always(nullcontext()),
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": lambda _=None: device.thread.stream,
        "default_stream": _always(device.default_stream),
        "is_current_stream_capturing": lambda: bool(device.thread.stream.graph),
        "synchronize": synchronize,
        "get_sync_debug_mode": lambda: 2 * device.raises_at_waits,
        "set_sync_debug_mode": lambda mode: setattr(device, "raises_at_waits", mode in ("error", 2)),
    }
