"""Host memory, and copies between it and a device that make neither wait for the other."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Host memory, not yet written. numpy asks the system for huge pages, and torch does not."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(size + 64, np.uint8))
    start = -memory.data_ptr() % 64
    return memory[start : start + size].view(dtype).view(shape)


def upload(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return _pinned_for(device, torch.as_tensor(data, dtype=dtype)).to(device, non_blocking=device.type == "cuda")


def upload_into(target: Tensor, data: NDArray[Any]) -> None:
    target.copy_(_pinned_for(target.device, torch.from_numpy(data)), non_blocking=target.is_cuda)


def upload_together(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """In one copy. Each starts at a multiple of 16 bytes, or Triton would compile its kernel again."""
    starts = [0, *accumulate(array.nbytes + 16 - array.nbytes % 16 for array in arrays)]
    places = [slice(start, start + array.nbytes) for start, array in zip(starts, arrays, strict=False)]
    joined = np.empty(starts[-1], np.uint8)
    for place, array in zip(places, arrays, strict=True):
        joined[place] = array.ravel().view(np.uint8)
    copy = upload(joined, device)
    return [
        copy[place].view(getattr(torch, array.dtype.name)).view(array.shape)
        for place, array in zip(places, arrays, strict=True)
    ]


def _pinned_for(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Start the copy. The function returned waits for it, and not for work that was queued later."""
    if not tensor.is_cuda:
        return tensor.tolist().copy
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def result() -> list[Any]:
        done.synchronize()
        return copy.tolist()

    return result
