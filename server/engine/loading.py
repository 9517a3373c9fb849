"""From settings to an engine core that is ready to step."""

import errno
import logging
import pickle
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerFast

from hotzone.kernels.backend import select_kernels
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE, LayerKind
from hotzone.models.decoder import Decoder
from hotzone.models.errors import ModelError
from hotzone.models.families.config import ModelConfig
from hotzone.models.families.parsing import read_config
from hotzone.models.footprint import Footprint
from hotzone.models.loading.builder import Builder
from hotzone.models.loading.hub import locate
from hotzone.models.loading.weights import Checkpoint, RandomWeights
from hotzone.models.states import states_of
from hotzone.models.tokenizer import TokenBytes, load_tokenizer
from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.managers.attention import AttentionManager
from hotzone.server.cache.managers.recurrent import RecurrentManager
from hotzone.server.cache.tiers.directory import CacheDirectory
from hotzone.server.cache.tiers.disk import DiskTier
from hotzone.server.cache.tiers.identity import Fingerprint, identify, stamp, stored_name
from hotzone.server.cache.tiers.tier import HostTier, Tier
from hotzone.server.engine.core import CoreSettings, EngineCore
from hotzone.server.engine.execution import budgets, memory, pool_sizes
from hotzone.server.engine.execution.copy_stream import staging_bytes
from hotzone.server.engine.execution.graphs import GraphRecorder, cuda_recorder
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.messages import Ready, StoredCache
from hotzone.server.engine.output.grammar import GrammarCompiler
from hotzone.server.engine.output.request_state import ReplyRules
from hotzone.server.engine.request import Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.heap import return_freed_memory

log = logging.getLogger("hotzone")

_NEED_LESS = "lower --max-num-batched-tokens or --max-num-seqs, or choose a smaller or quantised model"


class Loaded(NamedTuple):
    core: EngineCore
    runner: ModelRunner
    ready: Ready


class _Vocabulary(NamedTuple):
    """What the core needs of a tokenizer. The tokenizer itself takes ten times the memory, so it is not kept."""

    pickled_tokenizer: bytes
    spellings: list[bytes]
    end_tokens: frozenset[int]

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerFast, config: ModelConfig) -> "_Vocabulary":
        spellings = list(map(TokenBytes(tokenizer).as_text, range(config.vocabulary)))
        return cls(pickle.dumps(tokenizer), spellings, config.end_tokens | {tokenizer.eos_token_id} - {None})


def load(settings: EngineSettings, kernels: Kernels | None = None, recorder: GraphRecorder | None = None) -> Loaded:
    """Raises ValueError, with one line for the user, if the settings cannot be served."""
    try:
        with torch.inference_mode():
            return _load(settings, kernels, recorder)
    except (MemoryError, torch.OutOfMemoryError) as error:
        advice = "lower --kv-cache-memory, or " * (settings.kv_cache_memory is not None) + _NEED_LESS
        raise ModelError(f"memory ran out while loading ({str(error).partition('. ')[0]}): {advice}") from error


