"""The matrix product under every CPU kernel: a tile of sums that stays in vector registers.

The left operand is read in 32-bit words: one float32, or two bfloat16 or int16 that are neighbours
along the summed axis. That is the form that x86's dot-product instructions take, and one code path
serves all three. The right operand has the same form, or is quantised and widened as it is loaded.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hotzone.kernels.cpu.intrinsics import BF16, FEATURES, HAS_BF16, BFloat, Lowered, call, f32, i8, i16, i32, i64
from hotzone.kernels.quantized import Coding

# A tile of ROWS by VECTORS registers, and one row of the right operand, fill the register file.
LANES, VECTORS = (16, 4) if "+avx512bw" in FEATURES else (8, 2) if "+avx" in FEATURES else (4, 4)
ROWS = 6
WIDTH = LANES * VECTORS

_FLOATS, _WORDS, _HALVES = ir.VectorType(f32, LANES), ir.VectorType(i32, LANES), ir.VectorType(i16, 2 * LANES)
_LINE_WORDS = 16
_ROW_WORDS = {None: WIDTH, Coding.INT8: WIDTH // 2, Coding.INT4: WIDTH // 4, Coding.FP8: WIDTH // 4}


def _multiply_add(builder: Any, total: Any, left: Any, right: Any, element: Any) -> Any:
    """`left` and `right` are words. `total` holds floats, or integers if `element` is int16."""

    def fused(total: Any, *factors: Any) -> Any:
        return call(
            builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *(builder.bitcast(x, _FLOATS) for x in factors), total
        )

    if element == types.int16:
        # LLVM knows this pattern as pmaddwd, and fuses it with the sum where there is VNNI.
        wide = (builder.sext(builder.bitcast(x, _HALVES), ir.VectorType(i32, 2 * LANES)) for x in (left, right))
        products = builder.mul(*wide)
        even, odd = (builder.shuffle_vector(products, products, _WORDS(list(range(n, 2 * LANES, 2)))) for n in (0, 1))
        return builder.add(total, builder.add(even, odd))
    if element != BF16:
        return fused(total, left, right)
    if HAS_BF16:
        pairs = (builder.bitcast(x, ir.VectorType(BFloat(), 2 * LANES)) for x in (left, right))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)
    total = fused(total, *(builder.shl(x, _WORDS(16)) for x in (left, right)))
    return fused(total, *(builder.and_(x, _WORDS(-1 << 16)) for x in (left, right)))


def _load_row(builder: Any, row: Any, coding: Coding | None) -> list[Any]:
    """One row of the right operand, as VECTORS vectors of words."""

    def loaded(kind: Any, count: int) -> list[Any]:
        start = builder.bitcast(row, kind.as_pointer())
        return [builder.load(builder.gep(start, [i64(index)]), align=1) for index in range(count)]

    if coding is None:
        return loaded(_WORDS, VECTORS)
    if coding is Coding.FP8:  # e4m3 is float16 with a shorter exponent: this gives its value over 256
        halves = ir.VectorType(i16, LANES)
        codes = loaded(ir.VectorType(i8, LANES), VECTORS)
        bits = (builder.and_(builder.shl(builder.sext(code, halves), halves(7)), halves(0xBFFF)) for code in codes)
        vectors = [builder.fpext(builder.bitcast(x, ir.VectorType(ir.HalfType(), LANES)), _FLOATS) for x in bits]
    else:
        codes = loaded(ir.VectorType(i8, 2 * LANES), VECTORS // (2 if coding is Coding.INT4 else 1))
        vectors = [builder.zext(code, _HALVES) for code in codes]
        if coding is Coding.INT4:
            vectors = [part for x in vectors for part in (builder.and_(x, _HALVES(15)), builder.lshr(x, _HALVES(4)))]
    return [builder.bitcast(vector, _WORDS) for vector in vectors]


def _emit_tile(builder: Any, rows: int, element: Any, coding: Coding | None, arguments: Any) -> None:
    out, out_stride, left, left_stride, right, right_stride, _, depth, accumulate, upcoming, upcoming_stride = arguments
    integers = element == types.int16

    def word(base: Any, row: Any, stride: Any, column: Any) -> Any:
        return builder.gep(builder.bitcast(base, i32.as_pointer()), [builder.add(builder.mul(row, stride), column)])

    cells = [(row, index) for row in range(rows) for index in range(VECTORS)]
    homes = {
        (r, i): builder.bitcast(word(out, i64(r), out_stride, i64(i * LANES)), _FLOATS.as_pointer()) for r, i in cells
    }
    sums = {cell: cgutils.alloca_once_value(builder, (_WORDS if integers else _FLOATS)(None)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in () if integers else cells:
            builder.store(builder.load(homes[cell], align=4), sums[cell])

    with cgutils.for_range(builder, depth) as loop:
        for column in range(0, _ROW_WORDS[coding], _LINE_WORDS):
            line = builder.bitcast(word(upcoming, loop.index, upcoming_stride, i64(column)), cgutils.voidptr_t)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, i32(0), i32(2), i32(1))  # to read, into L2
        columns = _load_row(builder, word(right, loop.index, right_stride, i64(0)), coding)
        for row in range(rows):
            factor = builder.insert_element(
                _WORDS(None), builder.load(word(left, i64(row), left_stride, loop.index)), i32(0)
            )
            spread = builder.shuffle_vector(factor, factor, _WORDS(None))
            for index, column in enumerate(columns):
                total = sums[row, index]
                builder.store(_multiply_add(builder, builder.load(total), spread, column, element), total)

    for cell in cells:
        total = builder.load(sums[cell])
        builder.store(builder.sitofp(total, _FLOATS) if integers else total, homes[cell], align=4)


def _matmul(coding: Coding | None) -> Any:
    @intrinsic
    def tile_matmul(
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
        """`out[rows, WIDTH] = left[rows, depth] @ right[depth, WIDTH]`, or for floats `+=` with `accumulate`.

        `out` is float32, strides and `depth` count words, and `rows` is at most ROWS. Meanwhile `depth`
        rows of `upcoming` are prefetched, so that memory is read while the arithmetic runs.
        """

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            for count in range(1, ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", arguments[6], i64(count))):
                    _emit_tile(builder, count, left.dtype, coding, arguments)

        size = types.int64
        return types.void(out, size, left, size, right, size, size, size, types.boolean, upcoming, size), emit

    return tile_matmul


tile_matmul, int8_matmul, int4_matmul, fp8_matmul = map(_matmul, (None, Coding.INT8, Coding.INT4, Coding.FP8))
