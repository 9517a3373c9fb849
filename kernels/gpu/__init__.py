"""GPU kernels, in Triton. Nothing here waits for the device, so a forward pass can be captured in a graph."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from hotzone.kernels.batch import TILE_FIELDS, AttentionMetadata, RecurrentMetadata
from hotzone.kernels.gpu import attention, delta, matmul, pointwise
from hotzone.kernels.parameters import Activation, DeltaRule, GroupedLinear, Linear, Norm, Rope
from hotzone.kernels.quantized import Coding, Matrix, Quantized, joinable, joined
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE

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


class _Matmul:
    """With the weights of one or more experts, which lie one after another."""

    def __init__(self, weight: Matrix, bias: Tensor | None, experts: int) -> None:
        self._experts, self._group, self._coding = experts, 0, 0
        self._outputs, self._inputs = weight.shape[0] // experts, weight.shape[1]
        self._tensors: tuple[Tensor | None, ...]
        if isinstance(weight, Tensor):
            self._tensors = weight, None, None, bias
        else:
            codes = weight.codes
            codes = codes[:, 0::2] | codes[:, 1::2] << 4 if weight.coding is Coding.INT4 else codes
            self._tensors = codes.contiguous(), weight.scales.contiguous(), weight.zeros.contiguous(), bias
            self._group, self._coding = weight.group, int(weight.coding)

    def __call__(self, x: Tensor, starts: Tensor | None = None) -> Tensor:
        out, experts = x.new_empty(len(x), self._outputs), self._experts
        # Few rows are bound by memory, and narrow tiles keep more of the card reading.
        most_rows = 256 // x.element_size() if starts is None else 64
        rows, columns, depth = (16, 32, 512 // x.element_size()) if len(x) <= 32 * experts else (most_rows, 64, 64)
        tiles = min(len(x), cdiv(len(x), rows) + experts - 1)  # each expert may end in a tile that is not full
        matmul.multiply[tiles, cdiv(self._outputs, columns)](
            *(out, x, *self._tensors, starts, len(x), self._inputs, self._outputs, experts, next_power_of_2(experts)),
            *(rows, columns, math.gcd(depth, self._group), self._group, self._coding),
            num_stages=3,
        )
        return out


class GpuKernels(Kernels):
    stored_name = "GpuKernels"
    capturable = True
    chunk = 32

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card | None = None) -> None:
        super().__init__(device, dtype)
        self._card = card or Card.of(device)

    def _shapes(self, group: int, head_size: int) -> tuple[_Shape, _Shape]:
        """For decode tiles and for prefill ones: the largest that shared memory and the registers hold."""
        row_bytes = _padded(head_size) * self.dtype.itemsize

        def shape(rows: int, key_bytes: int) -> _Shape:
            rows, keys = max(rows, _padded(group)), max(_SMALLEST_DOT, min(BLOCK_SIZE, key_bytes // row_bytes))
            room = self._card.shared_memory - rows * (row_bytes + keys * self.dtype.itemsize)
            # Each buffer of keys and values takes two stages: the block's number is loaded first.
            buffers = max(1, min(2, room // (2 * keys * row_bytes)))
            return _Shape(rows, keys, warps=8 if rows >= 128 or rows * row_bytes > 16384 else 4, stages=1 + 2 * buffers)

        # Before Hopper, operands of a product pass through registers, which a long tile would overfill.
        hopper = self._card.shared_memory > 200 * 1024
        prefill_rows = min(128, 32768 // row_bytes) if self.dtype.itemsize == 2 else 32
        return shape(_SMALLEST_DOT, 16384), shape(prefill_rows, 16384 if hopper else 8192)

    def tile_tokens(self, group: int, head_size: int) -> tuple[int, int]:
        decode, prefill = self._shapes(group, head_size)
        return decode.rows // group, prefill.rows // group

    def _quantized_linear(self, weight: Quantized, bias: Tensor | None) -> Linear:
        if weight.group % _SMALLEST_DOT:
            return super()._quantized_linear(weight, bias)
        return _Matmul(weight, bias, 1)

    def grouped_linear(self, weights: Sequence[Matrix]) -> GroupedLinear:
        first = weights[0]
        is_regular = isinstance(first, Tensor) or (first.order is None and first.group % _SMALLEST_DOT == 0)
        if is_regular and all(joinable(first, weight) for weight in weights):
            return _Matmul(joined(weights), None, len(weights))
        self.capturable = False  # the host has to see which experts were chosen
        return super().grouped_linear(weights)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        rows, size = x.shape
        warps = 8 if size > 2048 else 4 if size > 256 else 1
        pointwise.rms_norm[rows,](out, x, residual, norm.weight, norm.eps, size, _padded(size), num_warps=warps)
        return out

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        out, (rows, size), columns = x.new_empty(x.shape), x.shape, 1024
        pointwise.gate[rows, cdiv(size, columns)](
            out, gates, x, gates.stride(0), x.stride(0), size, columns, int(activation)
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
            PADDED=_padded(size),
            PAIRS=rope.rotations.shape[1] // 2,
            DISTANCE=rope.distance,
            BLOCK_SIZE=BLOCK_SIZE,
            num_warps=1 if group * size <= 1024 else 4,
        )
        return queries

    def delta_rule(self, x: Tensor, rule: DeltaRule, states: Tensor, metadata: RecurrentMetadata) -> Tensor:
        shape, *parameters = rule
        out, heads = x.new_empty(len(x), shape.values), shape.value_heads
        keys, values = _padded(shape.key_size), _padded(shape.value_size)
        sizes, columns = {"SHAPE": tuple(shape), "KEY_PADDED": keys}, min(32, values)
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

    def attention(
        self, queries: Tensor, kv: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0
    ) -> Tensor:
        out = torch.empty_like(queries)
        decode, prefill = self._shapes(queries.shape[1] // kv.shape[1], kv.shape[-1])
        first_prefill = metadata.shared_tiles + metadata.decode_tiles
        decoding = [(range(metadata.shared_tiles, first_prefill), decode), (range(metadata.shared_tiles), prefill)]
        self._attend(out, queries, kv, metadata, scale, window, range(metadata.decode_tokens), decoding)
        prefilling = [(range(first_prefill, len(metadata.tiles)), prefill)]
        self._attend(out, queries, kv, metadata, scale, window, range(metadata.decode_tokens, len(queries)), prefilling)
        return out.flatten(1)

    def _attend(
        self,
        out: Tensor,
        queries: Tensor,
        kv: Tensor,
        metadata: AttentionMetadata,
        scale: float,
        window: int,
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
                *(out, parts, log_totals, queries, kv, metadata.tiles, metadata.blocks, metadata.positions),
                *(tiles.start, tokens.start, sum(splits[:number]), sum(splits), scale * math.log2(math.e)),
                WINDOW=window,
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
                *(out, parts, log_totals, metadata.tiles, tiles.start, tokens.start, splits[0], sum(splits)),
                MAX_PARTS=_MAX_PARTS,
                HEADS=heads,
                num_warps=8 if size > 256 else 4,
                **sizes,
            )
