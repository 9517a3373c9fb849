"""Matrix products with plain or quantised weights, of one matrix or of many experts.

The weights are the left operand of each dot. Tensor cores take as few as 8 columns on the right, which suits a few
rows of input, and only the left operand can come straight from the registers in which codes are widened.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

from hotzone.kernels.gpu import packed
from hotzone.kernels.gpu.card import await_inputs

_PREFETCH = tl.constexpr("{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }")


@triton.jit
def _prefetch(first: tl.tensor, pieces: tl.tensor, stride: tl.tensor, size: tl.tensor) -> None:
    """Have `pieces` runs of `size` elements, `stride` apart, brought into the L2 cache. Each thread asks for one."""
    threads = tl.arange(0, 32 * cuda.num_warps())
    addresses = (first + threads * stride).to(tl.int64)
    size *= first.dtype.element_ty.primitive_bitwidth // 8
    sizes = tl.where((threads < pieces) & (addresses & 15 == 0), size & -16, 0)  # Only whole 16 bytes can be asked for.
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [addresses, sizes], tl.int32, False, 1)


@triton.jit
def _prefetch_weights(
    weights: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    begin: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    """Of `width` outputs from `column` on, and `depth` inputs from `begin` on."""
    if scales is None:
        _prefetch(weights + column.to(tl.int64) * inputs + begin, width, inputs, depth)
    else:
        if FORMAT.group > 0:
            _prefetch(scales + begin // FORMAT.group * outputs + column, depth // FORMAT.group, outputs, width)
        words = weights + (begin // FORMAT.chunk * outputs + column) * packed.WORDS
        _prefetch(words, depth // FORMAT.chunk, outputs * packed.WORDS, width * packed.WORDS)


@triton.jit
def _expert_rows(starts: tl.tensor, ROWS: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tuple:
    """This program's expert, its first row, and the end of that expert's rows: 0 if the tiles ran out before it."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    begin = tl.load(starts + experts, experts < EXPERTS, other=0).to(tl.int32)
    end = tl.load(starts + experts + 1, experts < EXPERTS, other=0).to(tl.int32)
    tiles = tl.cdiv(end - begin, ROWS)
    tile = tl.program_id(2) - (tl.cumsum(tiles) - tiles)
    own = ((tile >= 0) & (tile < tiles)).to(tl.int32)
    return tl.sum(own * experts), tl.sum(own * (begin + tile * ROWS)), tl.sum(own * end)


@triton.jit(do_not_specialize=["count"])
def multiply(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    share: tl.tensor,
    ahead: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    EVEN: tl.constexpr,
    FORMAT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The grid is (tiles of columns, splits, tiles of rows), so that programs that run together share their rows.

    Each split sums over `share` of the inputs, into its own `[count, outputs]` of `out`. Within a program, the inputs
    are dealt out again, DEPTH at a time, among SLICES warps. If EVEN, they come out even. Without `scales`, the weights
    are plain. With `starts`, rows are sorted by expert, no tile has two experts' rows, and there may be spare tiles.
    """
    column, begin = tl.program_id(0) * COLUMNS, tl.program_id(1) * share
    end = tl.minimum(begin + share, inputs)
    if EARLY and starts is None:  # The kernel before this one seldom keeps the memory busy.
        width = tl.minimum(COLUMNS, outputs - column)
        depth = tl.where(tl.program_id(2) == 0, tl.minimum(ahead, end - begin), 0)
        _prefetch_weights(weights, scales, column, begin, width, depth, inputs, outputs, FORMAT)
    await_inputs(EARLY)
    if starts is None:
        row, stop, first, stored = tl.program_id(2) * ROWS, count, column, outputs
    else:
        expert, row, stop = _expert_rows(starts, ROWS, EXPERTS)
        first, stored = expert * outputs + column, EXPERTS * outputs
        if row >= stop:
            return

    # A line of the left operand is one output's weights in one slice.
    lines, rows = tl.arange(0, SLICES * COLUMNS), tl.arange(0, ROWS)
    columns, offsets = tl.minimum(lines % COLUMNS, outputs - 1 - column), lines // COLUMNS * DEPTH
    if scales is None:
        weights += first.to(tl.int64) * inputs
    else:
        weights += first * packed.WORDS
        scales += first
    x += row.to(tl.int64) * inputs
    if SLICES == 1:  # Hopper's fastest instructions are used only for dots of two dimensions.
        x_rows, x_places = rows[:, None], tl.arange(0, DEPTH)[None, :]
        sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    else:
        x_rows, x_places = rows[None, :, None], tl.arange(0, SLICES)[:, None, None] * DEPTH + tl.arange(0, DEPTH)
        sums = tl.zeros((SLICES, COLUMNS, ROWS), tl.float32)
    # With few rows there are fewer sums than weights, so it is the sums that are scaled, if one scale serves a line.
    SCALE_SUMS: tl.constexpr = scales is not None and ROWS <= 32 and packed.granule(FORMAT.group, DEPTH) == DEPTH

    for start in tl.range(begin, end, SLICES * DEPTH, num_stages=STAGES):
        exist = x_rows < stop - row if EVEN else (x_rows < stop - row) & (x_places < inputs - start)
        right = tl.load(x + start + (x_rows * inputs + x_places), exist, other=0.0)
        if scales is None:
            places = offsets[:, None] + tl.arange(0, DEPTH)
            pointers = weights + start + (columns[:, None] * inputs + places)
            left = tl.load(pointers) if EVEN else tl.load(pointers, places < inputs - start, other=0.0)
        else:
            left, factors = packed.load(
                weights, scales, columns, offsets, start, inputs, stored, DEPTH, EVEN, right.dtype, FORMAT
            )
            if not SCALE_SUMS:
                left = packed.scaled(left, factors)
        if SLICES == 1:
            right = right.trans()
        else:
            left, right = left.reshape(SLICES, COLUMNS, DEPTH), right.permute(0, 2, 1)
        if SCALE_SUMS:
            factors = factors if SLICES == 1 else factors.reshape(SLICES, COLUMNS, 1)
            sums += tl.dot(left, right, input_precision="ieee") * factors
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee")

    if SLICES > 1:
        sums = sums.sum(0)
    own = column + tl.arange(0, COLUMNS)[:, None]
    if bias is not None:
        sums += tl.load(bias + own, own < tl.where(begin == 0, outputs, 0), other=0.0).to(tl.float32)
    out += (tl.program_id(1) * count + row).to(tl.int64) * outputs
    tl.store(out + rows[None, :] * outputs + own, sums, (rows[None, :] < stop - row) & (own < outputs))


@triton.jit(do_not_specialize=["count", "splits"])
def add_splits(
    out: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    MOST_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Atomic additions would save this kernel, but their order, and so their rounding, would vary from run to run."""
    await_inputs(EARLY)
    size, places = count * outputs, tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MOST_SPLITS):
        total += tl.load(parts + split * size + places, places < tl.where(split < splits, size, 0), other=0.0)
    tl.store(out + places, total, places < size)
