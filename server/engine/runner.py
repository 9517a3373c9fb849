"""Runs the model over the device's KV pool."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hotzone.kernels.batch import BLOCK_SIZE, Layout, Span, flatten
from hotzone.models.decoder import Decoder
from hotzone.server.cache.full_attention import Copy
from hotzone.server.engine.graphs import Recorder, Step, graph_sizes, size_for


class Runner:
    def __init__(self, model: Decoder, blocks: int, token_budget: int, max_running: int) -> None:
        self.model = model
        self.pool = model.kernels.zeros(model.config.layers, blocks, *model.block_shape)
        self._layers = self.pool.unbind()
        self._max_running = max_running
        # Every batch is uploaded to this one buffer, which is what lets a graph be replayed on new input.
        largest = Layout(token_budget, token_budget, max_running, token_budget).sections()[-1].start
        longest = min(blocks, -(-model.config.context // BLOCK_SIZE))
        self._input = torch.zeros(largest + max_running * longest, dtype=torch.int32, device=self.pool.device)
        self._graphs: dict[int, Step] = {}

    def record_graphs(self, record: Recorder) -> None:
        for size in reversed(graph_sizes(self._max_running)):  # smaller graphs then fit in the largest one's memory
            self._graphs[size] = record(self._upload([], padding=size))

    def copy_blocks(self, copies: Sequence[Copy]) -> None:
        if copies:
            sources, targets = torch.tensor(copies, device=self.pool.device).T
            self.pool.index_copy_(1, targets, self.pool.index_select(1, sources))

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """The hidden states that the spans ask for, in order. They are valid until the next call."""
        decoding = all(span.decodes for span in spans)
        size = size_for(len(spans), sorted(self._graphs)) if decoding else None
        if size is None:
            return self._upload(spans)()
        self._upload(spans, padding=size - len(spans))
        return self._graphs[size]()[: len(spans)]

    def stopwatch(self) -> Callable[[], float]:
        """Start timing. The function returned waits for the device, and gives the seconds that it worked."""
        if self.pool.device.type != "cuda":
            started = time.perf_counter()
            return lambda: time.perf_counter() - started
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()

        def stop() -> float:
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return stop

    def _upload(self, spans: Sequence[Span], padding: int = 0) -> Step:
        layout, flat = flatten(spans, self.model.tiling, padding)
        self._input[: len(flat)].copy_(torch.from_numpy(flat), non_blocking=True)
        return partial(self._run, layout)

    def _run(self, layout: Layout) -> Tensor:
        return self.model.forward(layout.view(self._input), self._layers)
