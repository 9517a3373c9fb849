"""The matrix products that torch lacks: over quantised weights, widened in registers, and over many experts."""

import triton
import triton.language as tl


@triton.jit
def _weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    CODING: tl.constexpr,
) -> tl.tensor:
    """`[outputs, DEPTH]` weights from input `start` on, which lie in one group. CODING is a `Coding`."""
    if CODING == 1:
        pairs = tl.load(codes + outputs[:, None] * (INPUTS // 2) + start // 2 + tl.arange(0, DEPTH // 2)[None, :])
        values = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32)
    else:
        raw = tl.load(codes + outputs[:, None] * INPUTS + start + tl.arange(0, DEPTH)[None, :])
        if CODING == 2:
            # e4m3 is float16 with a shorter exponent. By bits, it also works on cards that have no fp8.
            bits = raw.to(tl.uint16)
            values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            values = raw.to(tl.float32)
    group = outputs * (INPUTS // GROUP) + start // GROUP
    return (values - tl.load(zeros + group).to(tl.float32)[:, None]) * tl.load(scales + group)[:, None]


@triton.jit
def _expert_rows(starts: tl.tensor, ROWS: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """This program's expert, its first row, and the end of that expert's rows: 0 if the tiles ran out before it."""
    experts = tl.arange(0, PADDED)
    begin = tl.load(starts + experts, experts < EXPERTS, other=0)
    end = tl.load(starts + experts + 1, experts < EXPERTS, other=0)
    tiles = tl.cdiv(end - begin, ROWS)
    tile = tl.program_id(0) - (tl.cumsum(tiles) - tiles)
    own = ((tile >= 0) & (tile < tiles)).to(tl.int64)
    return tl.sum(own * experts), tl.sum(own * (begin + tile * ROWS)), tl.sum(own * end)


@triton.jit(do_not_specialize=["count"])
def multiply(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    CODING: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, tiles of columns). Without `scales`, the weights are plain.

    With `starts`, rows are sorted by expert, no tile has two experts' rows, and the grid may have tiles to spare.
    """
    if starts is None:
        expert, first, end = 0, tl.program_id(0).to(tl.int64) * ROWS, count
    else:
        expert, first, end = _expert_rows(starts, ROWS, EXPERTS, EXPERTS_PADDED)
    if first < end:
        rows, columns = first + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        within = expert * OUTPUTS + tl.minimum(columns, OUTPUTS - 1).to(tl.int64)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inputs = start + tl.arange(0, DEPTH)[None, :]
            left = tl.load(x + rows * INPUTS + inputs, (rows < end) & (inputs < INPUTS), other=0.0)
            if scales is None:
                right = tl.load(weights + within[:, None] * INPUTS + inputs, inputs < INPUTS, other=0.0)
            else:
                right = _weights(weights, scales, zeros, within, start, INPUTS, DEPTH, GROUP, CODING).to(left.dtype)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
        if bias is not None:
            sums += tl.load(bias + within).to(tl.float32)[None, :]
        tl.store(out + rows * OUTPUTS + columns[None, :], sums, (rows < end) & (columns[None, :] < OUTPUTS))
