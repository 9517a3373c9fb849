"""Choose the device, the dtype and the kernels for them."""

import warnings

import torch

from hotzone.kernels import nvidia
from hotzone.kernels.reference import Kernels

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def select_kernels(device_name: str = "auto", dtype_name: str = "auto", *, float16_is_safe: bool = True) -> Kernels:
    """Raises ValueError, with one line for the user, for a device or dtype that cannot be used.

    `float16_is_safe` is false for a model whose activations overflow in float16. Only `auto` heeds it.
    """
    device = select_device(device_name)
    if dtype_name != "auto" and dtype_name not in _DTYPES:
        raise ValueError(f"unknown dtype {dtype_name!r}; use auto, {', '.join(_DTYPES)}")
    dtype = _DTYPES.get(dtype_name) or _best_dtype(device, float16_is_safe)
    # Back ends are imported on demand: each brings a compiler that the other machine may lack.
    if device.type == "cuda":
        from hotzone.kernels.gpu import GpuKernels

        return GpuKernels(device, dtype)
    if device.type == "cpu" and dtype != torch.float16:
        from hotzone.kernels.cpu import CpuKernels

        return CpuKernels(device, dtype)
    return Kernels(device, dtype)


def select_device(name: str = "auto") -> torch.device:
    """Raises ValueError if the machine has an NVIDIA card that cannot be used, unless another device is named."""
    with warnings.catch_warnings(action="ignore"):  # torch warns at length of what is said here in one line.
        if name == "auto" or name.startswith("cuda"):
            if not torch.cuda.is_available():
                _refuse(nvidia.why_torch_sees_no_card())
            if name == "auto":
                name = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            device = torch.empty(1, device=name).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error
        if device.type == "cuda":
            _refuse(nvidia.why_kernels_cannot_run(device))
    return device


def _refuse(reason: str | None) -> None:
    if reason:
        raise ValueError(f"{reason}. To go without the card, give --device cpu")


def _best_dtype(device: torch.device, float16_is_safe: bool) -> torch.dtype:
    if device.type == "cpu":
        from hotzone.kernels.cpu.intrinsics import HAS_BF16

        return torch.bfloat16 if HAS_BF16 else torch.float32
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16 if float16_is_safe else torch.float32
    return torch.bfloat16
