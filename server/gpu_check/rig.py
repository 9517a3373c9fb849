"""Where the steps run: on a card, or at toy size in Triton's interpreter."""

import gc
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers
from torch import Tensor

from hotzone.kernels.backend import select_kernels
from hotzone.kernels.nvidia import installed_card
from hotzone.kernels.reference import Kernels
from hotzone.server.engine.loading import Loaded, load
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.sizes import GIB

if TYPE_CHECKING:
    from hotzone.kernels.gpu.choice import Chooser

_TOY_SCALE = 512
_TIMED_RUNS = 20


def rerun_in_place(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A recorder for machines without CUDA. Like a graph, it keeps its first views and its one output tensor."""
    output = step().clone()

    def replay() -> Tensor:
        return output.copy_(step())

    return replay


class Machine(NamedTuple):
    """The card, and the limits that the timings are held against."""

    facts: dict[str, Any]
    free: int
    """Bytes of the card's memory, with nothing loaded."""
    bandwidth: float
    """Bytes in a second, of reading or of copying, whichever is faster."""
    matmul: float
    """FLOPs in a second, in 16 bits."""


class Rig:
    """What a step runs on. One process has one, and `clear`s it between steps that share nothing."""

    machine: Machine
    """What the first step has found."""

    def __init__(self, toy: bool, scratch: Path) -> None:
        self.toy, self._root = toy, scratch
        self.device = torch.device("cpu") if toy else torch.device("cuda", 0)
        self.deadline = math.inf
        """The reading of `time.monotonic` at which the run ends."""
        self.clear()
        transformers.utils.logging.disable_progress_bar()

    def clear(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(dir=self._root))
        self.choosers: dict[torch.dtype, Chooser] = {}
        self.kept: Any = None
        """The model that a timing leaves for the next."""
        self.collect()

    def collect(self) -> None:
        """Give the card back the memory of engines that are no longer used."""
        gc.collect()
        if not self.toy and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    @property
    def half(self) -> torch.dtype:
        """The interpreter's products are wrong in bf16, and cards before Ampere have none."""
        return torch.float16 if self.toy or torch.cuda.get_device_capability(self.device) < (8, 0) else torch.bfloat16

    def scaled(self, count: int) -> int:
        """A number of tokens or streams, which a toy cuts down."""
        return max(2, count // _TOY_SCALE) if self.toy else count

    def kernels(self, dtype: torch.dtype) -> Kernels:
        from hotzone.kernels.gpu import GpuKernels  # only now: Triton may be missing, which the first step has to say
        from hotzone.kernels.gpu.card import Card
        from hotzone.kernels.gpu.choice import Chooser

        # Kernels that were timed beside other checks must not be remembered for the user's server, or for a timing.
        if dtype not in self.choosers:
            self.choosers[dtype] = Chooser(self.device, dtype, self.scratch / f"{dtype}.json")
        card = Card(multiprocessors=4, shared_memory=99 * 1024) if self.toy else None
        return GpuKernels(self.device, dtype, card, self.choosers[dtype])

    def load(self, settings: EngineSettings, dtype: torch.dtype) -> Loaded:
        """As a server would start, but with no host tier unless one is asked for."""
        settings = replace(settings, host_cache_memory=settings.host_cache_memory or 0)
        if self.toy:
            settings = replace(settings, max_running=3, kv_cache_memory=2**22, token_budget=settings.token_budget or 48)
            return load(settings, self.kernels(dtype), rerun_in_place)
        loaded = load(settings, self.kernels(dtype))
        loaded.core.warm_up()
        return loaded

    def seconds(self, work: Callable[[], object]) -> float:
        """The median device time of a call."""
        work()
        if self.toy:
            started = time.perf_counter()
            work()
            return time.perf_counter() - started
        # Reading this empties the L2 cache, and keeps the card busy while the host queues the work.
        filler = torch.zeros(GIB // 8, device=self.device)
        runs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_TIMED_RUNS)]
        for start, end in runs:
            filler.sum()
            start.record()
            work()
            end.record()
        torch.cuda.synchronize()
        return median(start.elapsed_time(end) for start, end in runs) / 1000


def examine(rig: Rig) -> list[Machine]:
    """The first step. Raises ValueError, as a server's start would, if the card cannot be used."""
    facts: dict[str, Any] = {"card": "none: toy sizes in Triton's interpreter, whose times mean nothing"}
    free = 64 * GIB
    if not rig.toy:
        select_kernels(str(rig.device))
        card, installed = torch.cuda.get_device_properties(rig.device), installed_card()
        free = torch.cuda.mem_get_info(rig.device)[0]
        facts = {
            "card": card.name,
            "compute_capability": f"{card.major}.{card.minor}",
            "multiprocessors": card.multi_processor_count,
            "memory": card.total_memory,
            "driver": installed and installed.driver,
        }
    square = torch.randn((64, 64) if rig.toy else (8192, 8192), device=rig.device, dtype=rig.half)
    matmul = 2 * len(square) ** 3 / rig.seconds(lambda: square @ square)
    data = torch.ones(2, 4096 if rig.toy else min(GIB, free // 4) // 2**20 * 2**18, device=rig.device)
    bandwidth = data.nbytes / min(rig.seconds(data.sum), rig.seconds(lambda: data[0].copy_(data[1])))
    return [Machine(facts, free, bandwidth, matmul)]
