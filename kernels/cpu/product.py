"""The matrix product under every CPU kernel: a tile of sums that stays in vector registers.

Operands are read in 32-bit words, each one float32 or two bfloat16 that are neighbours along the
summed axis. That is the form that AVX-512's bf16 dot product takes, and one code path serves both.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hotzone.kernels.cpu.intrinsics import BF16, FEATURES, HAS_BF16, BFloat, Lowered, call, f32, i32, i64

# A tile of ROWS by VECTORS registers, and one row of the right operand, fill the register file.
LANES, VECTORS = (16, 4) if "+avx512f" in FEATURES else (8, 2) if "+avx" in FEATURES else (4, 4)
ROWS = 6
WIDTH = LANES * VECTORS

_FLOATS, _WORDS = ir.VectorType(f32, LANES), ir.VectorType(i32, LANES)
_LINE_WORDS = 16


def _multiply_add(builder: Any, total: Any, left: Any, right: Any, paired: bool) -> Any:
    def fused(total: Any, *factors: Any) -> Any:
        return call(
            builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *(builder.bitcast(x, _FLOATS) for x in factors), total
        )

    if not paired:
        return fused(total, left, right)
    if HAS_BF16:
        pairs = (builder.bitcast(x, ir.VectorType(BFloat(), 2 * LANES)) for x in (left, right))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)
    total = fused(total, *(builder.shl(x, _WORDS([16] * LANES)) for x in (left, right)))
    return fused(total, *(builder.and_(x, _WORDS([-1 << 16] * LANES)) for x in (left, right)))


def _emit_tile(builder: Any, rows: int, paired: bool, arguments: Any) -> None:
    out, out_stride, left, left_stride, right, right_stride, _, depth, accumulate, upcoming, upcoming_stride = arguments

    def word(base: Any, row: Any, stride: Any, column: Any) -> Any:
        return builder.gep(builder.bitcast(base, i32.as_pointer()), [builder.add(builder.mul(row, stride), column)])

    def vector(base: Any, row: Any, stride: Any, index: int, kind: Any) -> Any:
        return builder.bitcast(word(base, row, stride, i64(index * LANES)), kind.as_pointer())

    cells = [(row, index) for row in range(rows) for index in range(VECTORS)]
    homes = {(row, index): vector(out, i64(row), out_stride, index, _FLOATS) for row, index in cells}
    sums = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(builder.load(homes[cell], align=4), sums[cell])

    with cgutils.for_range(builder, depth) as loop:
        for column in range(0, WIDTH, _LINE_WORDS):
            line = builder.bitcast(word(upcoming, loop.index, upcoming_stride, i64(column)), cgutils.voidptr_t)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, i32(0), i32(2), i32(1))
        columns = [builder.load(vector(right, loop.index, right_stride, i, _WORDS), align=4) for i in range(VECTORS)]
        for row in range(rows):
            factor = builder.load(word(left, i64(row), left_stride, loop.index))
            spread = builder.shuffle_vector(
                builder.insert_element(_WORDS(None), factor, i32(0)), _WORDS(None), _WORDS(None)
            )
            for index, column in enumerate(columns):
                total = sums[row, index]
                builder.store(_multiply_add(builder, builder.load(total), spread, column, paired), total)

    for cell in cells:
        builder.store(builder.load(sums[cell]), homes[cell], align=4)


@intrinsic
def tile_product(
    typing: Any,
    out: Any,
    out_stride: Any,
    left: Any,
    left_stride: Any,
    right: Any,
    right_stride: Any,
    rows: Any,
    depth: Any,
    accumulate: Any,
    upcoming: Any,
    upcoming_stride: Any,
) -> Lowered:
    """`out[rows, WIDTH] = left[rows, depth] @ right[depth, WIDTH]`, or `+=` with `accumulate`.

    `out` is float32, strides and `depth` count words, and `rows` is at most ROWS. Meanwhile `depth`
    rows of `upcoming` are prefetched, so that memory is read while the arithmetic runs.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for count in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[6], i64(count))):
                _emit_tile(builder, count, left.dtype == BF16, arguments)

    size = types.int64
    return types.void(out, size, left, size, right, size, size, size, types.boolean, upcoming, size), emit
