"""From tokens to vectors: once at the start, and in the small Gemma 4 models again for each layer."""

import torch
from torch import Tensor

from hotzone.kernels.parameters import Linear
from hotzone.models.families.config import PerLayerEmbeddingConfig
from hotzone.models.layers.stream import Stream
from hotzone.models.loading.builder import Builder, Projection


class Embedding:
    def __init__(self, build: Builder, look_up: Linear) -> None:
        self._look_up, self._scale = look_up, build.config.embedding_scale
        if build.config.family.scaled_embeddings:  # Gemma was trained with its scale rounded to the model's dtype.
            self._scale = torch.tensor(self._scale, dtype=build.kernels.dtype).item()

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self._look_up(tokens)
        return x if self._scale == 1 else x.mul_(self._scale)


class PerLayerEmbeddings:
    """Gives each token one more small embedding for every layer, side by side in `stream.per_layer_embeddings`."""

    def __init__(self, build: Builder, config: PerLayerEmbeddingConfig) -> None:
        width, self._size, self._kernels = len(build.config.layers) * config.size, config.size, build.kernels
        self._table = build.table("embed_tokens_per_layer", config.vocabulary, width)
        self._project = build.linear(build.config.hidden, Projection("per_layer_model_projection", width))
        self._norm = build.norm("per_layer_projection_norm", config.size)

    def __call__(self, stream: Stream) -> None:
        projected = self._project(stream.update).mul_(stream.update.shape[1] ** -0.5)
        normed = self._kernels.rms_norm(projected.view(-1, self._size), self._norm).view_as(projected)
        looked_up = self._table.index_select(0, stream.batch.tokens)
        stream.per_layer_embeddings = torch.add(normed, looked_up, alpha=self._size**0.5).mul_(0.5**0.5)


class PerLayerInput:
    """Adds one layer's per-layer embedding to the stream, through a gate that the stream controls."""

    def __init__(self, build: Builder, size: int, number: int) -> None:
        hidden = build.config.hidden
        self._kernels, self._activation = build.kernels, build.config.activation
        self._columns = slice(number * size, (number + 1) * size)
        self._gates = build.linear(hidden, Projection("per_layer_input_gate", size))
        self._project = build.linear(size, Projection("per_layer_projection", hidden))
        self._norm = build.norm("post_per_layer_input_norm")

    def __call__(self, stream: Stream) -> None:
        assert stream.per_layer_embeddings is not None
        gates = self._gates(stream.residual.add_(stream.update).to(stream.update.dtype))
        gated = self._kernels.gate(gates, stream.per_layer_embeddings[:, self._columns], self._activation)
        stream.update = self._kernels.rms_norm(self._project(gated), self._norm)
