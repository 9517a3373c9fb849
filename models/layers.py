"""The parts that a decoder layer is made of."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hotzone.kernels.batch import PagedBatch
from hotzone.kernels.quantized import Quantized
from hotzone.kernels.reference import Kernels, Linear, Norm
from hotzone.models.config import ModelConfig
from hotzone.models.weights import Weights


@dataclass(frozen=True)
class Builder:
    """Makes operations out of the tensors whose names start with `prefix`."""

    config: ModelConfig
    weights: Weights
    kernels: Kernels
    int8: bool = False
    prefix: str = ""

    def within(self, name: str) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.weights.read(f"{self.prefix}{name}.weight", size), self.config.source.rms_norm_eps)

    def linear(self, inputs: int, *, bias: bool, **outputs: int) -> Linear:
        """One product for all the named projections, with their outputs side by side."""

        def joined(kind: str, *rest: int) -> Tensor:
            return torch.cat(
                [self.weights.read(f"{self.prefix}{name}.{kind}", n, *rest) for name, n in outputs.items()]
            )

        return self.product(joined("weight", inputs), joined("bias") if bias else None)

    def product(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return (
            self.kernels.quantized_linear(Quantized.int8(weight), bias)
            if self.int8
            else self.kernels.linear(weight, bias)
        )


class Attention:
    def __init__(self, build: Builder, rotations: Tensor) -> None:
        config, hidden, size = build.config, build.config.source.hidden_size, build.config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        bias = getattr(config.source, "attention_bias", False)
        self._kernels = build.kernels
        self._rotations = rotations
        self._scale = size**-0.5
        self._qkv = build.linear(hidden, bias=bias or config.family.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys)
        self._norms = (build.norm("q_norm", size), build.norm("k_norm", size)) if config.family.qk_norm else None
        self._output = build.linear(queries, bias=bias, o_proj=hidden)

    def __call__(self, x: Tensor, kv: Tensor, batch: PagedBatch) -> Tensor:
        queries = self._kernels.rope_and_store(self._qkv(x), self._rotations, self._norms, kv, batch)
        return self._output(self._kernels.attention(queries, kv, batch, self._scale))


class FeedForward:
    def __init__(self, build: Builder) -> None:
        source = build.config.source
        hidden, inner, bias = source.hidden_size, source.intermediate_size, getattr(source, "mlp_bias", False)
        self._kernels = build.kernels
        self._gate_and_up = build.linear(hidden, bias=bias, gate_proj=inner, up_proj=inner)
        self._down = build.linear(inner, bias=bias, down_proj=hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.gated_silu(self._gate_and_up(x)))


class Layer:
    def __init__(self, build: Builder, rotations: Tensor) -> None:
        hidden = build.config.source.hidden_size
        self.attention_norm = build.norm("input_layernorm", hidden)
        self.attention = Attention(build.within("self_attn"), rotations)
        self.feed_forward_norm = build.norm("post_attention_layernorm", hidden)
        self.feed_forward = FeedForward(build.within("mlp"))
