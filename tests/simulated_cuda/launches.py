"""What Triton does with kernels. It decides as usual when one has to be compiled, but nothing is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from types import MethodType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from simulated_cuda.cards import MIB
from simulated_cuda.device import Device, Fault, allocation_of, is_pinned
from simulated_cuda.operators import tensors_in

_LARGEST_GRID = 2**31 - 1, 65535, 65535
_MEMORY_ACCESSES = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}
"""The interpreter's methods, with the places of the pointers and of the mask among their arguments."""


class _Driver:
    """What Triton asks of CUDA."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def get_current_device(self) -> object:
        """Triton keeps its compiled kernels by device, so each simulation starts with none."""
        return self

    def get_current_stream(self, _: object = None) -> int:
        return self._device.thread.stream.cuda_stream

    def get_current_target(self) -> GPUTarget:
        major, minor = self._device.card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_empty_cache_for_benchmark(self) -> Tensor:
        return torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")

    def clear_cache(self, cache: Tensor) -> None:
        cache.zero_()


class _Binary:
    """It stands for a compiled kernel."""

    function = packed_metadata = n_regs = n_spills = 0
    metadata = SimpleNamespace(shared=0)

    def __init__(self, device: Device, kernel: JITFunction) -> None:
        self._device, self._kernel, self.name = device, kernel, kernel.fn.__name__

    def launch_metadata(self, *_: object) -> None:
        return None

    def run(self, *launch: Any) -> None:
        grid, arguments, device = launch[:3], launch[9:], self._device
        with device.lock, torch._C.DisableTorchFunction():
            tensors = list(tensors_in(arguments))
            if not all(allocation_of(tensor) or is_pinned(tensor) for tensor in tensors):
                raise device.fault(f"{self.name} has a tensor on the host")
            if any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=True)):
                raise device.fault(f"{self.name} has the grid {grid}, which CUDA refuses")
            if all(grid):
                device.submit(self.name, self._interpretation(grid, arguments) if device.values else None, tensors)

    def _interpretation(self, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> Any:
        """It has the tensors' addresses, and does not keep them alive."""
        pairs = zip(self._kernel.params, arguments, strict=True)
        converted = [one if parameter.is_constexpr else interpreter._implicit_cvt(one) for parameter, one in pairs]
        storages = [tensor.untyped_storage() for tensor in tensors_in(arguments)]
        extents = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        segments = [allocation.block.segment for allocation in map(allocation_of, tensors_in(arguments)) if allocation]
        return partial(_interpret, self._kernel.fn, grid, converted, extents, segments)


@contextmanager
def simulated_triton(device: Device) -> Iterator[None]:
    def compile_nothing(kernel: JITFunction, key: str, signature: Any, driver: object, *_: object) -> _Binary:
        with suppress(Fault):  # It is noted, and the run can go on to find others.
            device.about_to("compile", f"{kernel.fn.__name__}, with the key {key},")
        device.compiled.append(kernel.fn.__name__)
        binary = kernel.device_caches[driver][0][key] = _Binary(device, kernel)
        return binary

    def run_as_compiled(kernel: interpreter.InterpretedFunction, *args: Any, **kwargs: Any) -> _Binary:
        return _compilable(kernel).run(*args, **kwargs)

    with (
        patch.object(triton.runtime.driver, "_active", _Driver(device)),
        patch.object(JITFunction, "_do_compile", compile_nothing),
        # A kernel whose module is first imported under the next line is an InterpretedFunction from then on.
        patch.dict("os.environ", TRITON_INTERPRET=str(int(device.values))),
        patch.object(interpreter.InterpretedFunction, "run", run_as_compiled),
    ):
        yield


@cache
def _compilable(kernel: interpreter.InterpretedFunction) -> JITFunction:
    return JITFunction(kernel.fn, **kernel.kwargs)


@cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _interpret(function: Any, grid: tuple[int, ...], arguments: list[Any], extents: Any, _mapped: object) -> None:
    """Triton's own executor prepares the language anew for every call inside a kernel, which takes most of its time."""
    builder = interpreter.interpreter_builder
    with ExitStack() as stack, np.errstate(all="ignore"):
        stack.callback(interpreter._patch_lang(_BOTH_LANGUAGE_MODULES).restore)
        stack.enter_context(patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)))
        stack.enter_context(patch.object(interpreter, "_get_np_dtype", _numpy_dtype))
        # Triton 3.6 converts a loop's bounds in a way that numpy now refuses.
        stack.enter_context(patch.object(tl.tensor, "__index__", lambda bound: bound.handle.data.item()))
        for kind in JITFunction, interpreter.InterpretedFunction:
            stack.enter_context(patch.object(kind, "__call__", _call_inside_kernel))
            stack.enter_context(patch.object(kind, "__get__", _bound, create=True))
        for name, places in _MEMORY_ACCESSES.items():
            stack.enter_context(patch.object(builder, name, partial(_checked, getattr(builder, name), places, extents)))
        builder.set_grid_dim(*grid)
        for program in np.ndindex(grid):
            builder.set_grid_idx(*program)
            _rewritten(function)(*arguments)


_BOTH_LANGUAGE_MODULES = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


def _numpy_dtype(kind: Any, known: dict[str, Any] = {}, find: Any = interpreter._get_np_dtype) -> Any:  # noqa: B006
    name = kind.scalar.name
    return known.get(name) or known.setdefault(name, find(kind))


def _call_inside_kernel(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(kernel.fn)(*args, **kwargs)


def _bound(kernel: Any, instance: object, owner: object = None) -> Any:
    """Some kernels are methods of Triton's tensors."""
    return kernel if instance is None else MethodType(kernel, instance)


def _checked(access: Any, places: tuple[int, int], extents: list[tuple[int, int]], *args: Any, **kwargs: Any) -> Any:
    pointers, mask = (args[place].data for place in places)
    addresses = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)]
    if addresses.size:
        lowest, highest = int(addresses.min()), int(addresses.max())
        if not any(start <= lowest and highest < stop for start, stop in extents):
            raise IndexError("an access outside the kernel's tensors")
    return access(*args, **kwargs)
