"""The supported families, each as its differences from Llama that its config does not state."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    name: str
    qkv_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    """Without a weight."""
    unscaled_scores: bool = False
    gated_attention: bool = False
    """Each head of `q_proj` is followed by a gate for that head's output."""
    norm_offset: float = 0.0
    """What is added to a norm's stored weight."""
    normed_outputs: bool = False
    """Attention and the feed-forward network each have a norm after them too."""
    scaled_embeddings: bool = False
    layer_scalar: bool = False
    fits_float16: bool = True
    """Whether its activations stay within the range of float16."""
    """Each layer scales the whole residual stream."""
    fused_network: bool = False
    """The feed-forward network is `shared_mlp`, which holds its gate and up projections as one matrix."""
    optional_rope: bool = False
    """Positions are rotated only if the config's `position_embedding_type` asks for it."""
    temperature: float | None = None
    """What its makers advise, for checkpoints whose generation config says nothing about sampling."""


_QWEN3_5 = Family("Qwen3.5", qk_norm=True, gated_attention=True, norm_offset=1.0)
_GEMMA3 = Family(
    "Gemma 3", qk_norm=True, norm_offset=1.0, normed_outputs=True, scaled_embeddings=True, fits_float16=False
)
_GEMMA4 = replace(_GEMMA3, name="Gemma 4", norm_offset=0.0, value_norm=True, unscaled_scores=True, layer_scalar=True)

FAMILIES = {
    "llama": Family("Llama (with SmolLM2)"),
    "mistral": Family("Mistral"),
    "ministral": Family("Mistral"),
    "ministral3": Family("Mistral"),
    "qwen2": Family("Qwen2", qkv_bias=True),
    "qwen3": Family("Qwen3", qk_norm=True),
    "qwen3_moe": Family("Qwen3-MoE", qk_norm=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, name="Qwen3.5-MoE"),
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "granite": Family("Granite", temperature=0.0),
    "granitemoehybrid": Family("Granite", fused_network=True, optional_rope=True, temperature=0.0),
    "smollm3": Family("SmolLM3"),
}
"""By the `model_type` of the text model."""
