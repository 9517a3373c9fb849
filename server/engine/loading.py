"""From settings to a core that is ready to step."""

import torch

from hotzone.kernels.backend import select_kernels
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import LayerKind
from hotzone.models.decoder import Decoder
from hotzone.models.errors import ModelError
from hotzone.models.families.parsing import read_config
from hotzone.models.loading.builder import Builder
from hotzone.models.loading.hub import locate
from hotzone.models.loading.weights import Checkpoint, RandomWeights
from hotzone.models.states import states_of
from hotzone.models.tokenizer import load_tokenizer
from hotzone.server.engine.core import EngineCore
from hotzone.server.engine.execution import memory, pool_sizes
from hotzone.server.engine.execution.graphs import GraphRecorder, cuda_recorder
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.lower_tiers import claim_directory, lower_tiers
from hotzone.server.engine.request import Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.engine.store import Store
from hotzone.server.sizes import format_size


def load(settings: EngineSettings, kernels: Kernels | None = None, recorder: GraphRecorder | None = None) -> EngineCore:
    """Raises ValueError, with one line for the user, if the settings cannot be served."""
    kernels = kernels or select_kernels(settings.device, settings.dtype)
    on_gpu, dummy = kernels.device.type == "cuda", settings.load_format == "dummy"
    if on_gpu:
        torch.cuda.set_device(kernels.device)

    folder = locate(settings.model, weights=False)
    config = read_config(folder)  # refuses an unsupported model before its weights are downloaded
    if (settings.max_model_len or 0) > config.context:
        raise ModelError(
            f"--max-model-len {settings.max_model_len} is more than the model's {config.context} positions"
        )
    int8 = settings.quantization == "int8"
    memory.refuse_if_too_large(config, kernels, int8=int8)
    token_budget = settings.token_budget or (8192 if on_gpu else 512)
    max_running = min(token_budget, settings.max_running or (256 if on_gpu else 64))
    sliding = pool_sizes.sliding_blocks(config, token_budget)

    def units_in(size: int) -> dict[LayerKind, int]:
        return pool_sizes.share_out(size, states_of(config, kernels.dtype), sliding, settings.max_model_len)

    if settings.kv_cache_memory is not None:
        units_in(settings.kv_cache_memory)  # so that too small a pool is refused before the slow part

    tokenizer = load_tokenizer(folder, required=not dummy)
    placement = config.scheme, kernels.device, kernels.dtype
    weights = RandomWeights(*placement) if dummy else Checkpoint(locate(settings.model, weights=True), *placement)
    model = Decoder(Builder(config, weights, kernels, int8), progress=settings.progress)

    memory.return_freed_memory()
    units = units_in(_pool_bytes(settings, model, token_budget, max_running))
    runner = ModelRunner(model, units, token_budget, max_running)
    if settings.graphs and (recorder or (on_gpu and kernels.capturable)):
        runner.record_graphs(recorder or cuda_recorder())

    end_tokens = {*config.end_tokens, tokenizer.eos_token_id} - {None}
    model.identity = repr((weights.identity, str(kernels.dtype), int8, kernels.stored_name, config.text))
    disk = claim_directory(settings, model)
    return EngineCore(
        runner,
        tokenizer,
        Store(runner, lower_tiers(settings, runner, disk), token_budget, settings.cache_ttl),
        disk,
        defaults=Sampling(**config.sampling_defaults),
        end_tokens=frozenset(end_tokens),
        context=settings.max_model_len or pool_sizes.longest_context(config, units, sliding),
        token_budget=token_budget,
        max_running=max_running,
        streaming_budget=384 if on_gpu else 192,
        speculation=settings.speculation,
        overlap=on_gpu if settings.overlap is None else settings.overlap,
    )


def _pool_bytes(settings: EngineSettings, model: Decoder, token_budget: int, max_running: int) -> int:
    size = settings.kv_cache_memory
    if size is None:
        return memory.default_pool_bytes(model, token_budget, max_running)
    if size > (free := memory.free_bytes(model.kernels.device)):
        raise ModelError(
            f"--kv-cache-memory asks for {format_size(size)}, but {format_size(free)} are free beside the weights"
        )
    return size
