"""Reads a transformers config. This is the only place that knows the names which each family gives its settings."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hotzone.kernels.parameters import Activation, DeltaShape
from hotzone.kernels.spans import LayerKind
from hotzone.models.errors import ModelError
from hotzone.models.families.catalogue import FAMILIES
from hotzone.models.families.config import (
    AttentionConfig,
    DenseConfig,
    ExpertsConfig,
    LayerConfig,
    ModelConfig,
    PerLayerEmbeddingConfig,
    RopeConfig,
)
from hotzone.models.loading.quantization import Scheme

# "dynamic" departs from the default only past max_position_embeddings, which is never served.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional")
_ACTIVATIONS = {"silu": Activation.SILU, "swish": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU}
_KINDS = {
    "full_attention": LayerKind.FULL,
    "sliding_attention": LayerKind.WINDOW,
    "linear_attention": LayerKind.RECURRENT,
}
_DELTA_SIZES = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
# For a model that states nothing. Drawn from the whole vocabulary, a long reply is sure to take some absurd token.
# min_p cuts that tail without the sorting that top_p needs.
_USUAL_SAMPLING = {"temperature": 0.8, "min_p": 0.05}


def read_config(folder: Path) -> ModelConfig:
    """Raises ModelError for a model that cannot be served."""
    try:
        settings, _ = PreTrainedConfig.get_config_dict(folder)
    except OSError as error:
        raise ModelError(f"cannot read {folder / 'config.json'}: {error}") from error
    kind, inner = settings.get("model_type"), settings.get("text_config") or {}
    if (inner.get("model_type", f"{kind}_text") if inner else kind) not in FAMILIES:
        name = (settings.get("architectures") or [kind])[0]
        supported = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
        raise ModelError(f"{name} (model type {kind!r}) is not supported. Supported: {supported}")
    quantization = settings.get("quantization_config") or inner.get("quantization_config")
    return _Parser(folder).model(Scheme.read(quantization) if quantization else None)


class _Parser:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._whole = AutoConfig.from_pretrained(folder)  # It may describe a vision or audio model too.
        self._source = source = self._whole.get_text_config()
        self._family = FAMILIES[source.model_type]
        usual_type = "sliding_attention" if self._option("sliding_window") else "full_attention"
        self._types = (self._option("layer_types") or [usual_type] * source.num_hidden_layers)[
            : source.num_hidden_layers
        ]

    def _option(self, name: str, default: Any = None) -> Any:
        """A setting that only some families have."""
        return getattr(self._source, name, default)

    def _refuse_if(self, present: object, what: str) -> None:
        if present:
            raise ModelError(f"this {self._family.name} model uses {what}, which is not supported")

    def model(self, scheme: Scheme | None) -> ModelConfig:
        source, option = self._source, self._option
        activation = option("hidden_activation") or source.hidden_act
        # transformers files Mamba layers under the same type as the recurrent layers that we do support.
        self._refuse_if(option("mamba_d_state") and set(self._types) != {"full_attention"}, "Mamba layers")
        self._refuse_if(self._family.fused_network and source.num_local_experts, "a mixture of experts")
        self._refuse_if(activation not in _ACTIVATIONS, f"the activation {activation!r}")
        self._refuse_if(option("use_bidirectional_attention") in (True, "all"), "attention in both directions")
        self._refuse_if(option("attn_logit_softcapping"), "capped attention scores")

        # Granite scales each layer's output by this before it joins the residual stream. We keep the whole stream
        # divided by it, which takes no work in each layer. The norms that read the stream give the same result,
        # provided that their epsilon is divided by its square.
        residual_multiplier = option("residual_multiplier") or 1.0
        per_layer_size, generation = option("hidden_size_per_layer_input"), self._generation()
        end_tokens = generation.eos_token_id
        return ModelConfig(
            family=self._family,
            hidden=source.hidden_size,
            vocabulary=source.vocab_size,
            layers=self._layers(),
            context=self._context(),
            activation=_ACTIVATIONS[activation],
            norm_eps=source.rms_norm_eps / residual_multiplier**2,
            embedding_scale=source.hidden_size**0.5
            if self._family.scaled_embeddings
            else (option("embedding_multiplier") or 1.0) / residual_multiplier,
            logit_scale=1 / (option("logits_scaling") or 1),
            logit_cap=option("final_logit_softcapping"),
            per_layer_embeddings=PerLayerEmbeddingConfig(per_layer_size, source.vocab_size_per_layer_input)
            if per_layer_size
            else None,
            tied=source.tie_word_embeddings or getattr(self._whole, "tie_word_embeddings", False),
            multimodal=self._whole is not source,
            scheme=scheme,
            end_tokens=frozenset(end_tokens if isinstance(end_tokens, list) else [end_tokens]) - {None},
            sampling_defaults=self._sampling_defaults(generation.to_diff_dict()),
            text=(self._folder / "config.json").read_text(encoding="utf-8"),
        )

    def _layers(self) -> tuple[LayerConfig, ...]:
        storing = len(self._types) - self._option("num_kv_shared_layers", 0)
        layers: list[LayerConfig] = []
        for number, name in enumerate(self._types):
            self._refuse_if(name not in _KINDS, f"layers of the type {name!r}")
            kind, stores = _KINDS[name], number < storing
            earlier = sum(layer.stores and layer.kind is kind for layer in layers)
            experts = self._experts(number)
            has_dense = not experts or self._option("enable_moe_block")
            layers.append(
                LayerConfig(
                    kind=kind,
                    cache_index=earlier if stores else earlier - 1,
                    stores=stores,
                    mixer=self._delta_shape() if kind is LayerKind.RECURRENT else self._attention(number),
                    dense=self._dense(number, stores=stores) if has_dense else None,
                    experts=experts,
                )
            )
        shapes = {
            (layer.kind, layer.mixer.kv_heads, layer.mixer.head_size)
            for layer in layers
            if isinstance(layer.mixer, AttentionConfig)
        }
        self._refuse_if(len(shapes) > len({kind for kind, *_ in shapes}), "heads that differ between layers of a kind")
        return tuple(layers)

    def _delta_shape(self) -> DeltaShape:
        return DeltaShape(*(self._option(f"linear_{name}") for name in _DELTA_SIZES))

    def _attention(self, number: int) -> AttentionConfig:
        layer, family, option = self._source.per_layer_config[number], self._family, self._option
        head_size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        is_windowed, bias = _KINDS[self._types[number]] is LayerKind.WINDOW, option("attention_bias", False)
        scale = option("attention_multiplier") or option("query_pre_attn_scalar", head_size) ** -0.5
        rotates = not family.optional_rope or self._source.position_embedding_type == "rope"
        if rotating := option("no_rope_layers"):  # Despite its name, 1 marks a layer that has RoPE.
            rotates = rotating[number]
        return AttentionConfig(
            heads=self._source.num_attention_heads,
            kv_heads=layer.num_key_value_heads,
            head_size=head_size,
            window=option("sliding_window") if is_windowed else 0,
            scale=1.0 if family.unscaled_scores else scale,
            rope=self._rope(number, head_size) if rotates else None,
            qkv_bias=bias or family.qkv_bias,
            output_bias=bias,
            keys_are_values=bool(option("attention_k_eq_v")) and not is_windowed,
        )

    def _rope_parameters(self, number: int) -> dict[str, Any]:
        parameters = self._source.per_layer_config[number].rope_parameters
        return parameters.get(self._types[number], parameters)

    def _rope(self, number: int, head_size: int) -> RopeConfig:
        layer, parameters = self._source.per_layer_config[number], self._rope_parameters(number)
        method, layer_type = parameters["rope_type"], self._types[number]
        self._refuse_if(method not in _ROPE_TYPES, f"RoPE scaling {method!r} (supported: {', '.join(_ROPE_TYPES)})")
        if method == "default":
            turned = int(head_size * parameters.get("partial_rotary_factor", 1))
            frequencies, gain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, turned, 2) / turned), 1.0
        else:
            own_type = layer_type if layer_type in layer.rope_parameters else None
            frequencies, gain = ROPE_INIT_FUNCTIONS[method](layer, layer_type=own_type)
        return RopeConfig(
            frequencies=tuple(frequencies.tolist()),
            gain=gain,
            query_scale_beta=parameters.get("llama_4_scaling_beta") or 0.0,
            trained_context=parameters.get("original_max_position_embeddings") or 0,
        )

    def _context(self) -> int:
        rope, context = self._rope_parameters(len(self._types) - 1), self._source.max_position_embeddings
        if rope["rope_type"] != "yarn":
            return context
        # Qwen's model cards turn YaRN on without raising max_position_embeddings.
        return max(context, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))

    def _dense(self, number: int, *, stores: bool) -> DenseConfig:
        layer = self._source.per_layer_config[number]
        inner = layer.shared_intermediate_size if self._family.fused_network else layer.intermediate_size
        is_wide = self._option("use_double_wide_mlp") and not stores
        return DenseConfig(2 * inner if is_wide else inner, self._option("mlp_bias", False))

    def _experts(self, number: int) -> ExpertsConfig | None:
        source, option = self._source, self._option
        if option("enable_moe_block"):
            return ExpertsConfig(source.num_experts, source.top_k_experts, source.moe_intermediate_size, rescaled=True)
        is_sparse = (number + 1) % option("decoder_sparse_step", 1) == 0 and number not in option("mlp_only_layers", ())
        if not (option("num_experts_per_tok") and is_sparse):
            return None
        shared = option("shared_expert_intermediate_size")
        return ExpertsConfig(
            count=source.num_experts,
            per_token=source.num_experts_per_tok,
            inner=source.moe_intermediate_size,
            rescaled=option("norm_topk_prob", True),
            shared=DenseConfig(shared) if shared else None,
        )

    def _generation(self) -> GenerationConfig:
        if (self._folder / "generation_config.json").is_file():
            return GenerationConfig.from_pretrained(self._folder)
        return GenerationConfig.from_model_config(self._whole)

    def _sampling_defaults(self, stated: dict[str, Any]) -> dict[str, float]:
        values = {name: stated[name] for name in _SAMPLING if stated.get(name) is not None}
        if stated.get("do_sample") is False:
            values["temperature"] = 0.0
        elif self._family.temperature is not None and not stated.get("do_sample"):
            values.setdefault("temperature", self._family.temperature)
        return values if values.keys() - {"repetition_penalty"} else _USUAL_SAMPLING | values
