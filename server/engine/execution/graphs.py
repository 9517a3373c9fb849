"""CUDA graphs for decoding: one recording of the forward pass for each of a few shapes of batch."""

from collections.abc import Callable
from operator import le
from typing import TypeAlias

import torch
from torch import Tensor

from hotzone.kernels.batch import Layout

Step: TypeAlias = Callable[[], Tensor]
GraphRecorder: TypeAlias = Callable[[Step], Step]
"""Turns a step over fixed buffers into one that replays it, and returns the same output tensor each time."""


def cuda_recorder() -> GraphRecorder:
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


def graph_layouts(max_running: int, decode_tile: int) -> list[Layout]:
    """Smallest first. For each number of tiles: one token in each, and, while there are few, full tiles for drafts."""
    counts = [*(size for size in (1, 2, 4, 8, 16, 24, *range(32, max_running, 16)) if size < max_running), max_running]
    shapes = {(tiles * width, tiles) for tiles in counts for width in (1, decode_tile) if width == 1 or tiles <= 32}
    return [Layout(rows, rows, rows, shared_tile_slots(tiles), tiles, tiles, rows) for rows, tiles in sorted(shapes)]


def shared_tile_slots(decode_tiles: int) -> int:
    return (decode_tiles + 6) // 8


def fits(layout: Layout, recorded: Layout) -> bool:
    return all(map(le, layout, recorded))
