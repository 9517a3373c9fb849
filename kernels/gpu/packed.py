"""How quantised weights lie on a GPU, and how a kernel turns them into floats in a few instructions each.

A row of codes is cut into *chunks* of 32 16-bit words. A word holds one code from each *plane* of its chunk, where a
plane is 32 consecutive inputs. A register holds two words, so one shift and one mask give two neighbouring codes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from hotzone.kernels.gpu.card import await_inputs
from hotzone.kernels.quantized import Coding, Quantized

WORDS = tl.constexpr(32)
_INT4, _FP8 = tl.constexpr(int(Coding.INT4)), tl.constexpr(int(Coding.FP8))


class Format(NamedTuple):
    """What a kernel is compiled for."""

    coding: int
    chunk: int
    """Inputs in a chunk."""
    group: int
    """Inputs that share a scale. 0 if all do, so that such weights of any width share their kernels."""
    assembly: bool
    """Whether inline assembly can be used."""


def pack(weight: Quantized, *, assembly: bool) -> tuple[Tensor, Tensor, Format]:
    """The words, as `[chunks, outputs, WORDS]`, and the scales, as int32 `[groups, outputs]`.

    A scale's lowest byte is replaced by its zero. What is left is still more exact than any 16-bit float.
    """
    bits, inputs = 4 if weight.coding is Coding.INT4 else 8, weight.shape[1]
    chunk = WORDS.value * 16 // bits
    codes = functional.pad(weight.codes, (0, -inputs % chunk)) if inputs % chunk else weight.codes
    planes = codes.unflatten(1, (-1, 16 // bits, WORDS.value))
    if bits == 4:
        planes = planes[:, :, 0::2] | planes[:, :, 1::2] << 4
    words = planes.permute(1, 0, 3, 2).contiguous().view(torch.int16).squeeze(3)
    scales = (weight.scales.view(torch.int32) + 128) & -256 | weight.zeros
    group = 0 if weight.group == inputs else weight.group
    return words, scales.T.contiguous(), Format(int(weight.coding), chunk, group, assembly)


@triton.constexpr_function
def granule(group: int, depth: int) -> int:
    """How many inputs are sure to share a scale, in a tile `depth` inputs deep. `depth` is a power of two."""
    return min(depth, group & -group) if group else depth


@triton.constexpr_function
def _field_assembly(shift: int, mask: int, flip: int) -> str:
    shifted = f"shr.b32 t, $1, {shift};" if shift >= 0 else f"shl.b32 t, $1, {-shift};"
    return f"{{ .reg .b32 t; {shifted} lop3.b32 $0, t, {mask * 0x10001:#x}, {flip * 0x10001:#x}, 0x6a; }}"


@triton.jit
def _field(
    words: tl.tensor,
    SHIFT: tl.constexpr,
    MASK: tl.constexpr,
    FLIP: tl.constexpr,
    HALF: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """The 16-bit floats whose bits are `(words >> SHIFT) & MASK ^ FLIP`. The compiler would take one word at a time."""
    if FORMAT.assembly:
        field = tl.inline_asm_elementwise(_field_assembly(SHIFT, MASK, FLIP), "=r,r", [words], HALF.value, True, 2)
    else:
        bits = words.to(tl.uint16, bitcast=True)
        bits = bits >> SHIFT if SHIFT >= 0 else bits << -SHIFT
        field = (bits & MASK ^ FLIP).to(HALF, bitcast=True)
    return field


@triton.jit
def _plane(words: tl.tensor, SHIFT: tl.constexpr, HALF: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """The codes that start at bit SHIFT, exactly, as floats. Integer codes are too large by a constant."""
    # In this float, which is 128 or 1024, the last bit is worth 1. So writing a code into its low bits adds the code.
    WHOLE: tl.constexpr = 0x4300 if HALF.is_bf16() else 0x6400
    if FORMAT.coding == _INT4:
        codes = _field(words, SHIFT, 0xF, WHOLE, HALF, FORMAT)
    elif FORMAT.coding == _FP8:
        # e4m3 has a shorter exponent. The power of two that makes up for that also brings the sign.
        PLACE: tl.constexpr = 4 if HALF.is_bf16() else 7
        magnitude = _field(words, SHIFT - PLACE, 0x7F << PLACE, 0, HALF, FORMAT)
        codes = magnitude * _field(words, SHIFT - 8, 0x8000, 0x7B80 if HALF.is_bf16() else 0x5C00, HALF, FORMAT)
    else:
        # bfloat16 has room for only seven bits, so the eighth goes into a second, negative float.
        low = _field(words, SHIFT, 0x7F, WHOLE, HALF, FORMAT)
        codes = low + _field(words, SHIFT, 0x80, WHOLE ^ 0x8080, HALF, FORMAT)
    return codes


@triton.jit
def _spread(values: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    LINES: tl.constexpr = values.shape[0]
    GRANULES: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(LINES, GRANULES, DEPTH // GRANULES).reshape(LINES, DEPTH)


@triton.jit
def load(
    words: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    offsets: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """Line `i` is DEPTH weights of output `columns[i]`, from input `start + offsets[i]` on. If EVEN, all exist.

    Returns the codes less their zeros, as `[lines, DEPTH]`, and the float32 scales, as `[lines, granules]`.
    """
    LINES: tl.constexpr = columns.shape[0]
    CHUNK: tl.constexpr = FORMAT.chunk
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    chunks = offsets[None, :] // CHUNK + tl.arange(0, DEPTH // CHUNK)[:, None]
    places = (chunks * outputs + columns[None, :])[:, :, None] * WORDS + tl.arange(0, WORDS)
    pointers = words + start // CHUNK * outputs * WORDS + places
    tile = tl.load(pointers) if EVEN else tl.load(pointers, (chunks * CHUNK < inputs - start)[:, :, None], other=0)
    codes = tl.join(_plane(tile, 0, HALF, FORMAT), _plane(tile, 8, HALF, FORMAT))
    if FORMAT.coding == _INT4:
        codes = tl.join(codes, tl.join(_plane(tile, 4, HALF, FORMAT), _plane(tile, 12, HALF, FORMAT)))
    # Both this and `_spread` only rename registers.
    codes = codes.reshape(DEPTH // CHUNK, LINES, WORDS, CHUNK // WORDS).permute(1, 0, 3, 2).reshape(LINES, DEPTH)

    if FORMAT.group == 0:
        both = tl.load(scales + columns)[:, None]
    else:
        GRANULE: tl.constexpr = granule(FORMAT.group, DEPTH)
        firsts = start + offsets[None, :] + tl.arange(0, DEPTH // GRANULE)[:, None] * GRANULE
        groups = (firsts if EVEN else tl.minimum(firsts, inputs - 1)) // FORMAT.group
        both = tl.load(scales + groups * outputs + columns[None, :]).trans()
    codes = codes.to(DTYPE)
    if FORMAT.coding != _FP8:
        EXCESS: tl.constexpr = (128 if HALF.is_bf16() else 1024) if FORMAT.coding == _INT4 else -128
        codes -= _spread(((both & 255) + EXCESS).to(tl.float32).to(DTYPE), DEPTH)
    return codes, (both & -256).to(tl.float32, bitcast=True)


@triton.jit
def scaled(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return codes * _spread(scales.to(codes.dtype), codes.shape[1])


@triton.jit(do_not_specialize=["first", "count"])
def widen(
    out: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write `count` outputs' weights, from output `first` on, as plain `[count, inputs]`."""
    own, start = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(0) * DEPTH
    columns, offsets = tl.minimum(first + own, outputs - 1), tl.zeros_like(own)
    codes, factors = load(
        words, scales, columns, offsets, start, inputs, outputs, DEPTH, False, out.dtype.element_ty, FORMAT
    )
    await_inputs(EARLY)
    places = start + tl.arange(0, DEPTH)[None, :]
    tl.store(out + own[:, None] * inputs + places, scaled(codes, factors), (own[:, None] < count) & (places < inputs))
