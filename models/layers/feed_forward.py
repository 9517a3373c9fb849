"""What a layer does to each token by itself: one gated network, or a few of many."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotzone.models.families.config import DenseConfig, ExpertsConfig, LayerConfig
from hotzone.models.loading.builder import Builder, Projection

type FeedForward = Callable[[Tensor, Tensor], Tensor]
"""Of the normalised residual stream, and the stream itself."""


def feed_forward(build: Builder, layer: LayerConfig) -> FeedForward:
    """`build` is the layer's."""
    if layer.experts and layer.dense:
        return GemmaMixture(build, layer.dense, layer.experts)
    if layer.experts:
        return QwenMixture(build.within("mlp"), layer.experts)
    assert layer.dense
    return Dense(build.within("shared_mlp" if build.config.family.fused_network else "mlp"), layer.dense)


class Dense:
    def __init__(self, build: Builder, config: DenseConfig) -> None:
        hidden, inner, bias = build.config.hidden, config.inner, config.bias
        self._kernels, self._activation = build.kernels, build.config.activation
        if build.config.family.fused_network:
            gate_and_up, down = [Projection("input_linear", 2 * inner)], "output_linear"
        else:
            gate_and_up, down = [Projection("gate_proj", inner), Projection("up_proj", inner)], "down_proj"
        self._gate_and_up = build.linear(hidden, *gate_and_up, bias=bias)
        self._down = build.linear(inner, Projection(down, hidden), bias=bias)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        gates, x = self._gate_and_up(x).chunk(2, dim=1)
        return self._down(self._kernels.gate(gates, x, self._activation))


class Experts:
    """Sorting the tokens by expert turns all the experts' matmuls into two."""

    def __init__(self, build: Builder, config: ExpertsConfig) -> None:
        count, hidden, inner = config.count, build.config.hidden, config.inner
        self._kernels, self._activation = build.kernels, build.config.activation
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
    """Experts, and perhaps a shared one behind a gate."""

    def __init__(self, build: Builder, config: ExpertsConfig) -> None:
        hidden = build.config.hidden
        self._count, self._rescaled = config.per_token, config.rescaled
        self._router = build.linear(hidden, Projection("gate", config.count), exact=True)
        self._experts = Experts(build.within("experts"), config)
        self._shared = None
        if config.shared:
            self._shared = Dense(build.within("shared_expert"), config.shared)
            self._shared_gate = build.linear(hidden, Projection("shared_expert_gate", 1), exact=True)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        out = self._experts(x, *_choose(self._router(x), self._count, rescaled=self._rescaled))
        return out.addcmul_(self._shared(x, residual), self._shared_gate(x).sigmoid_()) if self._shared else out


class GemmaMixture:
    """Experts beside a dense network, each with norms of its own."""

    def __init__(self, build: Builder, dense: DenseConfig, config: ExpertsConfig) -> None:
        hidden, experts = build.config.hidden, config.count
        self._kernels, self._count = build.kernels, config.per_token
        self._dense, self._experts = Dense(build.within("mlp"), dense), Experts(build.within("experts"), config)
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
