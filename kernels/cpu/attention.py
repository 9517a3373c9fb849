"""Paged attention that reads blocks where they lie, with an online softmax.

A page is one head of one block: its values, then its keys, each already in the form that
`tile_matmul` wants as its right operand. Values come first because a head narrower than a tile is
read past its end, into lanes that are then ignored.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from hotzone.kernels.batch import TILE_FIELDS
from hotzone.kernels.cpu.intrinsics import (
    at,
    exp2,
    larger,
    per_word,
    pointer,
    scratch,
    store,
    store_in_long_loop,
    take_next,
)
from hotzone.kernels.cpu.jit import Element, Pointer, helper, kernel, routine
from hotzone.kernels.cpu.matmul import ROWS, WIDTH, tile_matmul
from hotzone.kernels.spans import BLOCK_SIZE

TILE_ROWS = 32 * ROWS
_STRETCH = 8 * BLOCK_SIZE  # keys between two updates of the softmax
_MASKED, _BELOW_ANY_SCORE = np.float32(-1e30), np.float32(-1e20)
# A row's running state is its weighted sum of values, followed by these.
_PEAK, _TOTAL, _EXTRA = 0, 1, 16


class Problem(NamedTuple):
    """Addresses, then sizes."""

    out: int
    queries: int
    kv: int
    tiles: int
    blocks: int
    positions: int
    tile_count: int
    shared_tiles: int
    tokens: int
    query_stride: int
    heads: int
    kv_heads: int
    size: int
    splits: int
    window: int


@helper
def values_of(pool: Pointer, page: int, size: int) -> Pointer:
    return at(pool, 2 * page * BLOCK_SIZE * size)


@helper
def keys_of(pool: Pointer, page: int, size: int) -> Pointer:
    return at(pool, (2 * page + 1) * BLOCK_SIZE * size)


@helper
def key_index(place: int, dimension: int, paired: int) -> int:
    return (dimension // paired * BLOCK_SIZE + place) * paired + dimension % paired


@helper
def value_index(place: int, dimension: int, size: int, paired: int) -> int:
    return (place // paired * size + dimension) * paired + place % paired


@helper
def _padded(size: int) -> int:
    return size + -size % WIDTH


@helper
def _update_softmax(state: Pointer, scores: Pointer, weights: Pointer, blocks: int, size: int, scale: float) -> None:
    """Turn one row's scores into weights, and bring its earlier sums to the same scale."""
    extra = at(state, _padded(size))
    peak = extra[_PEAK]
    for i in range(blocks * BLOCK_SIZE):
        peak = larger(peak, scores[i])
    total, shift = np.float32(0), peak * scale
    for i in range(blocks * BLOCK_SIZE):
        weight = exp2(scores[i] * scale - shift, weights)
        store_in_long_loop(weights, i, weight)
        total += weight
    if peak > extra[_PEAK]:
        shrink = exp2((extra[_PEAK] - peak) * scale, state)
        for i in range(size):
            state[i] *= shrink
        extra[_TOTAL] *= shrink
        extra[_PEAK] = peak
    extra[_TOTAL] += total


