"""The model runner: the only part of the engine that touches tensors."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hotzone.kernels.batch import Batch, Layout
from hotzone.kernels.batch_builder import BatchBuilder
from hotzone.kernels.prompt_lookup import MAX_TEXT
from hotzone.kernels.spans import MAX_DECODE_TOKENS, LayerKind, Span, blocks_for
from hotzone.kernels.transfer import upload_into
from hotzone.models.decoder import Decoder
from hotzone.server.engine.execution import sampler
from hotzone.server.engine.execution.block_mover import BlockMover
from hotzone.server.engine.execution.graphs import GraphRecorder, Step, graph_layouts, shared_tile_slots
from hotzone.server.engine.execution.pending_step import DeviceStep, Sample, first_draw, output_rows
from hotzone.server.engine.request import Sampling
from hotzone.server.engine.scheduling.plan import Draw, StepLimits, StepPlan

_LONGEST_WITH_SHARED_KV = 256
"""A graph cannot let tokens skip the layers that store nothing, and beyond this many that matters more."""


class ModelRunner:
    """Holds the model and the pools, and carries out step plans. It decides nothing."""

    def __init__(
        self,
        model: Decoder,
        blocks: Mapping[LayerKind, int],
        limits: StepLimits,
        host_slots: Mapping[LayerKind, int] | None = None,
    ) -> None:
        self.model, self.device = model, model.kernels.device
        self.pools = {
            kind: model.kernels.zeros(state.layers, blocks[kind], *state.shape, dtype=state.dtype)
            for kind, state in model.states.items()
        }
        self.caches = {kind: pool.unbind() for kind, pool in self.pools.items()}
        self.sample: Sample = partial(sampler.sample, model.kernels)
        self.draws_in_graphs = True
        """Tests and benchmarks turn this off when they put their own `sample` in place."""
        longest = min(limits.tokens, _LONGEST_WITH_SHARED_KV) if model.shares_kv else limits.tokens
        self.layouts = graph_layouts(model.tiling, limits.draws, longest)
        self._mover, self._limits = BlockMover(self.pools, model.kernels, host_slots or {}), limits
        self._drawn = torch.zeros(limits.draws, dtype=torch.int32, device=self.device)
        self._graphs: dict[Layout, Step] = {}

    def record_graphs(self, record: GraphRecorder) -> None:
        """Graphs read one input buffer and write one of logits, which is what lets them be replayed."""
        lists = self._limits.sequences * (2 * blocks_for(self.model.config.context) + 2 * MAX_DECODE_TOKENS) + MAX_TEXT
        fixed = max(layout.sections()[-1].start for layout in self.layouts)
        self._input = torch.zeros(fixed + lists, dtype=torch.int32, device=self.device)
        row = self.run_padding(self.layouts[0])
        self._logits = row.new_empty(self._limits.draws, row.shape[1])

        def step(batch: Batch) -> Tensor:
            hidden = self._forward(batch)
            logits = self._logits[: len(hidden)].copy_(self.model.logits(hidden))
            self.model.kernels.sample(self._drawn, logits, batch.draws)
            return hidden

        graphs = {}
        for layout in reversed(self.layouts):  # Smaller graphs then fit in the largest one's memory.
            self._upload(BatchBuilder([], self.model.tiling), layout, {})
            graphs[layout] = record(partial(step, layout.view(self._input)))
        self._graphs = dict(reversed(graphs.items()))

    def run_padding(self, layout: Layout) -> Tensor:
        """Run every kernel of a step over a batch of padding alone, which stores nothing. Returns its logits."""
        logits = self.model.logits(self._forward(BatchBuilder([], self.model.tiling).batch(self.device, layout)))
        self.try_draws(logits[:1])
        return logits

    def try_draws(self, logits: Tensor) -> None:
        for sampling in Sampling(), Sampling(logit_bias={0: 1}):
            self.sample(self._drawn, logits, range(len(logits)), [Draw(0, 0, 0, sampling, 1)] * len(logits))

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> DeviceStep:
        step = DeviceStep(plan, self.model, self.sample, self._drawn, self._mover.offload(plan.transfers.offloads))
        self._mover.copy(plan.transfers.copies)
        step.seconds_per_load = self._mover.load(plan.transfers.loads)
        if not plan.sequences:
            return step
        stop_clock = self._stopwatch()
        first_rows = {one.id: first_draw(one, rows) for one, rows in output_rows(plan)}
        draws = {first_rows[draw.sequence] + draw.row: draw for draw in plan.draws}
        hidden, was_graph = self._run([one.span for one in plan.sequences], draws)
        if was_graph:
            step.take_logits(hidden, self._logits[: len(hidden)], is_sampled=self.draws_in_graphs)
        else:
            step.make_logits(hidden)
        step.seconds = stop_clock()
        return step

    @torch.inference_mode()
    def probe(self) -> None:
        self.run_padding(self.layouts[0]).sum().item()

    def share_cpu(self, wanted: bool) -> None:
        self.model.kernels.share_cpu(wanted)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """The hidden states that the spans ask for, in order. They are valid until the next call."""
        return self._run(spans, {})[0]

    def _run(self, spans: Sequence[Span], draws: Mapping[int, Draw]) -> tuple[Tensor, bool]:
        """Returns the hidden states, and whether a graph made them. Only a graph makes the draws, which are by row."""
        builder = BatchBuilder(spans, self.model.tiling, shared_tile_slots(len(spans)) if self._graphs else math.inf)
        if layout := next(filter(builder.layout.fits_in, self._graphs), None):
            self._upload(builder, layout, draws)
            return self._graphs[layout]()[: builder.layout.outputs], True
        may_skip_layers = self.model.shares_kv and not all(span.is_decode for span in spans)
        return self._forward(builder.batch(self.device), self._outputs_alone(spans) if may_skip_layers else None), False

    def _forward(self, batch: Batch, output_batch: Batch | None = None) -> Tensor:
        if len(batch.follows):
            self.model.kernels.follow(batch, self._drawn)
        return self.model.forward(batch, self.caches, output_batch)

    def _upload(self, builder: BatchBuilder, layout: Layout, draws: Mapping[int, Draw]) -> None:
        rows = range(layout.outputs)
        flat = builder.flat(layout, sampler.settings(rows, list(map(draws.get, rows)), self.model.config.vocabulary))
        upload_into(self._input[: len(flat)], flat)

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
