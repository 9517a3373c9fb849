"""Paged attention that reads blocks where they lie, with an online softmax.

A program takes one tile's queries for one KV head, so that grouped heads read their keys once.
When that makes too few programs to fill the card, the keys are split among several and merged.
"""

import triton
import triton.language as tl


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


@triton.jit(do_not_specialize=["first_tile", "first_token", "first_part", "part_count"])
def attend(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    first_tile: tl.tensor,
    first_token: tl.tensor,
    first_part: tl.tensor,
    part_count: tl.tensor,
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
) -> None:
    """The grid is (tiles, KV heads, splits). With `parts`, results go there for `merge`, not to `out`.

    `parts` is `[tokens from first_token, heads, part_count, SIZE]`.
    """
    tile, head, split = tiles + (first_tile + tl.program_id(0)) * TILE_FIELDS, tl.program_id(1), tl.program_id(2)
    first, count, table = tl.load(tile), tl.load(tile + 1), blocks + tl.load(tile + 2)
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
        begin, prefix = tl.load(tile + 3), tl.load(tile + 4)
        if WINDOW > 0:
            begin = tl.maximum(earliest + 1 - WINDOW, 0) // KEYS * KEYS
        end = tl.where(prefix > 0, prefix, latest + 1)
        share = tl.cdiv(end - begin, tl.num_programs(2) * KEYS) * KEYS
        start = begin + split * share
        stop = tl.minimum(end, start + share)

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

        total = tl.maximum(total, 1e-30, propagate_nan=tl.PropagateNan.ALL)  # a split may hold no key that a row sees
        if parts is None:
            tl.store(out + corner + cells, sums / total[:, None], real)
        else:
            part = (((first - first_token) * KV_HEADS + head) * GROUP + heads) * part_count + first_part + split
            tl.store(parts + part[:, None] * SIZE + columns[None, :], sums / total[:, None], real)
            tl.store(log_totals + part, peak + tl.log2(total), used)


@triton.jit(do_not_specialize=["first_tile", "first_token", "own_parts", "part_count"])
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    tiles: tl.tensor,
    first_tile: tl.tensor,
    first_token: tl.tensor,
    own_parts: tl.tensor,
    part_count: tl.tensor,
    MAX_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
) -> None:
    """The grid is (tiles, tokens in a tile, heads). Parts after a tile's own are those of a shared prefix."""
    tile, head = tiles + (first_tile + tl.program_id(0)) * TILE_FIELDS, tl.program_id(2)
    if tl.program_id(1) < tl.load(tile + 1):
        token = tl.load(tile) + tl.program_id(1)
        steps, columns = tl.arange(0, MAX_PARTS), tl.arange(0, PADDED)
        count = tl.where(tl.load(tile + 3) > 0, part_count, own_parts)
        part = ((token - first_token) * HEADS + head) * part_count + steps
        logs = tl.load(log_totals + part, steps < count, other=float("-inf"))
        shares = tl.exp2(logs - tl.max(logs))
        real = (steps[:, None] < count) & (columns[None, :] < SIZE)
        results = tl.load(parts + part[:, None] * SIZE + columns[None, :], real, other=0.0)
        target = out + (token.to(tl.int64) * HEADS + head) * SIZE
        tl.store(target + columns, tl.sum(results * shares[:, None], 0) / tl.sum(shares), columns < SIZE)
