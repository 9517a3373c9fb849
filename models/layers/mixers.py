"""The two ways in which a token takes in those before it: attention, and a gated DeltaNet's recurrence."""

import torch
from torch import Tensor

from hotzone.kernels.batch import Batch
from hotzone.kernels.parameters import Activation, DeltaRule, DeltaShape, Rope
from hotzone.models.families.config import AttentionConfig, LayerConfig
from hotzone.models.loading.builder import Builder, Projection


class Attention:
    def __init__(self, build: Builder, layer: LayerConfig, attention: AttentionConfig) -> None:
        config, family, size = build.config, build.config.family, attention.head_size
        queries, keys = attention.heads * size, attention.kv_heads * size
        self._kernels, self._kind = build.kernels, layer.kind
        self._window, self._scale = attention.window, attention.scale
        self._gates = queries if family.gated_attention else 0

        parts = [Projection("q_proj", queries)]
        if layer.stores:
            parts += [Projection("k_proj", keys), Projection("k_proj" if attention.keys_are_values else "v_proj", keys)]
        if self._gates:
            own, gates = torch.arange(2 * queries).view(-1, 2, size).transpose(0, 1).flatten(1)
            parts = [Projection("q_proj", 2 * queries, own), *parts[1:], Projection("q_proj", 2 * queries, gates)]
        self._project = build.linear(config.hidden, *parts, bias=attention.qkv_bias)
        rotations, distance, self._query_scales = build.positions(attention)
        self._rope = Rope(
            attention.heads,
            rotations,
            distance,
            build.norm("q_norm", size) if family.qk_norm else None,
            build.norm("k_norm", size) if family.qk_norm and layer.stores else None,
            build.norm_by(torch.ones(size)) if family.value_norm else None,
        )
        self._output = build.linear(queries, Projection("o_proj", config.hidden), bias=attention.output_bias)

    def __call__(self, x: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        kernels, metadata, projected = self._kernels, batch.attention[self._kind], self._project(x)
        qkv = projected[:, : -self._gates] if self._gates else projected
        queries = kernels.rope_and_store(qkv, self._rope, kv, metadata)
        if self._query_scales is not None:
            queries *= self._query_scales.index_select(0, metadata.positions)[:, None, None]
        x = kernels.attention(queries, kv, metadata, self._scale, self._window)
        if self._gates:
            x = kernels.gate(projected[:, -self._gates :], x, Activation.SIGMOID)
        return self._output(x)


class DeltaNet:
    def __init__(self, build: Builder, shape: DeltaShape) -> None:
        hidden = build.config.hidden
        self._kernels = build.kernels
        self._project = build.linear(
            hidden,
            Projection("in_proj_qkv", shape.channels),
            Projection("in_proj_z", shape.values),
            Projection("in_proj_b", shape.value_heads),
            Projection("in_proj_a", shape.value_heads),
        )
        self._rule = DeltaRule(
            shape,
            build.small("conv1d.weight", shape.channels, 1, shape.taps)[:, 0].T.contiguous(),
            build.small("A_log", shape.value_heads).exp(),
            build.small("dt_bias", shape.value_heads),
        )
        self._gates = slice(shape.channels, shape.channels + shape.values)
        # Unlike its family's other norms, this one has no offset.
        self._norm = build.norm_by(build.small("norm.weight", shape.value_size))
        self._output = build.linear(shape.values, Projection("out_proj", hidden))

    def __call__(self, x: Tensor, states: Tensor, batch: Batch) -> Tensor:
        kernels, projected = self._kernels, self._project(x)
        x = kernels.delta_rule(projected, self._rule, states, batch.recurrent)
        x = kernels.rms_norm(x.view(-1, self._rule.shape.value_size), self._norm).view_as(x)
        return self._output(kernels.gate(projected[:, self._gates], x, Activation.SILU))
