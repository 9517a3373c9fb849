"""CPU kernels, compiled by numba for the processor at hand.

Kernels take addresses, because turning a tensor into an array costs as much as a small kernel
does. So every tensor given to these methods must be contiguous in its last axes.
"""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from hotzone.kernels.batch import AttentionMetadata, RecurrentMetadata
from hotzone.kernels.cpu import attention, delta, linear, pointwise, quantized
from hotzone.kernels.cpu.intrinsics import FEATURES
from hotzone.kernels.cpu.matmul import WIDTH
from hotzone.kernels.parameters import Activation, AttentionShape, DeltaRule, Linear, Norm, Rope
from hotzone.kernels.quantized import Quantized
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE, MAX_DECODE_TOKENS
from hotzone.kernels.tiling import TileSize, TileSizes
from hotzone.kernels.transfer import on_huge_pages


def _laid_out(view: Tensor) -> Tensor:
    return on_huge_pages(view.shape, view.dtype).copy_(view)


class CpuKernels(Kernels):
    stored_name = "CpuKernels"
    chunk = delta.CHUNK

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._element = np.uint16(0) if dtype == torch.bfloat16 else np.float32(0)
        self._threads = self._all_threads = torch.get_num_threads()
        # oneDNN reaches the matrix units of Intel's AMX, which our vector product cannot.
        self.use_onednn = dtype == torch.bfloat16 and "+amx-bf16" in FEATURES

    def share_cpu(self, wanted: bool) -> None:
        """Threads wait for one another in every kernel, so one that has to share its core holds up all the others."""
        self._threads = max(1, self._all_threads - wanted)
        torch.set_num_threads(self._threads)
        numba.set_num_threads(min(self._threads, numba.config.NUMBA_NUM_THREADS))

    def tile_sizes(self, heads: AttentionShape) -> TileSizes:
        """Narrow tiles hold any draft, so the wide ones are all shared."""
        long = TileSize(max(1, attention.TILE_ROWS // heads.group))
        return TileSizes(long, TileSize(MAX_DECODE_TOKENS), long, heads.window)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return on_huge_pages(shape, dtype or self.dtype).zero_()

    def erase_after(self, blocks: Tensor, tokens: int) -> None:
        paired, size = 4 // self.dtype.itemsize, blocks.shape[-1]
        values, keys = blocks.flatten(-2).unbind(-2)
        keys.unflatten(-1, (-1, BLOCK_SIZE, paired))[..., tokens:, :] = 0
        for half in range(paired):
            values.unflatten(-1, (-1, size, paired))[..., (tokens - half + paired - 1) // paired :, :, half] = 0

    def _plain_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if self.use_onednn:
            blocked = torch.ops.mkldnn._reorder_linear_weight(weight)
            return lambda x: torch.ops.mkldnn._linear_pointwise(x, blocked, bias, "none", [], "")
        return self._packed_linear(self._packed(weight), len(weight), weight.shape[1], bias)

    def tied(self, weight: Tensor) -> tuple[Linear, Linear]:
        if self.use_onednn:
            return super().tied(weight)
        packed = self._packed(weight)
        words = packed.view(torch.int32)[..., 0].transpose(1, 2)

        def look_up(tokens: Tensor) -> Tensor:
            return words[tokens // WIDTH, tokens % WIDTH].contiguous().view(self.dtype)

        return look_up, self._packed_linear(packed, len(weight), weight.shape[1], None)

    def _packed(self, weight: Tensor) -> Tensor:
        return _laid_out(linear.panels(weight, 4 // self.dtype.itemsize))

    def _packed_linear(self, packed: Tensor, outputs: int, inputs: int, bias: Tensor | None) -> Linear:
        offsets = packed.new_zeros(outputs) if bias is None else bias

        def apply(x: Tensor) -> Tensor:
            rows = x.shape[0]
            out = x.new_empty(rows, outputs)
            addresses = out.data_ptr(), x.data_ptr(), packed.data_ptr(), offsets.data_ptr()
            linear.multiply(self._element, *addresses, rows, inputs, outputs, self._threads)
            return out

        return apply

    def _quantized_linear(self, weight: Quantized, bias: Tensor | None) -> Linear:
        outputs, inputs = weight.codes.shape
        parts = [_laid_out(part) for part in quantized.packed(weight)]
        parts.append(torch.zeros(outputs, dtype=self.dtype) if bias is None else bias)
        sizes = inputs, outputs, weight.group, quantized.stretch_of(weight), int(weight.coding)

        def apply(x: Tensor) -> Tensor:
            out = x.new_empty(x.shape[0], outputs)
            problem = (out.data_ptr(), x.data_ptr(), *map(Tensor.data_ptr, parts), x.shape[0], *sizes)
            quantized.multiply(self._element, problem, self._threads)
            return out

        return apply

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        addresses = out.data_ptr(), x.data_ptr(), 0 if residual is None else residual.data_ptr(), norm.weight.data_ptr()
        pointwise.rms_norm(self._element, *addresses, *x.shape, norm.eps)
        return out

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        out = x.new_empty(x.shape)
        addresses = out.data_ptr(), gates.data_ptr(), x.data_ptr()
        pointwise.gate(self._element, *addresses, *x.shape, gates.stride(0), x.stride(0), int(activation))
        return out

    def rope_and_store(self, qkv: Tensor, rope: Rope, kv: Tensor, metadata: AttentionMetadata) -> Tensor:
        (tokens, width), (_, kv_heads, _, _, size), stride = qkv.shape, kv.shape, qkv.stride(0)
        fields = (
            *map(Tensor.data_ptr, (qkv, rope.rotations, metadata.positions, metadata.slots)),
            kv.data_ptr() if width > rope.heads * size else 0,
            *[norm.weight.data_ptr() if norm else 0 for norm in rope.norms],
            *(tokens, stride, rope.heads, kv_heads, size, rope.rotations.shape[1] // 2, rope.distance),
        )
        pointwise.rope_and_store(self._element, fields, rope.eps)
        return qkv.as_strided((tokens, rope.heads, size), (stride, size, 1))

    def attention(
        self, queries: Tensor, kv: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0
    ) -> Tensor:
        tokens, heads, size = queries.shape
        out = queries.new_empty(tokens, heads * size)
        tiles, shared, kv_heads = metadata.tiles.shape[0], metadata.counts.wide, kv.shape[1]
        # With few tiles, as in decoding, each is split along its keys so that every thread has work.
        splits = -(-4 * self._all_threads // ((shared or tiles) * kv_heads))
        addresses = [
            tensor.data_ptr() for tensor in (out, queries, kv, metadata.tiles, metadata.blocks, metadata.positions)
        ]
        problem = (*addresses, tiles, shared, tokens, queries.stride(0), heads, kv_heads, size, splits, window)
        attention.attention(self._element, problem, scale * math.log2(math.e), self._threads)
        return out

    def delta_rule(self, x: Tensor, rule: DeltaRule, states: Tensor, metadata: RecurrentMetadata) -> Tensor:
        shape, *parameters = rule
        out = x.new_empty(x.shape[0], shape.values)
        addresses = [tensor.data_ptr() for tensor in (out, x, *parameters, states, metadata.runs, metadata.chunks)]
        problem = (*addresses, metadata.runs.shape[0], x.shape[1], shape.channels, states.shape[1], *shape)
        delta.delta_rule(self._element, problem, self._threads)
        return out
