"""Launches attention, once for each size of tile, in the shapes that are fastest on this card."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hotzone.kernels import trials
from hotzone.kernels.batch import TILE_FIELDS, AttentionMetadata, TileCounts
from hotzone.kernels.gpu import attention
from hotzone.kernels.gpu.card import SMALLEST_DOT, Card, padded
from hotzone.kernels.gpu.choice import Chooser
from hotzone.kernels.parameters import AttentionShape
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE, MAX_DECODE_TOKENS
from hotzone.kernels.tiling import TileSize, TileSizes

_MERGED_AT_ONCE = 4096
"""Numbers, of partial results."""


class Shape(NamedTuple):
    """Of one launch."""

    rows: int
    keys: int
    warps: int
    stages: int
    programs: int
    """How many to make for each multiprocessor."""

    def __str__(self) -> str:
        return "{}x{}, {} warps, {} stages, {} programs".format(*self)


class PagedAttention(Kernels):
    """For one shape of heads. It is not checked against the reference."""

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card, shapes: Sequence[Shape]) -> None:
        """There is a shape for each size of tile."""
        super().__init__(device, dtype)
        self._card, self._shapes = card, shapes

    def tile_sizes(self, heads: AttentionShape) -> TileSizes:
        wide, narrow, prefill = (
            TileSize(shape.rows // heads.group, max(1, shape.programs * self._card.multiprocessors // heads.kv), fewest)
            for shape, fewest in zip(self._shapes, (2, 1, 8), strict=True)
        )
        return TileSizes(wide, narrow, prefill, heads.window)

    def attention(
        self, queries: Tensor, kv: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0
    ) -> Tensor:
        (tokens, heads, size), kv_heads = queries.shape, kv.shape[1]
        out = torch.empty_like(queries)
        log_totals = out.new_empty(max(1, metadata.parts) * heads, dtype=torch.float32)
        parts = log_totals.new_empty(len(log_totals), size)
        common, first_tile = {"SIZE": size, "PADDED": padded(size), **self._card.early_launch}, 0
        for tiles, shape in zip(metadata.counts, self._shapes, strict=True):
            if tiles:
                attention.attend[tiles, kv_heads](
                    *(out, parts, log_totals, queries, kv, metadata.tiles, metadata.blocks, metadata.positions),
                    *(metadata.part_starts, first_tile, scale * math.log2(math.e)),
                    WINDOW=window,
                    ROWS=shape.rows,
                    KEYS=shape.keys,
                    KV_HEADS=kv_heads,
                    GROUP=heads // kv_heads,
                    BLOCK_SIZE=BLOCK_SIZE,
                    TILE_FIELDS=TILE_FIELDS,
                    num_warps=shape.warps,
                    num_stages=shape.stages,
                    **common,
                )
            first_tile += tiles
        if metadata.parts:
            at_once = _MERGED_AT_ONCE // padded(size)
            attention.merge[tokens, heads](out, parts, log_totals, metadata.part_starts, at_once, heads, **common)
        return out.flatten(1)


def choose(reference: Kernels, card: Card, chooser: Chooser, heads: AttentionShape) -> PagedAttention:
    """Raises NoUsableKernel if some size of tile has no shape that is right."""
    make = partial(PagedAttention, reference.device, reference.dtype, card)
    options = candidates(card, reference.dtype, heads)
    chosen = [shapes[0] for shapes in options]
    # Long enough to be timed, and in the interpreter just long enough to be cut.
    context, prompt = (16000, 500) if card.architecture else (200, 20)
    workloads = [(context, MAX_DECODE_TOKENS), (70, 9)], [(context, 1), (70, 1)], [(context // 4, prompt), (70, 17)]
    for size, (name, shapes, sequences) in enumerate(zip(TileCounts._fields, options, workloads, strict=True)):
        trial = partial(trials.attention_alone, heads=heads, sequences=sequences)
        named = {str(shape): shape for shape in shapes}
        builders = {key: partial(trial, make([*chosen[:size], one, *chosen[size + 1 :]])) for key, one in named.items()}
        expected = partial(_run, partial(trial, reference))
        chosen[size] = named[chooser.choose(f"attention{tuple(heads)}, {name} tiles", builders, expected)]
    return make(chosen)


def _run(build: Callable[[], trials.Trial]) -> trials.Result:
    return build()()


def candidates(card: Card, dtype: torch.dtype, heads: AttentionShape) -> list[list[Shape]]:
    """For each size of tile, the shapes that shared memory and the registers hold, the likeliest to win first."""
    row_bytes = padded(heads.size) * dtype.itemsize

    def shape(rows: int, key_bytes: int, buffers: int, programs: int) -> Shape:
        rows, keys = max(rows, padded(heads.group)), max(SMALLEST_DOT, min(BLOCK_SIZE, key_bytes // row_bytes))
        room = card.shared_memory - rows * (row_bytes + keys * dtype.itemsize)
        # Each buffer of keys and values takes two stages: the block's number is loaded first.
        buffers = max(1, min(buffers, room // (2 * keys * row_bytes)))
        return Shape(rows, keys, 8 if rows >= 128 or rows * row_bytes > 16384 else 4, 1 + 2 * buffers, programs)

    if 0 < card.architecture < 80:
        # Without tensor cores, Triton multiplies in float32, and a large tile fits neither registers nor shared memory.
        most_rows = min(32, 8192 // row_bytes)
    else:
        most_rows = min(128, 32768 // row_bytes) if dtype.itemsize == 2 else 32
    draft_rows = min(most_rows, padded(MAX_DECODE_TOKENS * heads.group))
    # Before Hopper, operands of a product pass through registers, which many keys at once would overfill.
    key_bytes = 16384 if card.shared_memory > 200 * 1024 else 8192
    options = [
        [shape(draft_rows, key_bytes, 2, 2), shape(draft_rows, key_bytes, 2, 1)],
        [shape(SMALLEST_DOT, 16384, 2, 2), shape(SMALLEST_DOT, 16384, 2, 1), shape(SMALLEST_DOT, 8192, 2, 4)],
        [shape(most_rows, key_bytes, 2, 8), shape(most_rows // 2, 16384, 1, 8)],
    ]
    return options if card.architecture else [shapes[:1] for shapes in options]
