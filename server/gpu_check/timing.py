"""Speed on random weights of well-known shapes, as a share of what the card can do."""

import asyncio
import gc
import json
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig

from hotzone.kernels.spans import BLOCK_SIZE, LayerKind, Span
from hotzone.kernels.trials import Heads, attention_metadata
from hotzone.models.families.parsing import read_config
from hotzone.models.footprint import Footprint
from hotzone.server.cache.hashing import Scope
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Finish, Request, Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.rig import Rig
from hotzone.server.measure.speed import Speed, measure
from hotzone.server.measure.targets import InProcess


def _shape(family: str, layers: int, hidden: int, inner: int, heads: int, kv: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": hidden // heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 40960,
    }


SHAPES = {
    "Llama-3.2-1B": _shape("llama", 16, 2048, 8192, 32, 8, 128256) | {"tie_word_embeddings": True},
    "Qwen3-8B": _shape("qwen3", 36, 4096, 12288, 32, 8, 151936),
    "Qwen3.5-0.8B": _shape("qwen3_5_text", 24, 1024, 3584, 8, 2, 248320)
    | {"head_dim": 256, "linear_num_value_heads": 16, "tie_word_embeddings": True},
    "Gemma-4-E2B": _shape("gemma4_text", 35, 1536, 6144, 8, 1, 262144)
    | {"head_dim": 256, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    "Qwen3-30B-A3B, a quarter of its layers": _shape("qwen3_moe", 12, 2048, 6144, 32, 4, 151936) | {"head_dim": 128},
}
TOY_SHAPES = {"toy": _shape("llama", 1, 32, 64, 2, 1, 256)}


class Ceilings(NamedTuple):
    bandwidth: float
    """Bytes read in a second."""
    matmul: float
    """FLOPs in a second."""

    @classmethod
    def measure(cls, rig: Rig) -> "Ceilings":
        side = 64 if rig.toy else 8192
        square = torch.randn(side, side, device=rig.device, dtype=rig.half)
        data = torch.ones(8 * side * side, device=rig.device)
        return cls(data.nbytes / rig.seconds(data.sum), 2 * side**3 / rig.seconds(lambda: square @ square))


def save_shape(scratch: Path, name: str, shape: dict[str, Any]) -> EngineSettings:
    AutoConfig.for_model(**shape).save_pretrained(scratch / name)
    return EngineSettings(str(scratch / name), load_format="dummy", speculation=False)


def models(rig: Rig, scratch: Path, ceilings: Ceilings) -> Iterator[str]:
    contexts, tokens, streams, runs = ([20], 2, 2, 1) if rig.toy else ([512, 8192], 128, 32, 3)
    for name, shape in (TOY_SHAPES if rig.toy else SHAPES).items():
        gc.collect()  # the pool is sized from free memory, so the last engine must be gone
        with rig.engine(save_shape(scratch, name, shape), rig.half) as engine:
            for context in contexts:
                # The first run compiles what this length needs.
                _, *timed = (asyncio.run(measure(InProcess(engine), context, tokens, streams)) for _ in range(runs + 1))
                yield _describe(name, engine, Speed.median(timed), streams, ceilings)
        del engine


def _describe(name: str, engine: Engine, speed: Speed, streams: int, ceilings: Ceilings) -> str:
    """The shares are given where every token meets every weight: not with experts, or layers that prefill skips."""
    config, prefill_share, decode_share = read_config(Path(engine.settings.model)), "", ""
    if all(layer.stores and not layer.experts for layer in config.layers):
        full = config.attention[LayerKind.FULL]
        weights = sum(outputs * inputs for outputs, inputs in Footprint.of(config).matrices)
        queries = sum(layer.kind is LayerKind.FULL for layer in config.layers) * full.heads * full.head_size
        flops = 2 * (weights + queries * speed.context)
        read = 2 * (weights + config.hidden * config.vocabulary) + engine.state_bytes(speed.context)
        prefill_share = f" ({speed.prefill * flops / ceilings.matmul:.0%} of matmul)"
        decode_share = f" ({speed.decode * read / ceilings.bandwidth:.0%} of bandwidth)"
    return (
        f"{name} at {speed.context:,}: prefill {speed.prefill:,.0f} tokens/s{prefill_share}, "
        f"decode {speed.decode:,.0f}{decode_share}, {streams} streams {speed.concurrent_decode:,.0f}"
    )


def sample_session(rig: Rig, scratch: Path, ceilings: Ceilings) -> Iterator[str]:
    """The prompts of `hotzone replay`'s sample, which were tokenised beforehand. A toy keeps every 64th token."""
    name, shape = next(iter((TOY_SHAPES if rig.toy else SHAPES).items()))
    stride = 64 if rig.toy else 1
    modes = json.loads(Path(__file__).with_name("sample_tokens.json").read_bytes())
    gc.collect()
    with rig.engine(
        replace(save_shape(scratch, name, shape), kv_cache_memory=2**22 if rig.toy else 2**30), rig.half
    ) as engine:
        for mode, turns in modes.items():
            for attempt in ("timed",) if rig.toy else ("compiling", "timed"):
                tokens: list[int] = []
                finishes: list[Finish] = []
                for turn in turns:
                    tokens = tokens[: turn["kept"]] + [token % shape["vocab_size"] for token in turn["new"]]
                    (output,) = engine.generate(Request(tokens[::stride], Sampling(max_tokens=1), Scope(mode, attempt)))
                    finishes += filter(None, [output.finish])
            reused = sum(finish.reused_tokens for finish in finishes)
            computed = sum(finish.prompt_tokens for finish in finishes) - reused
            yield (
                f"sample session on {name}, {mode}: {computed:,} tokens "
                f"computed, {engine.state_bytes(reused):,} bytes reused, "
                f"{1000 * sum(finish.prefill_seconds for finish in finishes):,.1f} ms of prefill"
            )


def attention(rig: Rig, scratch: Path, ceilings: Ceilings) -> Iterator[str]:
    """With the 8B shape's heads, over scattered blocks."""
    heads, prefill, context = (Heads(2, 1, 16), 64, 128) if rig.toy else (Heads(32, 8, 128), 8192, 32768)
    kernels, blocks = rig.kernels(rig.half), random.sample(range(context // BLOCK_SIZE), context // BLOCK_SIZE)
    kv = kernels.zeros(len(blocks), heads.kv, 2, BLOCK_SIZE, heads.size).normal_()
    queries = kernels.zeros(prefill, heads.queries, heads.size).normal_()

    def seconds(span: Span) -> float:
        metadata = attention_metadata(kernels, heads, [span])
        return rig.seconds(lambda: kernels.attention(queries[: len(span.tokens)], kv, metadata, heads.size**-0.5))

    flat = queries.transpose(0, 1)[None].contiguous()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = rig.seconds(lambda: functional.scaled_dot_product_attention(flat, flat, flat, is_causal=True))
    ratio = flash / seconds(Span([0] * prefill, 0, blocks))
    yield f"paged prefill attention at {prefill:,}: {ratio:.2f} times as fast as flash attention"
    share = kv.nbytes / seconds(Span([0], context - 1, blocks)) / ceilings.bandwidth
    yield f"decode attention at {context:,}: {share:.0%} of bandwidth"


STEPS = (models, sample_session, attention)