@routine
def _attend(
    states: Pointer,
    queries: Pointer,
    pool: Pointer,
    table: Pointer,
    positions: Pointer,
    tokens: int,
    start: int,
    stop: int,
    p: Problem,
    scale: float,
    element: Element,
) -> None:
    """One KV head's queries, for `tokens` tokens, against the keys from `start` to `stop`."""
    kv_heads, group, size = p.kv_heads, p.heads // p.kv_heads, p.size
    rows, stride, paired = tokens * group, _padded(size) + _EXTRA, per_word(pool)
    depth = size // paired
    staged = scratch(rows * size, element)
    scores, weights = scratch(ROWS * _STRETCH, np.float32(0)), scratch(ROWS * _STRETCH, element)
    for row in range(rows):
        query, state = at(queries, row // group * p.query_stride + row % group * size), at(states, row * stride)
        for i in range(size):
            staged[row * size + i] = query[i]
        for i in range(stride):
            state[i] = 0
        state[_padded(size) + _PEAK] = _BELOW_ANY_SCORE

    last_block = (stop - 1) // BLOCK_SIZE
    for offset in range(start, stop, _STRETCH):
        first_block = offset // BLOCK_SIZE
        for first in range(0, rows, ROWS):
            count = min(ROWS, rows - first)
            length = min(_STRETCH, min(stop, positions[(first + count - 1) // group] + 1) - offset)
            blocks = -(-length // BLOCK_SIZE)
            if blocks <= 0:
                continue
            # Only the first rows find the stretch in main memory. They fetch each part ahead of its use.
            fetching = first == 0

            for block in range(blocks):
                page = table[first_block + block] * kv_heads
                keys, upcoming = keys_of(pool, page, size), values_of(pool, page, size)
                for column in range(0, BLOCK_SIZE, WIDTH):
                    tile_matmul(
                        at(scores, block * BLOCK_SIZE + column), _STRETCH,
                        at(staged, first * size), depth,
                        at(keys, column * paired), BLOCK_SIZE,
                        count, depth, False,
                        at(upcoming, column * paired), BLOCK_SIZE * fetching,
                    )  # fmt: skip

            for row in range(count):
                own = at(scores, row * _STRETCH)
                end = positions[(first + row) // group] + 1 - offset
                for i in range(max(min(length, end), 0), blocks * BLOCK_SIZE):
                    own[i] = _MASKED
                for i in range(min(length, end - p.window) if p.window else 0):
                    own[i] = _MASKED
                _update_softmax(
                    at(states, (first + row) * stride), own, at(weights, row * _STRETCH), blocks, size, scale
                )

            for block in range(blocks):
                values = values_of(pool, table[first_block + block] * kv_heads, size)
                following = min(first_block + block + _STRETCH // BLOCK_SIZE, last_block)
                upcoming = keys_of(pool, table[following] * kv_heads, size)
                for column in range(0, size, WIDTH):
                    tile_matmul(
                        at(states, first * stride + column), stride,
                        at(weights, block * BLOCK_SIZE), _STRETCH // paired,
                        at(values, column * paired), size,
                        count, -(-min(BLOCK_SIZE, length - block * BLOCK_SIZE) // paired), True,
                        at(upcoming, column * paired), size * fetching,
                    )  # fmt: skip


@helper
def _state(states: Any, p: Problem, split: int, kv_head: int, token: int) -> Pointer:
    row = ((split * p.kv_heads + kv_head) * p.tokens + token) * (p.heads // p.kv_heads)
    aligned = (np.int64(states.ctypes.data) + 63) & -64
    return at(pointer(aligned, np.float32(0)), row * (_padded(p.size) + _EXTRA))


@routine
def _attend_while_work_is_left(counter: Any, states: Any, p: Problem, scale: float, element: Element) -> None:
    group = p.heads // p.kv_heads
    while True:
        item = take_next(counter)
        if item >= p.tile_count * p.kv_heads * p.splits:
            return
        tile = at(pointer(p.tiles, np.int32(0)), item // (p.kv_heads * p.splits) * TILE_FIELDS)
        head, split = item // p.splits % p.kv_heads, item % p.splits
        first, count, table, start, prefix = tile[0], tile[1], tile[2], tile[3], tile[4]
        if not count:
            continue
        positions = at(pointer(p.positions, np.int32(0)), first)
        if p.window:
            start = max(0, positions[0] + 1 - p.window) // BLOCK_SIZE * BLOCK_SIZE
        stop = prefix if prefix else positions[count - 1] + 1
        share = -((start - stop) // (p.splits * BLOCK_SIZE)) * BLOCK_SIZE
        _attend(
            _state(states, p, split + p.splits * (prefix > 0), head, first),
            at(pointer(p.queries, element), first * p.query_stride + head * group * p.size),
            values_of(pointer(p.kv, element), head, p.size),
            at(pointer(p.blocks, np.int32(0)), table),
            positions,
            count,
            start + split * share,
            min(stop, start + (split + 1) * share),
            p,
            scale,
            element,
        )


@routine
def _merge(token: int, parts: int, states: Any, p: Problem, scale: float, element: Element) -> None:
    """Join the states that each of a token's heads reached over the parts of its keys."""
    group, extra = p.heads // p.kv_heads, _padded(p.size)
    for head in range(p.heads):
        member = head % group * (extra + _EXTRA)
        peak, total = _BELOW_ANY_SCORE, np.float32(0)
        for split in range(parts):
            peak = larger(peak, _state(states, p, split, head // group, token)[member + extra + _PEAK])
        sums = at(_state(states, p, 0, head // group, token), member)
        for split in range(parts):
            part = at(_state(states, p, split, head // group, token), member)
            share, kept = exp2((part[extra + _PEAK] - peak) * scale, sums), np.float32(split > 0)
            total += share * part[extra + _TOTAL]
            for i in range(p.size):
                sums[i] = kept * sums[i] + share * part[i]
        out = at(pointer(p.out, element), (token * p.heads + head) * p.size)
        for i in range(p.size):
            store(out, i, sums[i] / total)


@kernel
def attention(element: Element, fields: tuple[int, ...], scale_log2: float, threads: int) -> None:
    """`fields` are those of a Problem: numba takes a plain tuple several times faster."""
    p, scale = Problem(*fields), np.float32(scale_log2)
    states = np.empty(
        p.splits * (1 + (p.shared_tiles > 0)) * p.tokens * p.heads * (_padded(p.size) + _EXTRA) + 16, np.float32
    )
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _attend_while_work_is_left(counter, states, Problem(*fields), scale, element)
    tiles, splits = p.tiles, p.splits
    for number in prange(p.shared_tiles, p.tile_count):
        tile = at(pointer(tiles, np.int32(0)), number * TILE_FIELDS)
        for token in range(tile[0], tile[0] + tile[1]):
            _merge(token, splits * (1 + (tile[3] > 0)), states, Problem(*fields), scale, element)
