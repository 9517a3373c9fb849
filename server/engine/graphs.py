"""CUDA graphs for decoding: one recording of the forward pass for each of a few batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Step: TypeAlias = Callable[[], Tensor]
Recorder: TypeAlias = Callable[[Step], Step]
"""Turns a step over fixed buffers into one that replays it, and returns the same output tensor each time."""


def cuda_recorder() -> Recorder:
    memory = torch.cuda.graph_pool_handle()  # one graph runs at a time, so they can share it

    def record(step: Step) -> Step:
        # Kernels are compiled, and libraries make their workspaces, on a first run that is not recorded.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return record


def graph_sizes(max_rows: int) -> list[int]:
    """Dense where padding would show, sparse above."""
    sizes = [size for size in (1, 2, 4, 8, 16, 24, *range(32, max_rows, 16)) if size < max_rows]
    return [*sizes, max_rows]


def size_for(rows: int, sizes: Sequence[int]) -> int | None:
    place = bisect_left(sizes, rows)
    return sizes[place] if place < len(sizes) else None
