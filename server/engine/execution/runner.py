"""Runs the model over the device's pools."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hotzone.kernels.batch import Batch, Layout
from hotzone.kernels.batch_builder import BatchBuilder
from hotzone.kernels.spans import LayerKind, Span, blocks_for
from hotzone.kernels.transfer import upload
from hotzone.models.decoder import Decoder
from hotzone.server.cache.managers.base import Copy
from hotzone.server.engine.execution.graphs import GraphRecorder, Step, fits, graph_layouts, shared_tile_slots


class ModelRunner:
    def __init__(self, model: Decoder, units: Mapping[LayerKind, int], token_budget: int, max_running: int) -> None:
        self.model, self.device = model, model.kernels.device
        self.pools = {
            kind: model.kernels.zeros(state.layers, units[kind], *state.shape, dtype=state.dtype)
            for kind, state in model.states.items()
        }
        self.memory = {kind: pool.unbind() for kind, pool in self.pools.items()}
        self._layouts = graph_layouts(max_running, model.tiling.decode)
        # Every batch is uploaded to this one buffer, which is what lets a graph be replayed on new input.
        largest = Layout(*[max(token_budget, self._layouts[-1].tokens)] * len(Layout._fields))
        tables = max_running * len(self.pools) * blocks_for(model.config.context)
        self._input = torch.zeros(largest.sections()[-1].start + tables, dtype=torch.int32, device=self.device)
        self._graphs: dict[Layout, Step] = {}

    def record_graphs(self, record: GraphRecorder) -> None:
        graphs = {}
        for layout in reversed(self._layouts):  # smaller graphs then fit in the largest one's memory
            batch = self._upload(BatchBuilder([], self.model.tiling), layout)
            graphs[layout] = record(partial(self.model.forward, batch, self.memory))
        self._graphs = dict(reversed(graphs.items()))

    def copy_blocks(self, kind: LayerKind, copies: Sequence[Copy]) -> None:
        pool, (sources, targets) = self.pools[kind], upload(copies, self.device).T
        pool.index_copy_(1, targets, pool.index_select(1, sources))

    def forward(self, spans: Sequence[Span], tokens: Tensor | None = None) -> Tensor:
        """The hidden states that the spans ask for, in order. They are valid until the next call.

        `tokens`, which are already on the device, take the place of one-token spans' own.
        """
        all_decode = all(span.is_decode for span in spans)
        shared_tiles = shared_tile_slots(len(spans)) if self._graphs and all_decode else None
        builder = BatchBuilder(spans, self.model.tiling, shared_tiles)
        own = builder.layout
        layout = next((recorded for recorded in self._graphs if fits(own, recorded)), own)
        batch = self._upload(builder, layout)
        if tokens is not None:
            batch.tokens.index_copy_(0, batch.output_rows[: len(tokens)].long(), tokens.int())
        if layout in self._graphs:
            return self._graphs[layout]()[: own.outputs]
        outputs = self._outputs_alone(spans) if self.model.shares_kv and not all_decode else None
        return self.model.forward(batch, self.memory, outputs)

    def _outputs_alone(self, spans: Sequence[Span]) -> Batch:
        ends = [span._replace(tokens=span.tokens[-span.outputs :], start=span.stop - span.outputs) for span in spans]
        return BatchBuilder(ends, self.model.tiling).batch(self.device)

    def stopwatch(self) -> Callable[[], Callable[[], float]]:
        """Start timing. Call the result to stop, and call that one's result to wait for the seconds of device time."""
        if self.device.type != "cuda":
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

    def _upload(self, builder: BatchBuilder, layout: Layout) -> Batch:
        flat = builder.flat(layout)
        self._input[: len(flat)] = upload(flat, self.device)
        return layout.view(self._input)
