"""Paged attention that reads blocks where they lie, with an online softmax.

A program takes one tile's queries for one KV head, so that grouped heads read their keys once.
Where several tiles share out a token's keys, each leaves a partial result, and `merge` joins them.
"""

import triton
import triton.language as tl

from hotzone.kernels.gpu.card import await_inputs


@triton.jit
def _absorb(
    state: tl.tuple,
    tile: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tuple:
    """Take the keys from `start` to `stop` into the running softmax. Unless MASKED, every row sees them all."""
    queries, pages, table, places, scale = tile
    sums, peak, total = state
    steps, columns = tl.arange(0, KEYS), tl.arange(0, PADDED)
    cells = steps[:, None] * SIZE + columns[None, :]
    for offset in tl.range(start, stop, KEYS, num_stages=1 if MASKED else None):
        block = tl.load(table + offset // BLOCK_SIZE).to(tl.int64)
        page = pages + (block * KV_HEADS * 2 * BLOCK_SIZE + offset % BLOCK_SIZE) * SIZE
        real = columns[None, :] < SIZE
        if MASKED:
            # Past the sequence's end lies whatever the block's last owner left, NaN included.
            real = real & (offset + steps[:, None] < stop)
        keys = tl.load(page + cells, real, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MASKED:
            ages = places[:, None] - (offset + steps[None, :])
            visible = ages >= 0
            if WINDOW > 0:
                visible &= ages < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        shrink = tl.exp2(peak - higher)
        values = tl.load(page + BLOCK_SIZE * SIZE + cells, real, other=0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
        peak, total = higher, total * shrink + tl.sum(weights, 1)
    return sums, peak, total


@triton.jit(do_not_specialize=["first_tile"])
def attend(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    part_starts: tl.tensor,
    first_tile: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The grid is (tiles, KV heads). `parts` is `[partial results, heads, SIZE]`."""
    await_inputs(EARLY)
    tile, head = tiles + (first_tile + tl.program_id(0)) * TILE_FIELDS, tl.program_id(1)
    first, count, table = tl.load(tile), tl.load(tile + 1), blocks + tl.load(tile + 2)
    start, stop, ordinal = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    if count > 0:
        rows, columns = tl.arange(0, ROWS), tl.arange(0, PADDED)
        used = rows < count * GROUP
        real = used[:, None] & (columns[None, :] < SIZE)
        corner = (first.to(tl.int64) * KV_HEADS + head) * GROUP * SIZE
        heads = rows // GROUP * KV_HEADS * GROUP + rows % GROUP
        cells = heads[:, None] * SIZE + columns[None, :]
        own = tl.load(queries + corner + cells, real, other=0.0)
        places = tl.load(positions + first + rows // GROUP, used, other=0)

        earliest, latest = tl.load(positions + first), tl.load(positions + first + count - 1)
        if WINDOW > 0:
            start = tl.maximum(start, tl.maximum(earliest + 1 - WINDOW, 0) // KEYS * KEYS)
        stop = tl.where(stop > 0, stop, latest + 1)

        work = own, kv + head * 2 * BLOCK_SIZE * SIZE, table, places, scale
        state = tl.zeros((ROWS, PADDED), tl.float32), tl.full((ROWS,), -1e20, tl.float32), tl.zeros((ROWS,), tl.float32)
        # Masks are needed only before the `edge` of the last row's window, and from the `diagonal` on.
        if WINDOW > 0:
            edge = tl.maximum(start, tl.minimum(stop, tl.cdiv(tl.maximum(latest + 1 - WINDOW, 0), KEYS) * KEYS))
            state = _absorb(state, work, start, edge, True, WINDOW, KEYS, KV_HEADS, SIZE, PADDED, BLOCK_SIZE)
            start = edge
        diagonal = tl.maximum(start, tl.minimum(stop, earliest + 1) // KEYS * KEYS)
        state = _absorb(state, work, start, diagonal, False, 0, KEYS, KV_HEADS, SIZE, PADDED, BLOCK_SIZE)
        state = _absorb(state, work, diagonal, stop, True, 0, KEYS, KV_HEADS, SIZE, PADDED, BLOCK_SIZE)
        sums, peak, total = state

        total = tl.maximum(total, 1e-30, propagate_nan=tl.PropagateNan.ALL)  # A tile may hold no key that a row sees.
        results = sums / total[:, None]
        if ordinal < 0:
            tl.store(out + corner + cells, results, real)
        else:
            part = tl.load(part_starts + first + rows // GROUP, used, other=0) + ordinal
            part = (part * KV_HEADS + head) * GROUP + rows % GROUP
            tl.store(parts + part[:, None] * SIZE + columns[None, :], results, real)
            tl.store(log_totals + part, peak + tl.log2(total), used)


@triton.jit
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    part_starts: tl.tensor,
    AT_ONCE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The grid is (tokens, heads)."""
    await_inputs(EARLY)
    token, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    start, stop = tl.load(part_starts + token), tl.load(part_starts + token + 1)
    if start < stop:
        sums, peak, total = tl.zeros((PADDED,), tl.float32), float("-inf"), 0.0
        for offset in range(start, stop, AT_ONCE):
            steps = offset + tl.arange(0, AT_ONCE)
            part, real = steps * HEADS + head, (steps[:, None] < stop) & (columns[None, :] < SIZE)
            results = tl.load(parts + part[:, None] * SIZE + columns[None, :], real, other=0.0)
            logs = tl.load(log_totals + part, steps < stop, other=float("-inf"))
            higher = tl.maximum(peak, tl.max(logs))
            shares, shrink = tl.exp2(logs - higher), tl.exp2(peak - higher)
            sums = sums * shrink + tl.sum(results * shares[:, None], 0)
            peak, total = higher, total * shrink + tl.sum(shares)
        tl.store(out + (token.to(tl.int64) * HEADS + head) * SIZE + columns, sums / total, columns < SIZE)
