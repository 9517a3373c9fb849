"""CUDA graphs: one recording of a whole step, with its head and its draws, for each of a few layouts of batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hotzone.kernels.batch import Layout, TileCounts
from hotzone.kernels.spans import MAX_DECODE_TOKENS
from hotzone.kernels.tiling import TileSizes, Tiling

type Step = Callable[[], Tensor]
type GraphRecorder = Callable[[Step], Step]
"""Turns a step over fixed buffers into one that replays it, and returns the same output tensor each time."""

_MIXED_TOKENS = (32, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 896, 1024)
"""Beyond these, the device takes longer over a step than the host takes to launch it."""
_FEW_OUTPUTS, _SOME_OUTPUTS = 8, 64
_PROMPTS = 4
"""How many a mixed step surely has room for."""


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Work is queued on the stream that records graphs, in order with the work before and after it."""
    from hotzone.kernels.gpu.choice import capture_stream  # Only a machine with a card is sure to have Triton.

    stream = capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield stream
    torch.cuda.current_stream().wait_stream(stream)


def cuda_recorder(device: torch.device) -> GraphRecorder:
    memory = torch.cuda.graph_pool_handle()  # One graph runs at a time, so they share it.

    def record(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with on_capture_stream(device) as stream:
            step()  # Kernels are compiled, and libraries make their workspaces, on a first run that is not recorded.
        with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return record


def graph_layouts(tiling: Tiling, max_draws: int, max_tokens: int) -> list[Layout]:
    """Smallest first. Steps that only decode have an output for each token, and mixed ones have fewer."""
    sizes = (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, max_draws, 32))
    decoding = [*(size for size in sizes if size < max_draws), max_draws]
    layouts = {_layout(tiling, size, size, prompts=0) for size in decoding}
    # With so few tokens, even the launch of wide tiles that are all padding would show.
    layouts |= {_layout(tiling, size, size, prompts=0, wide=False) for size in decoding if size <= 4}
    for tokens in _mixed_sizes(max_tokens):
        for outputs in _FEW_OUTPUTS, _SOME_OUTPUTS, max_draws:
            layouts.add(_layout(tiling, tokens, min(outputs, max_draws, tokens), prompts=_PROMPTS))
    return sorted(layouts, key=lambda layout: (layout.tokens, not layout.follows, layout))


def _mixed_sizes(max_tokens: int) -> Iterator[int]:
    return (min(size, max_tokens) for size in _MIXED_TOKENS if max_tokens > MAX_DECODE_TOKENS)


def shared_tile_slots(outputs: int) -> int:
    return (outputs + 6) // 8


def _layout(tiling: Tiling, tokens: int, outputs: int, *, prompts: int, wide: bool = True) -> Layout:
    def room(sizes: TileSizes | None) -> tuple[TileCounts, int]:
        if not sizes:
            return TileCounts(), 0
        drafts = outputs // (sizes.narrow.tokens + 1)
        prefill = tokens // sizes.prefill.tokens + prompts if prompts else 0
        return sizes.room(TileCounts((drafts + shared_tile_slots(outputs)) * wide, outputs, prefill))

    (full, full_parts), (windowed, window_parts) = map(room, tiling[:2])
    # The last few tokens of a prompt make a decode span too, though they have one output.
    decode_tokens = min(tokens, outputs + MAX_DECODE_TOKENS)
    prefill_chunks = tokens // tiling.chunk + 4 * prompts if tiling.chunk and prompts else 0
    return Layout(
        tokens=tokens,
        outputs=outputs,
        follows=0 if prompts else outputs,
        prefill_runs=prompts if tiling.chunk else 0,
        decode_runs=outputs if tiling.chunk else 0,
        prefill_chunks=prefill_chunks,
        decode_chunks=decode_tokens if tiling.chunk else 0,
        parts=max(full_parts, window_parts) + 2 * decode_tokens,
        full=full,
        windowed=windowed,
    )