def _load(settings: EngineSettings, kernels: Kernels | None, recorder: GraphRecorder | None) -> Loaded:
    # Whatever can be refused from the config alone is refused before the weights are downloaded.
    config = read_config(folder := locate(settings.model, weights=False))
    kernels = kernels or select_kernels(settings.device, settings.dtype, float16_is_safe=config.family.fits_float16)
    on_gpu, dummy, int8 = kernels.device.type == "cuda", settings.load_format == "dummy", bool(settings.quantization)
    if on_gpu:
        torch.cuda.set_device(kernels.device)
    limits, held_by_others = budgets.step_limits(settings, kernels.device), memory.held_by_others(kernels.device)
    if (settings.max_model_len or 0) > config.context:
        raise ModelError(
            f"--max-model-len {settings.max_model_len} is more than the model's {config.context} positions"
        )
    footprint, states = Footprint.of(config), states_of(config, kernels.dtype)
    memory.refuse_if_too_large(footprint, config.scheme, kernels, int8=int8)
    sliding = pool_sizes.sliding_blocks(config, limits.tokens)
    advice = _advice_for_a_larger_pool(settings, on_gpu=on_gpu)
    if settings.kv_cache_memory is not None:
        pool_sizes.share_out(settings.kv_cache_memory, states, sliding, settings.max_model_len, advice)

    vocabulary = _Vocabulary.of(load_tokenizer(folder, required=not dummy), config)
    placement = config.scheme, kernels.device, kernels.dtype
    weights = RandomWeights(*placement) if dummy else Checkpoint(locate(settings.model, weights=True), *placement)
    stamps = {file: stamp(file) for file in weights.files}
    model = Decoder(Builder(config, weights, kernels, int8), progress=settings.progress)
    return_freed_memory()

    block_bytes = {kind: state.size for kind, state in states.items()}
    has_tiers = on_gpu and (settings.host_cache_memory != 0 or settings.cache_dir)
    staging = staging_bytes(block_bytes, kernels.device) if has_tiers else 0
    pool_bytes = budgets.pool_bytes(settings, model, limits, staging=staging, held_by_others=held_by_others)
    blocks = pool_sizes.share_out(pool_bytes, states, sliding, settings.max_model_len, advice)
    host_bytes = memory.host_tier_bytes(settings.host_cache_memory, kernels.device, beside=pool_bytes)
    shares = _shares(blocks, block_bytes)
    host_slots = {kind: int(host_bytes * shares[kind]) // block_bytes[kind] for kind in blocks if host_bytes}
    runner = ModelRunner(model, blocks, limits, host_slots)
    if settings.graphs and (recorder or (on_gpu and kernels.capturable)):
        runner.record_graphs(recorder or cuda_recorder(kernels.device))
    elif on_gpu:  # Each size of step may take other kernels, and none should be compiled while a request waits.
        for layout in runner.layouts:
            runner.run_padding(layout)

    fingerprint = Fingerprint(stamps, str(kernels.dtype), int8, kernels.stored_name, config.text)
    tiers: dict[LayerKind, list[Tier]] = {kind: [HostTier(kind, slots)] for kind, slots in host_slots.items()}
    identity, stored_cache = "", None
    with ExitStack() as on_error:
        if directory := _open_directory(settings):
            on_error.callback(directory.close)
            identity = identify(fingerprint, directory)
            stored_cache = StoredCache(directory.path, directory.limit, stored_name(identity))
            for kind, size in block_bytes.items():
                disk = DiskTier(kind, directory, model=stored_cache.model, block_bytes=size, share=shares[kind])
                tiers.setdefault(kind, []).append(disk)
        on_error.pop_all()
    managers = [
        _manager(kind, BlockPool(size), tiers.get(kind, []), window=config.window, token_budget=limits.tokens)
        for kind, size in blocks.items()
    ]

    ready = Ready(
        pickled_tokenizer=vocabulary.pickled_tokenizer,
        family=config.family.name,
        parameters=footprint.parameters,
        device=str(kernels.device),
        dtype=str(kernels.dtype).removeprefix("torch."),
        vocabulary=config.vocabulary,
        context=settings.max_model_len or pool_sizes.longest_context(config, blocks, sliding),
        window=config.window,
        block_bytes=block_bytes,
        end_tokens=vocabulary.end_tokens,
        defaults=Sampling(**config.sampling_defaults),
        stored_cache=stored_cache,
    )
    core_settings = CoreSettings(
        rules=ReplyRules(ready.context, ready.end_tokens, vocabulary.spellings.__getitem__),
        limits=limits,
        streaming_budget=384 if on_gpu else 192,
        speculation=settings.speculation,
        overlap=on_gpu if settings.overlap is None else settings.overlap,
        paces_prefill=on_gpu,
        ttl=settings.cache_ttl,
    )
    cache = KVCache(managers, BLOCK_SIZE, identity, directory)
    grammars = GrammarCompiler(vocabulary.pickled_tokenizer, vocabulary.spellings, ready.end_tokens)
    core = EngineCore(runner, cache, core_settings, grammars.compile)
    return Loaded(core, runner, ready)


def _advice_for_a_larger_pool(settings: EngineSettings, *, on_gpu: bool) -> str:
    """Unless a flag limits it, a card's pool already has all that the weights and the steps leave."""
    if settings.kv_cache_memory is not None or not on_gpu:
        return "raise --kv-cache-memory"
    return "raise --gpu-memory-utilization" if (settings.gpu_memory_utilization or 1) < 1 else _NEED_LESS


def _shares(blocks: Mapping[LayerKind, int], block_bytes: Mapping[LayerKind, int]) -> dict[LayerKind, float]:
    """A lower tier's room is shared among the kinds of layer as the device's is."""
    total = sum(blocks[kind] * block_bytes[kind] for kind in blocks)
    return {kind: blocks[kind] * block_bytes[kind] / total for kind in blocks}


def _manager(
    kind: LayerKind, pool: BlockPool, tiers: list[Tier], *, window: int, token_budget: int
) -> AttentionManager | RecurrentManager:
    if kind is LayerKind.RECURRENT:
        return RecurrentManager(pool, BLOCK_SIZE, tiers)
    if kind is LayerKind.WINDOW:
        return AttentionManager(pool, BLOCK_SIZE, tiers, window=window, step=max(2, token_budget))
    return AttentionManager(pool, BLOCK_SIZE, tiers)


def _open_directory(settings: EngineSettings) -> CacheDirectory | None:
    if settings.cache_dir is None:
        return None
    try:
        return CacheDirectory(settings.cache_dir, settings.disk_cache_size)
    except BlockingIOError:
        log.warning("Another server is using %s, so this one keeps no cache on disk", settings.cache_dir)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise ModelError(f"cannot use --cache-dir {settings.cache_dir}: {error.strerror}") from error
        log.warning("The disk of %s is full, so no cache is kept there", settings.cache_dir)
    return None
