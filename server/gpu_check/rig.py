"""Where the checks run: on a card, or at toy size in Triton's interpreter."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
from torch import Tensor

from hotzone.kernels.reference import Kernels
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.execution.graphs import Step
from hotzone.server.engine.hosts import CoreThread
from hotzone.server.engine.loading import Loaded, load
from hotzone.server.engine.settings import EngineSettings


def rerun_in_place(step: Step) -> Step:
    """A recorder for machines without CUDA. Like a graph, it keeps its first views and its one output tensor."""
    output = step().clone()

    def replay() -> Tensor:
        return output.copy_(step())

    return replay


@dataclass(frozen=True)
class Rig:
    toy: bool
    families: Sequence[str] = ()
    """To run the engine on, if not all."""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.toy else torch.device("cuda", 0)

    @property
    def half(self) -> torch.dtype:
        """The interpreter's products are wrong in bf16."""
        return torch.float16 if self.toy else torch.bfloat16

    def kernels(self, dtype: torch.dtype) -> Kernels:
        from hotzone.kernels.gpu import Card, GpuKernels  # only now: TRITON_INTERPRET is read on import

        return GpuKernels(self.device, dtype, Card(multiprocessors=4, shared_memory=99 * 1024) if self.toy else None)

    def load(self, settings: EngineSettings, dtype: torch.dtype) -> Loaded:
        if self.toy:
            settings = replace(settings, max_running=3, kv_cache_memory=settings.kv_cache_memory or 2**22)
        if settings.host_cache_memory is None:
            settings = replace(settings, host_cache_memory=0)
        return load(settings, self.kernels(dtype), rerun_in_place if self.toy else None)

    def engine(self, settings: EngineSettings, dtype: torch.dtype) -> Engine:
        return Engine(CoreThread(settings, partial(self.load, dtype=dtype)))

    def seconds(self, work: Callable[[], object]) -> float:
        """The median device time of a call."""
        if not self.toy:
            from triton.testing import do_bench

            return do_bench(work, return_mode="median") / 1000
        times = []
        for _ in range(2):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return median(times)
