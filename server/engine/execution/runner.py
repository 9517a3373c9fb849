"""The model runner: the only part of the engine that touches tensors."""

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
from hotzone.server.engine.execution import sampler
from hotzone.server.engine.execution.block_mover import BlockMover
from hotzone.server.engine.execution.graphs import GraphRecorder, Step, fits, graph_layouts, shared_tile_slots
from hotzone.server.engine.execution.pending_step import DeviceStep, Sample
from hotzone.server.engine.scheduling.plan import StepPlan


class ModelRunner:
    """Holds the model and the pools, and carries out step plans. It decides nothing."""

    def __init__(
        self,
        model: Decoder,
        blocks: Mapping[LayerKind, int],
        *,
        token_budget: int,
        max_running: int,
        host_slots: Mapping[LayerKind, int] | None = None,
    ) -> None:
        self.model, self.device = model, model.kernels.device
        self.pools = {
            kind: model.kernels.zeros(state.layers, blocks[kind], *state.shape, dtype=state.dtype)
            for kind, state in model.states.items()
        }
        self.caches = {kind: pool.unbind() for kind, pool in self.pools.items()}
        self.sample: Sample = sampler.sample
        """Tests and benchmarks may put their own in its place."""
        self._mover = BlockMover(self.pools, model.kernels, host_slots or {})
        self._layouts = graph_layouts(max_running, model.tiling.decode)
        # Every batch is uploaded to this one buffer, which is what lets a graph be replayed on new input.
        largest = Layout(*[max(token_budget, self._layouts[-1].tokens)] * len(Layout._fields))
        tables = max_running * len(self.pools) * blocks_for(model.config.context)
        self._input = torch.zeros(largest.sections()[-1].start + tables, dtype=torch.int32, device=self.device)
        self._graphs: dict[Layout, Step] = {}
        self._last_tokens: Tensor | None = None

    def record_graphs(self, record: GraphRecorder) -> None:
        graphs = {}
        for layout in reversed(self._layouts):  # Smaller graphs then fit in the largest one's memory.
            graphs[layout] = record(partial(self.model.forward, self._padding(layout), self.caches))
        self._graphs = dict(reversed(graphs.items()))

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> DeviceStep:
        step = DeviceStep(plan, self.model, self.sample, self._mover.offload(plan.transfers.offloads))
        self._mover.copy(plan.transfers.copies)
        step.seconds_per_load = self._mover.load(plan.transfers.loads)
        if plan.sequences:
            stop_clock = self._stopwatch()
            spans = [one.span for one in plan.sequences]
            step.queue_sampling(self.forward(spans, self._last_tokens if plan.follows else None))
            step.seconds, self._last_tokens = stop_clock(), step.tokens
        return step

    @torch.inference_mode()
    def probe(self) -> None:
        self.model.logits(self.model.forward(self._padding(self._layouts[0]), self.caches)).sum().item()

    def share_cpu(self, wanted: bool) -> None:
        self.model.kernels.share_cpu(wanted)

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
        output_batch = self._outputs_alone(spans) if self.model.shares_kv and not all_decode else None
        return self.model.forward(batch, self.caches, output_batch)

    def _outputs_alone(self, spans: Sequence[Span]) -> Batch:
        ends = [span._replace(tokens=span.tokens[-span.outputs :], start=span.stop - span.outputs) for span in spans]
        return BatchBuilder(ends, self.model.tiling).batch(self.device)

    def _stopwatch(self) -> Callable[[], Callable[[], float]]:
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

    def _padding(self, layout: Layout) -> Batch:
        """A batch of padding alone, which stores nothing."""
        return self._upload(BatchBuilder([], self.model.tiling), layout)

    def _upload(self, builder: BatchBuilder, layout: Layout) -> Batch:
        flat = builder.flat(layout)
        self._input[: len(flat)] = upload(flat, self.device)
        return layout.view(self._input)
