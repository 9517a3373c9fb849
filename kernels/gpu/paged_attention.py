"""Launches attention."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hotzone.kernels.batch import TILE_FIELDS, AttentionMetadata
from hotzone.kernels.gpu import attention
from hotzone.kernels.gpu.card import SMALLEST_DOT, Card, padded
from hotzone.kernels.gpu.choice import Chooser
from hotzone.kernels.spans import BLOCK_SIZE

_MAX_PARTS = 64


class _Shape(NamedTuple):
    """How one launch of attention is cut up."""

    rows: int
    keys: int
    warps: int
    stages: int


class PagedAttention:
    def __init__(self, card: Card, dtype: torch.dtype, chooser: Chooser) -> None:
        self._card, self.dtype, self._chooser = card, dtype, chooser

    def _shapes(self, group: int, head_size: int) -> tuple[_Shape, _Shape]:
        """For decode tiles and for prefill ones: the largest that shared memory and the registers hold."""
        row_bytes = padded(head_size) * self.dtype.itemsize

        def shape(rows: int, key_bytes: int) -> _Shape:
            rows, keys = max(rows, padded(group)), max(SMALLEST_DOT, min(BLOCK_SIZE, key_bytes // row_bytes))
            room = self._card.shared_memory - rows * (row_bytes + keys * self.dtype.itemsize)
            # Each buffer of keys and values takes two stages: the block's number is loaded first.
            buffers = max(1, min(2, room // (2 * keys * row_bytes)))
            return _Shape(rows, keys, warps=8 if rows >= 128 or rows * row_bytes > 16384 else 4, stages=1 + 2 * buffers)

        # Before Hopper, operands of a product pass through registers, which a long tile would overfill.
        hopper = self._card.shared_memory > 200 * 1024
        prefill_rows = min(128, 32768 // row_bytes) if self.dtype.itemsize == 2 else 32
        return shape(SMALLEST_DOT, 16384), shape(prefill_rows, 16384 if hopper else 8192)

    def tile_tokens(self, group: int, head_size: int) -> tuple[int, int]:
        decode, prefill = self._shapes(group, head_size)
        return decode.rows // group, prefill.rows // group

    def __call__(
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
        sizes = {"SIZE": size, "PADDED": padded(size), "TILE_FIELDS": TILE_FIELDS}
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
