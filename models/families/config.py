"""What the decoder needs to know about a model, in typed fields. `parsing.py` fills them in, once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hotzone.kernels.parameters import Activation, DeltaShape
from hotzone.kernels.spans import LayerKind
from hotzone.models.families.catalogue import Family
from hotzone.models.loading.quantization import Scheme


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embeddings."""

    frequencies: tuple[float, ...]
    """For each pair of dimensions, the angle by which one position turns it. Pairs that do not turn have 0."""
    gain: float
    query_scale_beta: float
    """Ministral 3 sharpens its attention by this much each time that the context outgrows `trained_context`."""
    trained_context: int


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    window: int
    """How many tokens it sees, the newest included. 0 if it sees them all."""
    scale: float
    rope: RopeConfig | None
    """None in a NoPE layer, whose queries and keys carry no position."""
    qkv_bias: bool
    output_bias: bool
    keys_are_values: bool


@dataclass(frozen=True)
class DenseConfig:
    """A gated feed-forward network."""

    inner: int
    bias: bool = False


@dataclass(frozen=True)
class ExpertsConfig:
    """A mixture of experts, of which each token goes to a few."""

    count: int
    per_token: int
    inner: int
    rescaled: bool
    """Whether the chosen experts' shares are made to add up to 1."""
    shared: DenseConfig | None = None
    """A network that every token goes through too."""


@dataclass(frozen=True)
class LayerConfig:
    """A layer mixes each token with those before it, and then transforms each by itself."""

    kind: LayerKind
    cache_index: int
    """Its place among the layers of its kind's pool."""
    stores: bool
    """False if it only reads the keys and values of an earlier layer, whose cache index it shares."""
    mixer: AttentionConfig | DeltaShape
    dense: DenseConfig | None
    experts: ExpertsConfig | None
    """Gemma 4 has these beside a dense network. Other families have one or the other."""


@dataclass(frozen=True)
class PerLayerEmbeddingConfig:
    size: int
    vocabulary: int


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    hidden: int
    vocabulary: int
    context: int
    layers: tuple[LayerConfig, ...]
    activation: Activation
    norm_eps: float
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    per_layer_embeddings: PerLayerEmbeddingConfig | None
    tied: bool
    """Whether the head uses the embeddings' weights."""
    multimodal: bool
    scheme: Scheme | None
    """How the checkpoint is quantised."""
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    text: str
    """As the file has it, which does not vary with the version of transformers."""

    @property
    def attention(self) -> dict[LayerKind, AttentionConfig]:
        """One layer's of each kind. Layers of one kind agree in their heads and their window."""
        return {layer.kind: layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)}

    @property
    def window(self) -> int:
        return max((attention.window for attention in self.attention.values()), default=0)
