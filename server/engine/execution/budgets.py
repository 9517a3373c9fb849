"""How large a step may be, and so how much of the device's memory is left for the cache."""

from contextlib import nullcontext

import torch

from hotzone.kernels.spans import Span, blocks_for
from hotzone.models.decoder import Decoder
from hotzone.models.errors import ModelError
from hotzone.server.engine.execution import sampler
from hotzone.server.engine.execution.graphs import on_capture_stream
from hotzone.server.engine.execution.memory import free_bytes
from hotzone.server.engine.execution.pending_step import LOGPROB_ROWS
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.scheduling.plan import StepLimits
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.sizes import GIB, format_size

_MIB = 2**20
_BY_CARD = ((17 * GIB, 2048, 32), (49 * GIB, 4096, 128), (2**63, 8192, 256))
"""For cards up to a size, the tokens and the sequences in a step. Small cards have no room for more to pay."""
_FEWEST_DRAWS = 64
_GRAPH_BYTES = 64 * 1024
"""What the driver keeps for one layer in one graph."""
_LEAST_MARGIN, _MARGIN_SHARE = 96 * _MIB, 1 / 256
"""Of the card. It is for kernels that libraries load when they are first used, and for unlucky orders of steps."""


def step_limits(settings: EngineSettings, device: torch.device) -> StepLimits:
    tokens, sequences = 512, 64
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        tokens, sequences = next(defaults for size, *defaults in _BY_CARD if total <= size)
    tokens = settings.token_budget or max(tokens, settings.max_running or 0)
    sequences = min(tokens, settings.max_running or sequences)
    return StepLimits(
        tokens, sequences, min(tokens, max(sequences, _FEWEST_DRAWS)) if device.type == "cuda" else tokens
    )


def pool_bytes(
    settings: EngineSettings, model: Decoder, limits: StepLimits, *, staging: int, held_by_others: int
) -> int:
    """The size of the device's pools, now that the weights are loaded. On a GPU this also runs every kernel once."""
    device, asked = model.kernels.device, settings.kv_cache_memory
    reserved = _working_bytes(model, limits, graphs=settings.graphs) + staging if device.type == "cuda" else 0
    free = free_bytes(device)
    if asked is not None:
        if asked > free - reserved:
            sizes = f"{format_size(asked)}, but {format_size(max(0, free - reserved))}"
            raise ModelError(f"--kv-cache-memory asks for {sizes} are free beside the weights")
        return asked
    if device.type != "cuda":
        return min(4 * GIB, free // 4)
    if share := settings.gpu_memory_utilization:
        total = torch.cuda.mem_get_info(device)[1]
        own = total - free - held_by_others
        if (free := min(free, int(share * total) - own)) <= reserved:
            sizes = f"{format_size(int(share * total))}, but the model needs {format_size(own + reserved)}"
            raise ModelError(f"--gpu-memory-utilization {share} allows {sizes} before any cache")
    return max(0, free - reserved)


def _working_bytes(model: Decoder, limits: StepLimits, *, graphs: bool) -> int:
    """What steps will need beside the weights and the pools, measured by running the largest ones."""
    # Or the pools below could hold on to a large block left over from loading, in which the steps would seem free.
    torch.cuda.empty_cache()
    runner = ModelRunner(model, dict.fromkeys(model.states, 1), limits)
    context = model.config.context
    lengths = [min(context, limits.tokens - start) for start in range(0, limits.tokens, context)]
    blocks = [0] * blocks_for(lengths[0])
    prompts = [Span([0] * length, 0, blocks, window_block_table=blocks) for length in lengths]
    most_outputs = max(runner.layouts, key=lambda layout: (layout.outputs, layout.tokens))

    def largest_graph() -> None:
        # Gaps among the weights serve only the stream that loaded them, so a graph cannot use them.
        with on_capture_stream(model.kernels.device) if graphs else nullcontext():
            runner.run_padding(most_outputs)

    def largest_step() -> None:
        runner.forward(prompts)

    def draws() -> None:
        logits = model.kernels.zeros(limits.draws, model.config.vocabulary, dtype=logits_dtype)
        runner.try_draws(logits)
        sampler.logprobs(logits[:LOGPROB_ROWS].clone(), logits[:LOGPROB_ROWS, 0], 1)()

    logits_dtype = runner.run_padding(runner.layouts[0]).dtype
    peaks = []
    for work in largest_graph, largest_step, draws:
        work()  # The first run checks kernels, and makes the workspaces that libraries keep.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        work()
        # The gaps between tensors take about a quarter as much again as the tensors do, so they are counted too.
        peaks.append(torch.cuda.max_memory_reserved() - before)
    in_graphs, _, in_draws = peaks
    margin = max(_LEAST_MARGIN, int(_MARGIN_SHARE * torch.cuda.mem_get_info(model.kernels.device)[1]))
    if not (graphs and model.kernels.capturable):
        return margin + max(peaks) + in_draws
    # Graphs have a pool of their own, and the buffer for their logits stays beside that of an eager step.
    kept = limits.draws * model.config.vocabulary * logits_dtype.itemsize
    return margin + max(peaks) + in_graphs + kept + _GRAPH_BYTES * len(runner.layouts) * len(model.config.layers)
