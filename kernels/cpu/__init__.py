"""CPU kernels, compiled by numba for the processor at hand.

Kernels take addresses, because turning a tensor into an array costs as much as a small kernel
does. So every tensor given to these methods must be contiguous in its last axes.
"""

import math

import numpy as np
import torch
from torch import Tensor

from hotzone.kernels.batch import BLOCK_SIZE, SHORT_SPAN, PagedBatch, Tiling
from hotzone.kernels.cpu import attention, linear, pointwise, quantized
from hotzone.kernels.cpu.intrinsics import FEATURES
from hotzone.kernels.quantized import Quantized
from hotzone.kernels.reference import Kernels, Linear, Norm
from hotzone.kernels.transfer import on_huge_pages


def _laid_out(view: Tensor) -> Tensor:
    return on_huge_pages(view.shape, view.dtype).copy_(view)


class CpuKernels(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._element = np.uint16(0) if dtype == torch.bfloat16 else np.float32(0)
        self._threads = torch.get_num_threads()
        # oneDNN reaches the matrix units of Intel's AMX, which our vector product cannot.
        self.use_onednn = dtype == torch.bfloat16 and "+amx-bf16" in FEATURES

    def tiling(self, group: int, head_size: int) -> Tiling:
        return Tiling(short=SHORT_SPAN, long=max(1, attention.TILE_ROWS // group))

    def zeros(self, *shape: int) -> Tensor:
        return on_huge_pages(shape, self.dtype).zero_()

    def erase_after(self, blocks: Tensor, tokens: int) -> None:
        paired, size = 4 // self.dtype.itemsize, blocks.shape[-1]
        values, keys = blocks.flatten(-2).unbind(-2)
        keys.unflatten(-1, (-1, BLOCK_SIZE, paired))[..., tokens:, :] = 0
        for half in range(paired):
            values.unflatten(-1, (-1, size, paired))[..., (tokens - half + paired - 1) // paired :, :, half] = 0

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if self.use_onednn:
            blocked = torch.ops.mkldnn._reorder_linear_weight(weight)
            return lambda x: torch.ops.mkldnn._linear_pointwise(x, blocked, bias, "none", [], "")
        outputs, inputs = weight.shape
        packed = _laid_out(linear.panels(weight, 4 // self.dtype.itemsize))
        offsets = weight.new_zeros(outputs) if bias is None else bias

        def apply(x: Tensor) -> Tensor:
            rows = x.shape[0]
            out = x.new_empty(rows, outputs)
            addresses = out.data_ptr(), x.data_ptr(), packed.data_ptr(), offsets.data_ptr()
            linear.multiply(self._element, *addresses, rows, inputs, outputs, self._threads)
            return out

        return apply

    def quantized_linear(self, weight: Quantized, bias: Tensor | None = None) -> Linear:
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

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        addresses = out.data_ptr(), x.data_ptr(), residual.data_ptr(), norm.weight.data_ptr()
        pointwise.add_rms_norm(self._element, *addresses, *x.shape, norm.eps)
        return out

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        rows, both = gate_and_up.shape
        out = gate_and_up.new_empty(rows, both // 2)
        pointwise.gated_silu(self._element, out.data_ptr(), gate_and_up.data_ptr(), rows, both // 2)
        return out

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: tuple[Norm, Norm] | None, kv: Tensor, batch: PagedBatch
    ) -> Tensor:
        tokens, width = qkv.shape
        _, kv_heads, _, _, size = kv.shape
        heads = width // size - 2 * kv_heads
        pointwise.rope_and_store(
            self._element,
            qkv.data_ptr(),
            rotations.data_ptr(),
            *((norms[0].weight.data_ptr(), norms[1].weight.data_ptr()) if norms else (0, 0)),
            kv.data_ptr(),
            batch.positions.data_ptr(),
            batch.slots.data_ptr(),
            tokens,
            heads,
            kv_heads,
            size,
            norms[0].eps if norms else 0.0,
        )
        return qkv.as_strided((tokens, heads, size), (width, size, 1))

    def attention(self, queries: Tensor, kv: Tensor, batch: PagedBatch, scale: float) -> Tensor:
        tokens, heads, size = queries.shape
        out = queries.new_empty(tokens, heads * size)
        tiles, shared, kv_heads = batch.tiles.shape[0], batch.layout.shared_tiles, kv.shape[1]
        # With few tiles, as in decoding, each is split along its keys so that every thread has work.
        splits = -(-4 * self._threads // ((shared or tiles) * kv_heads))
        addresses = [tensor.data_ptr() for tensor in (out, queries, kv, batch.tiles, batch.blocks, batch.positions)]
        problem = (*addresses, tiles, shared, tokens, queries.stride(0), heads, kv_heads, size, splits)
        attention.attention(self._element, problem, scale * math.log2(math.e), self._threads)
        return out
