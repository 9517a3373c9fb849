"""Host memory, and copies between it and a device that make neither wait for the other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Host memory, not yet written. numpy asks the system for huge pages, and torch does not."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(size + 64, np.uint8))
    start = -memory.data_ptr() % 64
    return memory[start : start + size].view(dtype).view(shape)


def upload(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    tensor = torch.as_tensor(data, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Start the copy. The function returned waits for it, and not for work that was queued later."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def result() -> list[Any]:
        done.synchronize()
        return copy.tolist()

    return result
