"""Where tensors are, as Python sees it.

The device's tensors are really CPU tensors, because a CPU build of torch can make no others. This layer has them claim
to be on the card, and takes "cuda" out of every call before torch can refuse it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulated_cuda.device import Device, allocation_of, is_pinned
from simulated_cuda.memory import untouched
from simulated_cuda.operators import tensors_in
from simulated_cuda.streams import is_arriving, plain_torch

CUDA = torch.device("cuda", 0)

_CLAIMS = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray
_MERE_QUESTIONS = {"__get__", "__len__", "data_ptr", "dim", "element_size", "numel", "size", "stride"}


class Placement(TorchFunctionMode):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._replacements: dict[Callable[..., Any], Callable[..., Any]] = {
            Tensor.to: self._to,
            Tensor.cpu: lambda tensor: self._to(tensor, "cpu"),
            Tensor.cuda: lambda tensor, non_blocking=False: self._to(tensor, CUDA, non_blocking=non_blocking),
            Tensor.new_tensor: lambda like, data, dtype=None: self._new_tensor(like, data, dtype or like.dtype),
            Tensor.pin_memory: lambda tensor: tensor if is_pinned(tensor) else self._pinned_copy(tensor),
            Tensor.is_pinned: is_pinned,
            Tensor.tolist: self._tolist,
            Tensor.numpy: self._numpy,
            Tensor.__array__: lambda tensor, dtype=None: self._numpy(tensor).__array__(dtype),
            Tensor.__repr__: lambda tensor: repr(self._to(tensor, "cpu")),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _MERE_QUESTIONS:
            return _CLAIMS[func] if func in _CLAIMS and allocation_of(args[0]) else func(*args, **kwargs)
        if func in self._replacements:
            return self._replacements[func](*args, **kwargs)
        if kwargs.get("pin_memory"):
            return self._pinned(func, args, kwargs | {"pin_memory": False})
        if kwargs.get("device") is None:
            on_device = any(map(allocation_of, tensors_in((*args, *kwargs.values()))))
        elif on_device := self._is_cuda(kwargs["device"]):
            kwargs = kwargs | {"device": "cpu"}
        if func in _FROM_DATA and "device" in kwargs:
            return self._to(self._call(func, args, kwargs, on_device=False), CUDA if on_device else kwargs["device"])
        return self._call(func, args, kwargs, on_device=on_device)

    def _call(self, func: Any, args: Any, kwargs: Any, *, on_device: bool) -> Any:
        thread = self._device.thread
        before, thread.makes_on_device = thread.makes_on_device, on_device
        try:
            return func(*args, **kwargs)
        finally:
            thread.makes_on_device = before

    def _is_cuda(self, name: Any) -> bool:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
        if device.type == "cuda" and device.index:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return device.type == "cuda"

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if args and isinstance(other := args[0], Tensor):
            args = CUDA if allocation_of(other) else other.device, other.dtype, *args[1:]
        place, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        is_on_device = bool(allocation_of(tensor))
        on_device = is_on_device if place is None else self._is_cuda(place)
        if on_device == is_on_device:
            options |= {"copy": copy} if on_device else {"copy": copy, "device": place}
            return self._call(Tensor.to, (tensor,), options, on_device=on_device)
        if non_blocking and not on_device:
            target = pinned_empty(tensor.shape, options["dtype"])
        else:
            target = self._call(torch.empty_like, (tensor,), options | {"device": "cpu"}, on_device=on_device)
        return target.copy_(tensor, non_blocking=non_blocking)

    def _new_tensor(self, like: Tensor, data: Any, dtype: torch.dtype) -> Tensor:
        return self._to(torch.tensor(data, dtype=dtype), like.device if not allocation_of(like) else CUDA)

    def _pinned(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        if func in (torch.empty, torch.zeros):
            like = func(*args, **kwargs | {"device": "meta"})
            return pinned_empty(like.shape, like.dtype)
        return self._pinned_copy(func(*args, **kwargs))

    def _pinned_copy(self, tensor: Tensor) -> Tensor:
        if allocation_of(tensor):
            raise self._device.fault("only the host's memory can be pinned")
        return pinned_empty(tensor.shape, tensor.dtype).copy_(tensor)

    def _tolist(self, tensor: Tensor) -> Any:
        if allocation_of(tensor):
            self._device.wait("tolist")
        elif is_arriving(tensor):
            raise self._device.fault("a download is read before the host has waited for it")
        with plain_torch():
            return tensor.tolist()

    def _numpy(self, tensor: Tensor, *, force: bool = False) -> Any:
        if allocation_of(tensor) and not force:
            raise self._device.fault("a tensor on the device cannot become a numpy array")
        return self._to(tensor, "cpu").numpy(force=force)


def pinned_empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    tensor = untouched(size).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
    tensor.untyped_storage().is_page_locked = True
    return tensor
