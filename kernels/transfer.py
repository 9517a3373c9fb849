"""Copies between the host and a device that make neither wait for the other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
