"""Choose the device, the dtype and the kernels for them."""

from importlib.util import find_spec

import torch

from hotzone.kernels.reference import Kernels

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def select_kernels(device_name: str = "auto", dtype_name: str = "auto") -> Kernels:
    """Raises ValueError for a device or dtype that cannot be used."""
    device = _device(device_name)
    if dtype_name != "auto" and dtype_name not in _DTYPES:
        raise ValueError(f"unknown dtype {dtype_name!r}; use auto, {', '.join(_DTYPES)}")
    dtype = _DTYPES.get(dtype_name) or _best_dtype(device)
    # Back ends are imported on demand: each brings a compiler that the other machine may lack.
    if device.type == "cuda" and find_spec("triton"):
        from hotzone.kernels.gpu import GpuKernels

        return GpuKernels(device, dtype)
    if device.type == "cpu" and dtype != torch.float16:
        from hotzone.kernels.cpu import CpuKernels

        return CpuKernels(device, dtype)
    return Kernels(device, dtype)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error


def _best_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        from hotzone.kernels.cpu.intrinsics import HAS_BF16

        return torch.bfloat16 if HAS_BF16 else torch.float32
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16
    return torch.bfloat16
