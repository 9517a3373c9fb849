"""The two halves of a decoder layer, each with its norms."""

from hotzone.kernels.parameters import DeltaShape
from hotzone.models.families.config import LayerConfig
from hotzone.models.layers.feed_forward import feed_forward
from hotzone.models.layers.mixers import Attention, DeltaNet
from hotzone.models.layers.stream import Stream
from hotzone.models.loading.builder import Builder


class MixerSublayer:
    """Lets each token take in those before it, and stores its states in the cache."""

    def __init__(self, build: Builder, layer: LayerConfig) -> None:
        self._norm, self._kind, self._cache_index = build.kernels.rms_norm, layer.kind, layer.cache_index
        self._before = build.norm("input_layernorm")
        self._mixer: DeltaNet | Attention
        if isinstance(layer.mixer, DeltaShape):
            self._mixer = DeltaNet(build.within("linear_attn"), layer.mixer)
        else:
            self._mixer = Attention(build.within("self_attn"), layer, layer.mixer)
        self._after = build.norm("post_attention_layernorm") if build.config.family.normed_outputs else None

    def __call__(self, stream: Stream) -> None:
        x = self._norm(stream.update, self._before, stream.residual)
        x = self._mixer(x, stream.caches[self._kind][self._cache_index], stream.batch)
        stream.update = self._norm(x, self._after) if self._after else x


class FeedForwardSublayer:
    """Transforms each token by itself."""

    def __init__(self, build: Builder, layer: LayerConfig) -> None:
        self._norm, normed = build.kernels.rms_norm, build.config.family.normed_outputs
        self._before = build.norm("pre_feedforward_layernorm" if normed else "post_attention_layernorm")
        self._after = build.norm("post_feedforward_layernorm") if normed else None
        self._network = feed_forward(build, layer)

    def __call__(self, stream: Stream) -> None:
        x = self._network(self._norm(stream.update, self._before, stream.residual), stream.residual)
        stream.update = self._norm(x, self._after) if self._after else x


class StreamScale:
    """Gemma 4 ends each layer by scaling the whole stream."""

    def __init__(self, build: Builder) -> None:
        self._scalar = build.small("layer_scalar", 1)

    def __call__(self, stream: Stream) -> None:
        stream.residual *= self._scalar
        stream.update *= self._scalar
