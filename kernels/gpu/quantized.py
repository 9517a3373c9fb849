"""A matrix product that reads quantised weights and widens them in registers."""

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


@triton.jit(do_not_specialize=["count"])
def multiply(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    CODING: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, tiles of columns)."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    within = tl.minimum(columns, OUTPUTS - 1).to(tl.int64)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        left = tl.load(
            x + rows[:, None] * INPUTS + start + tl.arange(0, DEPTH)[None, :], rows[:, None] < count, other=0.0
        )
        right = _weights(codes, scales, zeros, within, start, INPUTS, DEPTH, GROUP, CODING)
        sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + within).to(tl.float32)[None, :]
    tl.store(
        out + rows[:, None] * OUTPUTS + columns[None, :], sums, (rows[:, None] < count) & (columns[None, :] < OUTPUTS)
    )
