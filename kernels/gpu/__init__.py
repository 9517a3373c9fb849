"""GPU kernels, in Triton. Nothing here waits for the device, so a forward pass can be captured in a graph."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from hotzone.kernels.batch import BLOCK_SIZE, TILE_FIELDS, PagedBatch, Tiling
from hotzone.kernels.gpu import attention, pointwise, quantized
from hotzone.kernels.quantized import Coding, Quantized
from hotzone.kernels.reference import Kernels, Linear, Norm

_MAX_PARTS = 64
_SMALLEST_DOT = 16


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int
    """Bytes that one program may use."""

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin)


class _Shape(NamedTuple):
    """How one launch of attention is cut up."""

    rows: int
    keys: int
    warps: int
    stages: int


def _padded(size: int) -> int:
    return max(_SMALLEST_DOT, next_power_of_2(size))


class GpuKernels(Kernels):
    capturable = True

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card | None = None) -> None:
        super().__init__(device, dtype)
        self._card = card or Card.of(device)

    def _shapes(self, group: int, head_size: int) -> tuple[_Shape, _Shape]:
        """For short tiles and for long ones: the largest that shared memory and the registers hold."""
        row_bytes = _padded(head_size) * self.dtype.itemsize

        def shape(rows: int, key_bytes: int) -> _Shape:
            rows, keys = max(rows, _padded(group)), max(_SMALLEST_DOT, min(BLOCK_SIZE, key_bytes // row_bytes))
            room = self._card.shared_memory - rows * (row_bytes + keys * self.dtype.itemsize)
            # Each buffer of keys and values takes two stages: the block's number is loaded first.
            buffers = max(1, min(2, room // (2 * keys * row_bytes)))
            return _Shape(rows, keys, warps=8 if rows >= 128 else 4, stages=1 + 2 * buffers)

        # Before Hopper, operands of a product pass through registers, which a long tile would overfill.
        hopper = self._card.shared_memory > 200 * 1024
        long_rows = min(128, 32768 // row_bytes) if self.dtype.itemsize == 2 else 32
        return shape(_SMALLEST_DOT, 16384), shape(long_rows, 16384 if hopper else 8192)

    def tiling(self, group: int, head_size: int) -> Tiling:
        return Tiling(*(shape.rows // group for shape in self._shapes(group, head_size)))

    def quantized_linear(self, weight: Quantized, bias: Tensor | None = None) -> Linear:
        (outputs, inputs), group, coding = weight.codes.shape, weight.group, weight.coding
        if group % _SMALLEST_DOT:
            return super().quantized_linear(weight, bias)
        codes = weight.codes[:, 0::2] | weight.codes[:, 1::2] << 4 if coding is Coding.INT4 else weight.codes
        parts = [part.contiguous() for part in (codes, weight.scales, weight.zeros)]

        def apply(x: Tensor) -> Tensor:
            out = x.new_empty(len(x), outputs)
            # Few rows are bound by memory, and narrow tiles keep more of the card reading.
            rows, columns, depth = (16, 32, 256) if len(x) <= 32 else (128 // x.element_size() * 2, 64, 64)
            quantized.multiply[cdiv(len(x), rows), cdiv(outputs, columns)](
                *(
                    out,
                    x,
                    *parts,
                    bias,
                    len(x),
                    inputs,
                    outputs,
                    rows,
                    columns,
                    math.gcd(depth, group),
                    group,
                    int(coding),
                ),
                num_stages=3,
            )
            return out

        return apply

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        rows, size = x.shape
        warps = 8 if size > 2048 else 4
        pointwise.add_rms_norm[rows,](out, x, residual, norm.weight, norm.eps, size, _padded(size), num_warps=warps)
        return out

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        rows, size, columns = gate_and_up.shape[0], gate_and_up.shape[1] // 2, 1024
        out = gate_and_up.new_empty(rows, size)
        pointwise.gated_silu[rows, cdiv(size, columns)](out, gate_and_up, size, columns)
        return out

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: tuple[Norm, Norm] | None, kv: Tensor, batch: PagedBatch
    ) -> Tensor:
        tokens, kv_heads, size = qkv.shape[0], kv.shape[1], kv.shape[-1]
        group = qkv.shape[1] // (size * kv_heads) - 2
        queries = qkv.new_empty(tokens, kv_heads * group, size)
        pointwise.rope_and_store[tokens, kv_heads](
            queries,
            qkv,
            rotations,
            *((norms[0].weight, norms[1].weight) if norms else (None, None)),
            kv,
            batch.positions,
            batch.slots,
            norms[0].eps if norms else 0.0,
            KV_HEADS=kv_heads,
            GROUP=group,
            GROUP_PADDED=next_power_of_2(group),
            SIZE=size,
            PADDED=_padded(size),
            BLOCK_SIZE=BLOCK_SIZE,
            num_warps=1,
        )
        return queries

    def attention(self, queries: Tensor, kv: Tensor, batch: PagedBatch, scale: float) -> Tensor:
        out, layout = torch.empty_like(queries), batch.layout
        short, long = self._shapes(queries.shape[1] // kv.shape[1], kv.shape[-1])
        first_long = layout.shared_tiles + layout.short_tiles
        decoding = [(range(layout.shared_tiles, first_long), short), (range(layout.shared_tiles), long)]
        self._attend(out, queries, kv, batch, scale, range(layout.short_tokens), decoding)
        prefilling = [(range(first_long, len(batch.tiles)), long)]
        self._attend(out, queries, kv, batch, scale, range(layout.short_tokens, layout.tokens), prefilling)
        return out.flatten(1)

    def _attend(
        self,
        out: Tensor,
        queries: Tensor,
        kv: Tensor,
        batch: PagedBatch,
        scale: float,
        tokens: range,
        launches: list[tuple[range, _Shape]],
    ) -> None:
        """The first launch has the tokens' own tiles, and a second any shared ones."""
        launches = [launch for launch in launches if launch[0]]
        (_, heads, size), kv_heads = queries.shape, kv.shape[1]
        sizes = {"SIZE": size, "PADDED": _padded(size), "TILE_FIELDS": TILE_FIELDS}
        # This depends on the batch's shape alone, never on its lengths: a graph replays one grid.
        programs, most = 2 * self._card.multiprocessors, _MAX_PARTS // max(1, len(launches))
        splits = [max(1, min(most, programs // (len(tiles) * kv_heads))) for tiles, _ in launches]
        parts = log_totals = None
        if sum(splits) > 1:
            log_totals = out.new_empty(len(tokens) * heads * sum(splits), dtype=torch.float32)
            parts = log_totals.new_empty(len(log_totals), size)
        for number, (tiles, shape) in enumerate(launches):
            attention.attend[len(tiles), kv_heads, splits[number]](
                *(out, parts, log_totals, queries, kv, batch.tiles, batch.blocks, batch.positions),
                *(tiles.start, tokens.start, sum(splits[:number]), sum(splits), scale * math.log2(math.e)),
                ROWS=shape.rows,
                KEYS=shape.keys,
                KV_HEADS=kv_heads,
                GROUP=heads // kv_heads,
                BLOCK_SIZE=BLOCK_SIZE,
                num_warps=shape.warps,
                num_stages=shape.stages,
                enable_fp_fusion=True,
                **sizes,
            )
        if parts is not None:
            tiles, shape = launches[0]
            attention.merge[len(tiles), min(len(tokens), shape.rows * kv_heads // heads), heads](
                *(out, parts, log_totals, batch.tiles, tiles.start, tokens.start, splits[0], sum(splits)),
                MAX_PARTS=_MAX_PARTS,
                HEADS=heads,
                **sizes,
            )
