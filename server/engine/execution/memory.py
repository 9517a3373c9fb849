"""How much memory is free, and whether a model fits."""

from pathlib import Path

import psutil
import torch

from hotzone.kernels.reference import Kernels
from hotzone.models.errors import ModelError
from hotzone.models.footprint import INT4, INT8, Footprint
from hotzone.models.loading.quantization import Scheme
from hotzone.server.sizes import GIB, format_size

_CGROUP = Path("/sys/fs/cgroup")
_ROOM_FOR_WEIGHTS = 0.8  # of free memory, in advice: the cache needs some too


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    limits = [psutil.virtual_memory().available]
    # In a container the machine's free memory is not ours to take.
    for file in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if file.is_file() and (limit := file.read_text().strip()).isdigit():
            limits.append(int(limit) - psutil.Process().memory_info().rss)
    return min(limits)


def held_by_others(device: torch.device) -> int:
    """What is taken of a card before the model is loaded. It includes this process's own CUDA context."""
    return torch.cuda.mem_get_info(device)[1] - free_bytes(device) if device.type == "cuda" else 0


def refuse_if_too_large(footprint: Footprint, scheme: Scheme | None, kernels: Kernels, *, int8: bool) -> None:
    dtype, free = kernels.dtype, free_bytes(kernels.device)
    needed, room = footprint.size(dtype, scheme or (INT8 if int8 else None)), _ROOM_FOR_WEIGHTS * free
    if needed <= free:
        return
    smallest = footprint.size(torch.bfloat16, INT4)
    options = {
        "--dtype bfloat16": footprint.size(torch.bfloat16, scheme),
        "--quantization int8": footprint.size(dtype, scheme or INT8),
        "a 4-bit checkpoint of it": smallest,
    }
    fitting = [f"{option} ({format_size(size)})" for option, size in options.items() if size <= room]
    billions = footprint.parameters / 1e9
    smaller = (
        f"a model of about {billions * room / needed:.3g} billion parameters, "
        f"or of {billions * room / smallest:.3g} billion in 4 bits"
    )
    raise ModelError(
        f"this model's {billions:,.1f} billion parameters need {format_size(needed)}, but {kernels.device} has "
        f"{format_size(free)} free. What would fit: {', or '.join(fitting) or smaller}"
    )


def host_tier_bytes(asked: int | None, device: torch.device, *, beside: int) -> int:
    """`beside` is the size of the device's pools, which on a CPU come out of the same memory."""
    on_gpu = device.type == "cuda"
    free = max(0, free_bytes(torch.device("cpu")) - (0 if on_gpu else beside))
    if asked is None:
        return min(32 * GIB, free // 4) if on_gpu else 0
    if asked > free:
        raise ModelError(f"--host-cache-memory asks for {format_size(asked)}, but {format_size(free)} are free")
    return asked
