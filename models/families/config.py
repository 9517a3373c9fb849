"""What the decoder needs to know about a model, read from its transformers config."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, PreTrainedConfig

from hotzone.kernels.batch import LayerKind
from hotzone.kernels.parameters import Activation, DeltaShape
from hotzone.models.errors import ModelError
from hotzone.models.families.catalogue import FAMILIES, Family
from hotzone.models.loading.quantization import Scheme

# "dynamic" departs from the default only past max_position_embeddings, which is never served.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional")
_ACTIVATIONS = {"silu": Activation.SILU, "swish": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU}
_KINDS = {
    "full_attention": LayerKind.FULL,
    "sliding_attention": LayerKind.WINDOW,
    "linear_attention": LayerKind.RECURRENT,
}


class LayerConfig(NamedTuple):
    source: PreTrainedConfig
    type: str
    """As transformers names it."""
    kind: LayerKind
    cache_index: int
    """Its place among the layers of its kind's pool."""
    stores: bool
    """False if it only reads the keys and values of the layer whose cache_index it shares."""
    rotates: bool
    """False for a NoPE layer, whose queries and keys carry no position."""

    @property
    def kv_heads(self) -> int:
        return self.source.num_key_value_heads

    @property
    def head_size(self) -> int:
        return getattr(self.source, "head_dim", None) or self.source.hidden_size // self.source.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        return self.source.rope_parameters.get(self.type, self.source.rope_parameters)


@dataclass(frozen=True)
class ModelConfig:
    whole: PreTrainedConfig
    """Of the checkpoint, which may hold a vision or audio model too."""
    source: PreTrainedConfig
    """Of the text model."""
    family: Family
    scheme: Scheme | None
    text: str
    """As the file has it, which does not vary with the version of transformers."""

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        try:
            settings, _ = PreTrainedConfig.get_config_dict(folder)
        except OSError as error:
            raise ModelError(f"cannot read {folder / 'config.json'}: {error}") from error
        kind, inner = settings.get("model_type"), settings.get("text_config") or {}
        if (inner.get("model_type", f"{kind}_text") if inner else kind) not in FAMILIES:
            name = (settings.get("architectures") or [kind])[0]
            supported = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
            raise ModelError(f"{name} (model type {kind!r}) is not supported. Supported: {supported}")
        whole = AutoConfig.from_pretrained(folder)
        source = whole.get_text_config()
        quantization = settings.get("quantization_config") or inner.get("quantization_config")
        scheme, text = quantization and Scheme.read(quantization), (folder / "config.json").read_text(encoding="utf-8")
        config = cls(whole, source, FAMILIES[source.model_type], scheme or None, text)
        if problem := config._unsupported_option():
            raise ModelError(f"this {config.family.name} model uses {problem}, which is not supported")
        return config

    def _unsupported_option(self) -> str | None:
        # transformers files Mamba layers under the same type as the recurrent layers that we do support.
        if self.option("mamba_d_state") and set(self.source.layer_types) != {"full_attention"}:
            return "Mamba layers"
        if self.family.fused_network and self.source.num_local_experts:
            return "a mixture of experts"
        if unknown := set(self.option("layer_types") or ()) - _KINDS.keys():
            return f"layers of the type {min(unknown)!r}"
        if unknown := {layer.rope["rope_type"] for layer in self.layers} - set(_ROPE_TYPES):
            return f"RoPE scaling {min(unknown)!r} (supported: {', '.join(_ROPE_TYPES)})"
        shapes = {(layer.kind, layer.kv_heads, layer.head_size) for layer in self.layers}
        problems = {
            f"the activation {self._activation_name!r}": self._activation_name not in _ACTIVATIONS,
            "attention in both directions": self.option("use_bidirectional_attention") in (True, "all"),
            "capped attention scores": self.option("attn_logit_softcapping"),
            "heads that differ between layers of one kind": len(shapes) > len({kind for kind, *_ in shapes}),
        }
        return next((problem for problem, present in problems.items() if present), None)

    def option(self, name: str, default: Any = None) -> Any:
        """A setting that only some families have."""
        return getattr(self.source, name, default)

    @cached_property
    def layers(self) -> list[LayerConfig]:
        count = self.source.num_hidden_layers
        types = self.option("layer_types") or ["sliding_attention" if self.window else "full_attention"] * count
        storing = count - self.option("num_kv_shared_layers", 0)
        has_rope = not self.family.optional_rope or self.source.position_embedding_type == "rope"
        rotating = self.option("no_rope_layers") or [has_rope] * count  # despite its name, 1 marks a layer with RoPE
        layers: list[LayerConfig] = []
        for number, name in enumerate(types[:count]):
            kind, stores = _KINDS[name], number < storing
            cache_index = sum(layer.stores and layer.kind is kind for layer in layers) - (not stores)
            layers.append(
                LayerConfig(
                    self.source.per_layer_config[number], name, kind, cache_index, stores, bool(rotating[number])
                )
            )
        return layers

    @property
    def residual_multiplier(self) -> float:
        """Granite scales each layer's output by this before adding it to the residual stream.

        We keep the whole stream divided by it, which takes no work in each layer. The norms that read
        the stream give the same result, provided that their epsilon is divided by its square.
        """
        return self.option("residual_multiplier") or 1.0

    @property
    def norm_eps(self) -> float:
        return self.source.rms_norm_eps / self.residual_multiplier**2

    def embedding_scale(self, dtype: torch.dtype) -> float:
        if self.family.scaled_embeddings:
            return torch.tensor(self.hidden**0.5, dtype=dtype).item()  # rounded, as it was in training
        return (self.option("embedding_multiplier") or 1.0) / self.residual_multiplier

    def attention_scale(self, layer: LayerConfig) -> float:
        if self.family.unscaled_scores:
            return 1.0
        return self.option("attention_multiplier") or self.option("query_pre_attn_scalar", layer.head_size) ** -0.5

    @property
    def window(self) -> int:
        return self.option("sliding_window") or 0

    @property
    def hidden(self) -> int:
        return self.source.hidden_size

    @property
    def heads(self) -> int:
        return self.source.num_attention_heads

    @property
    def vocabulary(self) -> int:
        return self.source.vocab_size

    @property
    def _activation_name(self) -> str:
        return self.option("hidden_activation") or self.source.hidden_act

    @property
    def activation(self) -> Activation:
        return _ACTIVATIONS[self._activation_name]

    @property
    def delta_shape(self) -> DeltaShape:
        names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
        return DeltaShape(*(self.option(f"linear_{name}") for name in names))

    @property
    def context(self) -> int:
        rope = self.layers[-1].rope
        # Qwen's model cards turn YaRN on without raising max_position_embeddings.
        stretched = (
            rope["original_max_position_embeddings"] * (rope["factor"] or 1) if rope["rope_type"] == "yarn" else 0
        )
        return max(self.source.max_position_embeddings, int(stretched))
