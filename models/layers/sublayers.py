"""A decoder layer. Each half takes what is still to be added to the residual stream, and returns the same."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from hotzone.kernels.batch import Batch, LayerKind
from hotzone.models.layers.feed_forward import feed_forward
from hotzone.models.layers.mixers import Attention, DeltaNet
from hotzone.models.loading.builder import Builder, Projection

LayerCaches: TypeAlias = Mapping[LayerKind, Sequence[Tensor]]
"""For each kind of layer, each layer's part of the pool."""


class Layer:
    def __init__(self, build: Builder, number: int) -> None:
        config, family, layer = build.config, build.config.family, build.config.layers[number]
        self._norm, self._kind, self._cache_index = build.kernels.rms_norm, layer.kind, layer.cache_index
        self._before_mixer = build.norm("input_layernorm")
        self._mixer: DeltaNet | Attention
        if layer.kind is LayerKind.RECURRENT:
            self._mixer = DeltaNet(build.within("linear_attn"))
        else:
            self._mixer = Attention(build.within("self_attn"), layer)
        self._before_network = build.norm("post_attention_layernorm")
        self._after_mixer = self._after_network = None
        if family.normed_outputs:
            self._after_mixer, self._before_network = self._before_network, build.norm("pre_feedforward_layernorm")
            self._after_network = build.norm("post_feedforward_layernorm")
        self._network = feed_forward(build, number)
        self._own_input = PerLayerInput(build, number) if config.option("hidden_size_per_layer_input") else None
        self._scalar = build.small("layer_scalar", 1) if family.layer_scalar else None

    def mix(self, x: Tensor, residual: Tensor, memory: LayerCaches, batch: Batch) -> Tensor:
        x = self._mixer(self._norm(x, self._before_mixer, residual), memory[self._kind][self._cache_index], batch)
        return self._norm(x, self._after_mixer) if self._after_mixer else x

    def feed(self, x: Tensor, residual: Tensor, own_inputs: Tensor | None) -> Tensor:
        x = self._network(self._norm(x, self._before_network, residual), residual)
        if self._after_network:
            x = self._norm(x, self._after_network)
        if self._own_input and own_inputs is not None:
            x = self._own_input(residual.add_(x).to(x.dtype), own_inputs)
        if self._scalar is not None:
            residual *= self._scalar
            x *= self._scalar
        return x


class PerLayerEmbeddings:
    """The small Gemma 4 models give each layer an embedding of the token of its own."""

    def __init__(self, build: Builder) -> None:
        config, size = build.config, build.config.source.hidden_size_per_layer_input
        width, self._size, self._kernels = len(config.layers) * size, size, build.kernels
        self._table = build.table("embed_tokens_per_layer", config.source.vocab_size_per_layer_input, width)
        self._project = build.linear(config.hidden, Projection("per_layer_model_projection", width))
        self._norm = build.norm("per_layer_projection_norm", size)

    def __call__(self, tokens: Tensor, embeddings: Tensor) -> Tensor:
        """All layers', side by side."""
        projected = self._project(embeddings).mul_(embeddings.shape[1] ** -0.5)
        normed = self._kernels.rms_norm(projected.view(-1, self._size), self._norm).view_as(projected)
        return torch.add(normed, self._table.index_select(0, tokens), alpha=self._size**0.5).mul_(0.5**0.5)


class PerLayerInput:
    """Takes one layer's part of those in, through a gate."""

    def __init__(self, build: Builder, number: int) -> None:
        hidden, size = build.config.hidden, build.config.source.hidden_size_per_layer_input
        self._kernels, self._activation = build.kernels, build.config.activation
        self._columns = slice(number * size, (number + 1) * size)
        self._gates = build.linear(hidden, Projection("per_layer_input_gate", size))
        self._project = build.linear(size, Projection("per_layer_projection", hidden))
        self._norm = build.norm("post_per_layer_input_norm")

    def __call__(self, stream: Tensor, own_inputs: Tensor) -> Tensor:
        gated = self._kernels.gate(self._gates(stream), own_inputs[:, self._columns], self._activation)
        return self._kernels.rms_norm(self._project(gated), self._norm)
