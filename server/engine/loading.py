"""From settings to a core that is ready to step."""

from pathlib import Path

import torch
from transformers import GenerationConfig

from hotzone.kernels.backend import select_kernels
from hotzone.kernels.batch import LayerKind
from hotzone.kernels.reference import Kernels
from hotzone.models.decoder import Decoder
from hotzone.models.errors import ModelError
from hotzone.models.families.catalogue import Family
from hotzone.models.families.config import ModelConfig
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
    config = ModelConfig.read(folder)  # refuses an unsupported model before its weights are downloaded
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

    generation = _generation_config(folder, config)
    declared = generation.eos_token_id
    end_tokens = {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}
    disk = claim_directory(settings, model)
    return EngineCore(
        runner,
        tokenizer,
        Store(runner, lower_tiers(settings, runner, disk), token_budget, settings.cache_ttl),
        disk,
        defaults=_sampling_defaults(generation, config.family),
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


def _generation_config(folder: Path, config: ModelConfig) -> GenerationConfig:
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config.whole)


def _sampling_defaults(generation: GenerationConfig, family: Family) -> Sampling:
    stated = generation.to_diff_dict()
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    values = {name: stated[name] for name in names if stated.get(name) is not None}
    if stated.get("do_sample") is False:
        values["temperature"] = 0.0
    elif family.temperature is not None and not stated.get("do_sample"):
        values.setdefault("temperature", family.temperature)
    return Sampling(**values)
