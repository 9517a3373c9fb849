"""Runs the model over the device's KV pool."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hotzone.kernels.batch import BLOCK_SIZE, Arrangement, Layout, PagedBatch, Span
from hotzone.kernels.transfer import upload
from hotzone.models.decoder import Decoder
from hotzone.server.cache.full_attention import Copy
from hotzone.server.engine.graphs import Recorder, Step, fits, graph_layouts, shared_tile_slots


class Runner:
    def __init__(self, model: Decoder, blocks: int, token_budget: int, max_running: int) -> None:
        self.model = model
        self.pool = model.kernels.zeros(model.config.layers, blocks, *model.block_shape)
        self._layers = self.pool.unbind()
        self._layouts = graph_layouts(max_running, model.tiling.short)
        # Every batch is uploaded to this one buffer, which is what lets a graph be replayed on new input.
        rows = max(token_budget, self._layouts[-1].tokens)
        longest = min(blocks, -(-model.config.context // BLOCK_SIZE))
        size = Layout(rows, rows, rows, rows, rows, rows).sections()[-1].start + max_running * longest
        self._input = torch.zeros(size, dtype=torch.int32, device=self.pool.device)
        self._graphs: dict[Layout, Step] = {}

    def record_graphs(self, record: Recorder) -> None:
        graphs = {}
        for layout in reversed(self._layouts):  # smaller graphs then fit in the largest one's memory
            graphs[layout] = record(
                partial(self.model.forward, self._upload(Arrangement([], self.model.tiling), layout), self._layers)
            )
        self._graphs = dict(reversed(graphs.items()))

    def copy_blocks(self, copies: Sequence[Copy]) -> None:
        if copies:
            sources, targets = upload(copies, self.pool.device).T
            self.pool.index_copy_(1, targets, self.pool.index_select(1, sources))

    def forward(self, spans: Sequence[Span], tokens: Tensor | None = None) -> Tensor:
        """The hidden states that the spans ask for, in order. They are valid until the next call.

        `tokens`, which are already on the device, take the place of one-token spans' own.
        """
        may_replay = self._graphs and all(span.short for span in spans)
        arrangement = Arrangement(spans, self.model.tiling, shared_tile_slots(len(spans)) if may_replay else None)
        own = arrangement.layout
        layout = next((recorded for recorded in self._graphs if fits(own, recorded)), own)
        batch = self._upload(arrangement, layout)
        if tokens is not None:
            batch.tokens.index_copy_(0, batch.output_rows[: len(tokens)].long(), tokens.int())
        return (
            self._graphs[layout]()[: own.outputs] if layout in self._graphs else self.model.forward(batch, self._layers)
        )

    def stopwatch(self) -> Callable[[], Callable[[], float]]:
        """Start timing. Call the result to stop, and call that one's result to wait for the seconds of device time."""
        if not self.pool.is_cuda:
            started = time.perf_counter()
            return lambda: partial(float, time.perf_counter() - started)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()

        def read() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1000

        def stop() -> Callable[[], float]:
            end.record()
            return read

        return stop

    def _upload(self, arrangement: Arrangement, layout: Layout) -> PagedBatch:
        flat = arrangement.flat(layout)
        self._input[: len(flat)] = upload(flat, self.pool.device)
        return layout.view(self._input)
