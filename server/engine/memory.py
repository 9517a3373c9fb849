"""How much memory the KV pool gets when the user does not say."""

from pathlib import Path

import psutil
import torch

from hotzone.kernels.batch import BLOCK_SIZE, Span
from hotzone.models.decoder import Decoder
from hotzone.server.engine.runner import Runner

GIB = 2**30
_CGROUP = Path("/sys/fs/cgroup")
_SAMPLER_COPIES = 6  # float32 copies of a step's logits that sampling holds at its peak, sorting included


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


def default_pool_bytes(model: Decoder, token_budget: int, max_running: int) -> int:
    device = model.kernels.device
    if device.type != "cuda":
        return min(4 * GIB, free_bytes(device) // 4)
    working = _largest_step_bytes(model, token_budget) + _SAMPLER_COPIES * 4 * max_running * model.config.vocabulary
    free = free_bytes(device)
    return free - working - max(GIB // 2, free // 20)  # the margin is for graphs and fragmentation


def _largest_step_bytes(model: Decoder, token_budget: int) -> int:
    tokens = min(token_budget, model.config.context)
    spans = [Span([0] * tokens, 0, range(-(-tokens // BLOCK_SIZE)))] * (token_budget // tokens)
    runner = Runner(model, len(spans[0].blocks), token_budget, len(spans))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.logits(runner.forward(spans))
    return torch.cuda.max_memory_allocated() - before
