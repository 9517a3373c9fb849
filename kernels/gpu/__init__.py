"""GPU kernels, in Triton. Nothing here waits for the device, so a forward pass can be captured in a graph."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from hotzone.kernels import trials
from hotzone.kernels.batch import AttentionMetadata, Batch, RecurrentMetadata
from hotzone.kernels.gpu import paged_attention
from hotzone.kernels.gpu.card import Card
from hotzone.kernels.gpu.choice import Chooser, NoUsableKernel
from hotzone.kernels.gpu.fused import FusedKernels
from hotzone.kernels.gpu.linear import Matmuls
from hotzone.kernels.parameters import (
    Activation,
    Adjustments,
    AttentionShape,
    DeltaRule,
    GroupedLinear,
    Linear,
    Norm,
    Rope,
)
from hotzone.kernels.quantized import Matrix, Quantized
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import LayerKind
from hotzone.kernels.tiling import TileSizes
from hotzone.kernels.trials import TOLERANCE

log = logging.getLogger("hotzone")

_LEEWAY = 3
"""Times the usual tolerance. A fault gives errors far beyond it, and unlucky rounding must not cost the graphs."""
_REFERENCE_WAITS = trials.rope_and_store, trials.delta_rule, trials.sample, trials.follow
"""The operations whose reference waits for the device."""


class GpuKernels(Kernels):
    """Each operation is checked against the reference when it first meets a shape, which must be outside a graph."""

    stored_name = "GpuKernels"
    capturable = True
    chunk = FusedKernels.chunk

    def __init__(
        self, device: torch.device, dtype: torch.dtype, card: Card | None = None, chooser: Chooser | None = None
    ) -> None:
        super().__init__(device, dtype)
        self._card = card or Card.of(device)
        self.chooser = chooser or Chooser(device, dtype)
        self._attention: dict[AttentionShape, Kernels] = {}
        self._matmuls = Matmuls(self._card, self.chooser, Kernels(device, dtype))
        self._fused, self._checked = FusedKernels(device, dtype, self._card), cache(self._check)

    def tile_sizes(self, heads: AttentionShape) -> TileSizes:
        if heads not in self._attention:
            reference = Kernels(self.device, self.dtype)
            try:
                self._attention[heads] = paged_attention.choose(reference, self._card, self.chooser, heads)
            except NoUsableKernel:
                self._attention[heads] = self._give_up("attention", waits=True)
        return self._attention[heads].tile_sizes(heads)

    def _plain_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._matmuls.linear(weight, bias) or super()._plain_linear(weight, bias)

    def _quantized_linear(self, weight: Quantized, bias: Tensor | None) -> Linear:
        return self._matmuls.linear(weight, bias) or super()._quantized_linear(weight, bias)

    def grouped_linear(self, weights: Sequence[Matrix]) -> GroupedLinear:
        if grouped := self._matmuls.grouped(weights):
            return grouped
        self.capturable = False  # The host has to see which experts were chosen.
        return super().grouped_linear(weights)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._checked(trials.rms_norm, x.shape[1], residual is not None).rms_norm(x, norm, residual)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        kernels = self._checked(trials.gate, x.shape[1], (gates.stride(0), x.stride(0)), activation)
        return kernels.gate(gates, x, activation)

    def rope_and_store(self, qkv: Tensor, rope: Rope, kv: Tensor, metadata: AttentionMetadata) -> Tensor:
        kernels = self._checked(trials.rope_and_store, trials.RopeShape.of(qkv, rope, kv))
        return kernels.rope_and_store(qkv, rope, kv, metadata)

    def delta_rule(self, x: Tensor, rule: DeltaRule, states: Tensor, metadata: RecurrentMetadata) -> Tensor:
        return self._checked(trials.delta_rule, rule.shape).delta_rule(x, rule, states, metadata)

    def attention(
        self, queries: Tensor, kv: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0
    ) -> Tensor:
        kernels = self._attention[AttentionShape(queries.shape[1], kv.shape[1], kv.shape[-1], window)]
        return kernels.attention(queries, kv, metadata, scale, window)

    def sample(self, drawn: Tensor, logits: Tensor, draws: Tensor, adjustments: Adjustments | None = None) -> None:
        kernels = self._checked(trials.sample, logits.shape[1], logits.dtype, adjustments is not None)
        kernels.sample(drawn, logits, draws, adjustments)

    def follow(self, batch: Batch, drawn: Tensor) -> None:
        kinds = [*batch.attention, *[LayerKind.RECURRENT] * bool(len(batch.recurrent.chunks))]
        self._checked(trials.follow, *(kind.value for kind in kinds)).follow(batch, drawn)

    def _check(self, trial: Callable[..., trials.Result], *shape: Hashable) -> Kernels:
        """Whose kernel to use for an operation of this shape: ours if it passes its trial, or else the reference."""
        name, reference = f"{trial.__name__}({', '.join(map(repr, shape))})", Kernels(self.device, self.dtype)
        candidates = {"fused": lambda: partial(trial, self._fused, *shape)}
        try:
            self.chooser.choose(name, candidates, partial(trial, reference, *shape), _LEEWAY * TOLERANCE[self.dtype])
        except NoUsableKernel:
            return self._give_up(name, waits=trial in _REFERENCE_WAITS)
        return self._fused

    def _give_up(self, name: str, *, waits: bool) -> Kernels:
        self.capturable &= not waits
        log.warning("Plain torch will do %s, which is slower%s", name, " and rules out CUDA graphs" * waits)
        return Kernels(self.device, self.dtype)
