"""The shapes of well-known models, which are run with random weights, and the least work that a step of one takes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig

from hotzone.kernels.parameters import DeltaShape
from hotzone.models.families.config import ModelConfig
from hotzone.models.families.parsing import read_config
from hotzone.models.footprint import Footprint
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.rig import Rig
from hotzone.server.gpu_check.step import Skipped
from hotzone.server.sizes import GIB

_ROOM_BESIDE_WEIGHTS = 5 * GIB // 2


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


_QWEN3 = {"head_dim": 128, "max_position_embeddings": 129 * 1024}
_TIED = {"tie_word_embeddings": True}
_GEMMA_PERIOD = ["sliding_attention"] * 4 + ["full_attention"]

SHAPES = {
    "Llama-3.2-1B": _shape("llama", 16, 2048, 8192, 32, 8, 128256) | _TIED,
    "Qwen3-8B": _shape("qwen3", 36, 4096, 12288, 32, 8, 151936) | _QWEN3,
    "Qwen3-4B": _shape("qwen3", 36, 2560, 9728, 32, 8, 151936) | _QWEN3 | _TIED,
    "Qwen3-1.7B": _shape("qwen3", 28, 2048, 6144, 16, 8, 151936) | _QWEN3 | _TIED,
    "Qwen3-0.6B": _shape("qwen3", 28, 1024, 3072, 16, 8, 151936) | _QWEN3 | _TIED,
    "Qwen3.5-0.8B": _shape("qwen3_5_text", 24, 1024, 3584, 8, 2, 248320)
    | {"head_dim": 256, "linear_num_value_heads": 16, **_TIED},
    "Gemma-4-E2B": _shape("gemma4_text", 35, 1536, 6144, 8, 1, 262144)
    | {"head_dim": 256, "num_kv_shared_layers": 20, "use_double_wide_mlp": True, "layer_types": _GEMMA_PERIOD * 7},
    "Qwen3-30B-A3B, a quarter of its layers": _shape("qwen3_moe", 12, 2048, 6144, 32, 4, 151936) | {"head_dim": 128},
    "Qwen3-30B-A3B, two of its layers": _shape("qwen3_moe", 2, 2048, 6144, 32, 4, 151936) | {"head_dim": 128},
    "toy": _shape("llama", 1, 32, 64, 2, 1, 256) | {"max_position_embeddings": 512},
}


class Model(NamedTuple):
    shapes: Sequence[str]
    """Largest first."""
    quantization: Mapping[str, Any] | None = None
    few_layers: Mapping[str, Any] = {"num_hidden_layers": 2}
    """Changes that leave it every kind of layer, and so every kernel."""

    def save(self, rig: Rig, **changes: Any) -> tuple[str, EngineSettings]:
        """The name of the largest shape that fits the card, and settings that load it with those changes."""
        for name in ("toy",) if rig.toy else self.shapes:
            config = read_config(self._write(rig.scratch / name, SHAPES[name]))
            if Footprint.of(config).size(rig.half, config.scheme) + _ROOM_BESIDE_WEIGHTS <= rig.machine.free:
                folder = self._write(rig.scratch / name, SHAPES[name] | ({} if rig.toy else changes))
                # A reply of random weights soon repeats itself, and drafts would make that look fast.
                return name, EngineSettings(str(folder), load_format="dummy", speculation=False)
        raise Skipped(f"{self.shapes[-1]} does not fit the card")

    def _write(self, folder: Path, shape: Mapping[str, Any]) -> Path:
        quantization = {"quantization_config": dict(self.quantization)} if self.quantization else {}
        AutoConfig.for_model(**shape, **quantization).save_pretrained(folder)
        return folder


_DENSE = "Qwen3-8B", "Qwen3-4B", "Qwen3-1.7B", "Qwen3-0.6B"
MODELS = {
    "bf16": Model(_DENSE),
    "int4": Model(_DENSE, {"quant_method": "awq", "bits": 4, "group_size": 128}),
    "fp8": Model(_DENSE, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "experts": Model(["Qwen3-30B-A3B, a quarter of its layers", "Qwen3-30B-A3B, two of its layers"]),
    "qwen3.5": Model(["Qwen3.5-0.8B"], few_layers={"num_hidden_layers": 4}),
    # Its attention is so sharp on random weights that each further layer multiplies the differences in rounding.
    "gemma4": Model(
        ["Gemma-4-E2B"],
        few_layers={"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _GEMMA_PERIOD[-2:] * 2},
    ),
}


class Work:
    """What no engine can avoid, for 16-bit activations. Timings are reported as this work over the card's limits."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        unchosen = sum(
            (experts.count - experts.per_token) * 3 * experts.inner * config.hidden
            for layer in config.layers
            if (experts := layer.experts)
        )
        self._weights = sum(outputs * inputs for outputs, inputs in Footprint.of(config).matrices) - unchosen
        """Those that one token meets, without the head."""

    def decode_bytes(self, contexts: Sequence[int]) -> float | None:
        """Read by a step that gives each sequence one token. None if that depends on which experts they share."""
        config, scheme = self._config, self._config.scheme
        if len(contexts) > 1 and any(layer.experts for layer in config.layers):
            return None
        # As in a checkpoint, a group of 4-bit weights has a 16-bit scale and a 4-bit zero. FP8 has very few scales.
        bits = 16 if not scheme else 4 + 20 / scheme.group if scheme.bits == 4 else scheme.bits
        total = self._weights * bits / 8 + 2 * config.hidden * config.vocabulary
        for mixer in (layer.mixer for layer in config.layers):
            if isinstance(mixer, DeltaShape):
                total += 2 * 4 * mixer.state_size * len(contexts)  # A state in float32 is read, and written again.
            else:
                seen = sum(min(context, mixer.window or context) for context in contexts)
                total += 2 * 2 * mixer.kv_heads * mixer.head_size * seen
        return total

    def prefill_flops(self, tokens: int) -> float:
        """Of a prompt's products and full attention. Layers that store nothing are counted, though they are skipped."""
        mixers = [layer.mixer for layer in self._config.layers if not isinstance(layer.mixer, DeltaShape)]
        queries = sum(mixer.heads * mixer.head_size for mixer in mixers if not mixer.window)
        return 2 * tokens * (self._weights + queries * tokens)
