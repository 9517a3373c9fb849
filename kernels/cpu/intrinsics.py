"""Scalar instructions that numba lacks, written in LLVM IR. Loops over them are vectorised."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

type Lowered = tuple[Any, Callable[..., Any]]
"""What an intrinsic gives numba: its signature, and a function that emits its code."""

FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
HAS_BF16 = "+avx512bf16" in FEATURES
BF16 = types.uint16  # numba has no bfloat16, so kernels hold its bits

i8, i16, i32, i64 = map(ir.IntType, (8, 16, 32, 64))
f32 = ir.FloatType()


class BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite does not wrap."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of LLVM's own functions."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Lowered:
    """Give an address the type of `element`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(element)(types.int64, element), emit


@intrinsic
def at(typing: Any, base: Any, offset: Any) -> Lowered:
    """The pointer `offset` elements after `base`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return base(base, types.int64), emit


@intrinsic
def per_word(typing: Any, data: Any) -> Lowered:
    """How many of a pointer's elements make a 32-bit word, as a compile-time constant."""
    return types.int64(data), lambda *_: i64(32 // data.dtype.bitwidth)


@intrinsic
def load(typing: Any, data: Any, index: Any) -> Lowered:
    """`data[index]` as float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(builder.gep(arguments[0], [arguments[1]]))
        return builder.bitcast(builder.shl(builder.zext(value, i32), i32(16)), f32) if data.dtype == BF16 else value

    return types.float32(data, types.int64), emit


def _storing(by_instruction: bool) -> Any:
    @intrinsic
    def store(typing: Any, data: Any, index: Any, value: Any) -> Lowered:
        """`data[index] = value`, rounded to the nearest element, ties to even."""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            base, offset, number = arguments
            if data.dtype == BF16 and by_instruction:
                number = builder.bitcast(builder.fptrunc(number, BFloat()), i16)
            elif data.dtype == BF16:
                bits = builder.bitcast(number, i32)
                half = builder.add(i32(0x7FFF), builder.and_(builder.lshr(bits, i32(16)), i32(1)))
                number = builder.trunc(builder.lshr(builder.add(bits, half), i32(16)), i16)
            builder.store(number, builder.gep(base, [offset]))

        return types.void(data, types.int64, types.float32), emit

    return store


# The conversion instruction is quicker, but makes LLVM pick narrow vectors for all but long loops of arithmetic.
store, store_in_long_loop = _storing(by_instruction=False), _storing(by_instruction=HAS_BF16)


@intrinsic
def larger(typing: Any, first: Any, second: Any) -> Lowered:
    """The maximum, in the form that LLVM turns into a vector reduction. Unspecified for NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(f32, [f32, f32]), "llvm.maxnum.f32")
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


# Polynomials for 2**x on [-0.5, 0.5], highest power first. Relative errors: 1e-4 and 1e-7.
_COARSE = (0.05500893, 0.24221096, 0.69328293, 1.0)
_FINE = (1.5403530e-4, 1.3390863e-3, 9.6181291e-3, 5.5503571e-2, 0.24022651, 0.69314719, 1.0)


@intrinsic
def exp2(typing: Any, power: Any, destination: Any) -> Lowered:
    """2**power, as precise as the elements of `destination` need. NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = arguments[0]
        # The lower bound keeps products clear of denormals, which are slow on some processors.
        for comparison, bound in (("<", f32(-100)), (">", f32(100))):
            x = builder.select(builder.fcmp_ordered(comparison, x, bound), bound, x)
        whole = call(builder, "llvm.rint.f32", f32, x)
        fraction = builder.fsub(x, whole)
        result, *rest = map(f32, _COARSE if destination.dtype == BF16 else _FINE)
        for coefficient in rest:
            result = call(builder, "llvm.fmuladd.f32", f32, result, fraction, coefficient)
        exponent = builder.shl(builder.add(builder.fptosi(whole, i32), i32(127)), i32(23))
        return builder.fmul(result, builder.bitcast(exponent, f32))

    return types.float32(types.float32, destination), emit


@intrinsic
def take_next(typing: Any, counter: Any) -> Lowered:
    """Count `counter[0]` up atomically and return its old value: threads share out work with it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", data, i64(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def scratch(typing: Any, size: Any, element: Any) -> Lowered:
    """`size` elements on the stack, aligned to a cache line, until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = builder.alloca(context.get_data_type(element), arguments[0])
        memory.align = 64
        return memory

    return types.CPointer(element)(types.int64, element), emit
