"""From settings to a core that is ready to step."""

import errno
import hashlib
import math
from pathlib import Path

import torch
from transformers import GenerationConfig

from hotzone.kernels.batch import BLOCK_SIZE
from hotzone.kernels.reference import Kernels
from hotzone.kernels.selection import select_kernels
from hotzone.models.config import ModelConfig, ModelError
from hotzone.models.decoder import Decoder
from hotzone.models.hub import locate
from hotzone.models.tokenizer import load_tokenizer
from hotzone.models.weights import Checkpoint, RandomWeights
from hotzone.server.cache.files import CacheDirectory
from hotzone.server.cache.tiers import Tier
from hotzone.server.engine.core import Core, log
from hotzone.server.engine.disk_tier import Disk, DiskTier
from hotzone.server.engine.graphs import Recorder, cuda_recorder
from hotzone.server.engine.host_tier import HostTier
from hotzone.server.engine.memory import GIB, default_pool_bytes, free_bytes
from hotzone.server.engine.request import Sampling
from hotzone.server.engine.runner import Runner
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.engine.store import Store


def load(settings: EngineSettings, kernels: Kernels | None = None, recorder: Recorder | None = None) -> Core:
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
    tokenizer = load_tokenizer(folder, required=not dummy)
    placement = kernels.device, kernels.dtype
    weights = RandomWeights(*placement) if dummy else Checkpoint(locate(settings.model, weights=True), *placement)
    model = Decoder(config, weights, kernels, int8=settings.quantization == "int8", progress=settings.progress)

    token_budget = settings.token_budget or (8192 if on_gpu else 512)
    max_running = min(token_budget, settings.max_running or (256 if on_gpu else 64))
    blocks = _pool_blocks(settings, model, token_budget, max_running)
    runner = Runner(model, blocks, token_budget, max_running)
    if settings.graphs and (recorder or (on_gpu and kernels.capturable)):
        runner.record_graphs(recorder or cuda_recorder())

    generation = _generation_config(folder, config)
    declared = generation.eos_token_id
    end_tokens = {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}
    disk = _claim_directory(settings, model)
    return Core(
        runner,
        tokenizer,
        Store(runner, _lower_tiers(settings, runner, disk), settings.cache_ttl),
        disk,
        defaults=_sampling_defaults(generation),
        end_tokens=frozenset(end_tokens),
        context=settings.max_model_len or min(config.context, blocks * BLOCK_SIZE),
        token_budget=token_budget,
        max_running=max_running,
        streaming_budget=384 if on_gpu else 192,
        speculation=settings.speculation,
        overlap=on_gpu if settings.overlap is None else settings.overlap,
    )


def _claim_directory(settings: EngineSettings, model: Decoder) -> Disk | None:
    if settings.cache_dir is None:
        return None
    try:
        directory = CacheDirectory(settings.cache_dir.expanduser())
    except BlockingIOError:
        log.warning("Another server is using %s, so this one keeps no cache on disk", settings.cache_dir)
        return None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise ModelError(f"cannot use --cache-dir {settings.cache_dir}: {error.strerror}") from error
        log.warning("The disk of %s is full, so no cache is kept there", settings.cache_dir)
        return None
    return Disk(directory, settings.disk_cache_size, hashlib.sha256(model.identity.encode()).hexdigest())


def _lower_tiers(settings: EngineSettings, runner: Runner, disk: Disk | None) -> list[Tier]:
    free = free_bytes(torch.device("cpu"))
    host = settings.host_cache_memory
    if host is None:
        host = min(32 * GIB, free // 4) if runner.pool.is_cuda else 0
    elif host > free:
        raise ModelError(f"--host-cache-memory asks for {host:,} bytes, but {free:,} are free")
    tiers: list[Tier] = [HostTier(runner.pool, host)] if host else []
    return tiers + ([DiskTier(runner.pool, runner.model.kernels, disk)] if disk else [])


def _pool_blocks(settings: EngineSettings, model: Decoder, token_budget: int, max_running: int) -> int:
    size = settings.kv_cache_memory
    if size is None:
        size = max(0, default_pool_bytes(model, token_budget, max_running))
    elif size > (free := free_bytes(model.kernels.device)):
        raise ModelError(f"--kv-cache-memory asks for {size:,} bytes, but {free:,} are free beside the weights")
    block_bytes = model.config.layers * math.prod(model.block_shape) * model.kernels.dtype.itemsize
    tokens = settings.max_model_len or BLOCK_SIZE
    needed = -(-tokens // BLOCK_SIZE) * block_bytes
    if size < needed:
        advice = "raise --kv-cache-memory" + (" or lower --max-model-len" if settings.max_model_len else "")
        raise ModelError(f"the KV pool has {size:,} bytes, but {tokens:,} tokens need {needed:,}: {advice}")
    return size // block_bytes


def _generation_config(folder: Path, config: ModelConfig) -> GenerationConfig:
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config.source)


def _sampling_defaults(generation: GenerationConfig) -> Sampling:
    stated = generation.to_diff_dict()
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    values = {name: stated[name] for name in names if stated.get(name) is not None}
    if stated.get("do_sample") is False:
        values["temperature"] = 0.0
    return Sampling(**values)
