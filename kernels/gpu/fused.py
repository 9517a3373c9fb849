"""Launches the operations that have one fused kernel each, and so no tilings to choose among."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from hotzone.kernels.batch import AttentionMetadata, Batch, RecurrentMetadata
from hotzone.kernels.gpu import delta, follow, pointwise, sampling
from hotzone.kernels.gpu.card import Card, padded
from hotzone.kernels.parameters import Activation, Adjustments, DeltaRule, Norm, Rope
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE


class FusedKernels(Kernels):
    """Nothing here is checked: `GpuKernels` tries each of these before it uses it.

    The number of rows sets only a launch's grid, so a new batch never makes Triton compile again.
    """

    chunk = 32

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card) -> None:
        super().__init__(device, dtype)
        self._card, self._early = card, card.early_launch

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        rows, size = x.shape
        warps = 8 if size > 2048 else 4 if size > 256 else 1
        pointwise.rms_norm[rows,](
            out, x, residual, norm.weight, norm.eps, size, padded(size), num_warps=warps, **self._early
        )
        return out

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        out, (rows, size), columns = x.new_empty(x.shape), x.shape, 1024
        pointwise.gate[rows, cdiv(size, columns)](
            out, gates, x, gates.stride(0), x.stride(0), size, columns, int(activation), **self._early
        )
        return out

    def rope_and_store(self, qkv: Tensor, rope: Rope, kv: Tensor, metadata: AttentionMetadata) -> Tensor:
        tokens, kv_heads, size = qkv.shape[0], kv.shape[1], kv.shape[-1]
        queries, group = qkv.new_empty(tokens, rope.heads, size), rope.heads // kv_heads
        pointwise.rope_and_store[tokens, kv_heads](
            *(queries, qkv, rope.rotations, *(norm and norm.weight for norm in rope.norms)),
            *(kv if qkv.shape[1] > rope.heads * size else None, metadata.positions, metadata.slots, rope.eps),
            STRIDE=qkv.stride(0),
            KV_HEADS=kv_heads,
            GROUP=group,
            GROUP_PADDED=next_power_of_2(group),
            SIZE=size,
            PADDED=padded(size),
            PAIRS=rope.rotations.shape[1] // 2,
            DISTANCE=rope.distance,
            BLOCK_SIZE=BLOCK_SIZE,
            num_warps=1 if group * size <= 1024 else 4,
            **self._early,
        )
        return queries

    def delta_rule(self, x: Tensor, rule: DeltaRule, states: Tensor, metadata: RecurrentMetadata) -> Tensor:
        shape, *parameters = rule
        out, heads = x.new_empty(len(x), shape.values), shape.value_heads
        keys, values = padded(shape.key_size), padded(shape.value_size)
        sizes, columns = {"SHAPE": tuple(shape), "KEY_PADDED": keys, **self._early}, min(32, values)
        programs = heads, cdiv(shape.value_size, columns)
        shares = {"COLUMNS": columns, "SHARE": next_power_of_2(cdiv(shape.channels, math.prod(programs)))}
        if decode_runs := len(metadata.runs) - metadata.prefill_runs:
            delta.step[decode_runs, *programs](
                out, x, *parameters, states, metadata.runs, metadata.chunks, metadata.prefill_runs, **sizes, **shares
            )
        if metadata.prefill_runs:
            count, sizes = metadata.prefill_chunks * heads, sizes | {"VALUE_PADDED": values, "CHUNK": self.chunk}
            prepared = (
                x.new_empty(count, 3, self.chunk, keys),
                states.new_empty(count, self.chunk, values),
                x.new_empty(count, self.chunk, self.chunk),
                states.new_empty(count),
            )
            precision = "ieee" if x.dtype == torch.float32 else "tf32"
            delta.prepare[metadata.prefill_chunks, heads](
                *prepared, x, *parameters, states, metadata.chunks, PRECISION=precision, num_warps=8, **sizes
            )
            delta.scan[metadata.prefill_runs, *programs](
                out, *prepared, x, states, metadata.runs, metadata.chunks, num_stages=2, **sizes, **shares
            )
        return out

    def sample(self, drawn: Tensor, logits: Tensor, draws: Tensor, adjustments: Adjustments | None = None) -> None:
        sampling.launch(self._card, drawn, logits, draws, adjustments)

    def follow(self, batch: Batch, drawn: Tensor) -> None:
        follow.launch(batch, drawn)
