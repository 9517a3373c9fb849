"""What a layer does to each token by itself: one gated network, or a few of many."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from hotzone.models.loading.builder import Builder, Projection

FeedForward: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""Of the normalised residual stream, and the stream itself."""


def feed_forward(build: Builder, number: int) -> FeedForward:
    """`build` is the layer's."""
    config = build.config
    if config.option("enable_moe_block"):
        return GemmaMixture(build, number)
    is_sparse = (number + 1) % config.option("decoder_sparse_step", 1) == 0
    if config.option("num_experts_per_tok") and is_sparse and number not in config.option("mlp_only_layers", ()):
        return QwenMixture(build.within("mlp"))
    return Dense.of_layer(build, number)


class Dense:
    def __init__(self, build: Builder, inner: int) -> None:
        hidden, bias = build.config.hidden, build.config.option("mlp_bias", False)
        self._kernels, self._activation = build.kernels, build.config.activation
        if build.config.family.fused_network:
            gate_and_up, down = [Projection("input_linear", 2 * inner)], "output_linear"
        else:
            gate_and_up, down = [Projection("gate_proj", inner), Projection("up_proj", inner)], "down_proj"
        self._gate_and_up = build.linear(hidden, *gate_and_up, bias=bias)
        self._down = build.linear(inner, Projection(down, hidden), bias=bias)

    @classmethod
    def of_layer(cls, build: Builder, number: int) -> "Dense":
        layer = build.config.layers[number]
        if build.config.family.fused_network:
            return cls(build.within("shared_mlp"), layer.source.shared_intermediate_size)
        is_wide = build.config.option("use_double_wide_mlp") and not layer.stores
        return cls(build.within("mlp"), layer.source.intermediate_size * (2 if is_wide else 1))

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        gates, x = self._gate_and_up(x).chunk(2, dim=1)
        return self._down(self._kernels.gate(gates, x, self._activation))


class Experts:
    """Sorting the tokens by expert turns all the experts' products into two."""

    def __init__(self, build: Builder) -> None:
        config = build.config
        count, hidden, inner = config.source.num_experts, config.hidden, config.source.moe_intermediate_size
        self._kernels, self._activation = build.kernels, config.activation
        self._gate_and_up = build.experts(count, hidden, inner, "gate_up_proj", "gate_proj", "up_proj")
        self._down = build.experts(count, inner, hidden, "down_proj", "down_proj")
        self._numbers = torch.arange(count + 1, device=build.kernels.device)

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`chosen` and `shares` are `[tokens, experts for a token]`."""
        experts, order = chosen.flatten().sort()
        starts = torch.searchsorted(experts, self._numbers)
        gates, up = self._gate_and_up(x.index_select(0, order // chosen.shape[1]), starts).chunk(2, dim=1)
        results = self._down(self._kernels.gate(gates, up, self._activation), starts)
        by_token = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, chosen.shape)
        return by_token.mul_(shares[..., None]).sum(dim=1)


def _choose(scores: Tensor, count: int, *, rescaled: bool) -> tuple[Tensor, Tensor]:
    """Each token's best experts, and their shares."""
    if rescaled:
        best, chosen = scores.topk(count)
        return chosen, best.softmax(dim=-1, dtype=torch.float32)
    shares, chosen = scores.softmax(dim=-1, dtype=torch.float32).topk(count)
    return chosen, shares


class QwenMixture:
    def __init__(self, build: Builder) -> None:
        config = build.config
        self._count, self._rescaled = config.source.num_experts_per_tok, config.option("norm_topk_prob", True)
        self._router = build.linear(config.hidden, Projection("gate", config.source.num_experts), exact=True)
        self._experts = Experts(build.within("experts"))
        self._shared = None
        if inner := config.option("shared_expert_intermediate_size"):
            self._shared = Dense(build.within("shared_expert"), inner)
            self._shared_gate = build.linear(config.hidden, Projection("shared_expert_gate", 1), exact=True)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        out = self._experts(x, *_choose(self._router(x), self._count, rescaled=self._rescaled))
        return out.addcmul_(self._shared(x, residual), self._shared_gate(x).sigmoid_()) if self._shared else out


class GemmaMixture:
    """Experts beside a dense network, each with norms of its own."""

    def __init__(self, build: Builder, number: int) -> None:
        hidden, experts = build.config.hidden, build.config.source.num_experts
        self._kernels, self._count = build.kernels, build.config.source.top_k_experts
        self._dense, self._experts = Dense.of_layer(build, number), Experts(build.within("experts"))
        self._router_norm = build.norm_by(build.small("router.scale", hidden) * hidden**-0.5)
        self._router = build.linear(hidden, Projection("router.proj", experts), exact=True)
        self._expert_scales = build.small("router.per_expert_scale", experts)
        self._before_experts = build.norm("pre_feedforward_layernorm_2")
        self._after_dense, self._after_experts = (build.norm(f"post_feedforward_layernorm_{n}") for n in (1, 2))

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        norm, stream = self._kernels.rms_norm, residual.to(x.dtype)
        chosen, shares = _choose(self._router(norm(stream, self._router_norm)), self._count, rescaled=True)
        sparse = self._experts(norm(stream, self._before_experts), chosen, shares * self._expert_scales[chosen])
        return norm(self._dense(x, residual), self._after_dense) + norm(sparse, self._after_experts)
