"""Linear layers over quantised weights.

For integer codes the input becomes int16, with a scale for each stretch of it. That loses less than
bfloat16 does, and leaves only integer products in the inner loop. FP8 codes meet the input as float32.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange
from torch import Tensor
from torch.nn import functional

from hotzone.kernels.cpu.intrinsics import at, larger, load, pointer, scratch
from hotzone.kernels.cpu.jit import Element, kernel, routine
from hotzone.kernels.cpu.linear import BAND, panels, write_rows
from hotzone.kernels.cpu.matmul import LANES, ROWS, WIDTH, fp8_matmul, int4_matmul, int8_matmul
from hotzone.kernels.quantized import Coding, Quantized

_LONGEST_STRETCH = 256  # 256 products of a byte and an int16 just fit an int32
_READ_AHEAD = 4096  # bytes
_INT4, _FP8 = int(Coding.INT4), int(Coding.FP8)


class Problem(NamedTuple):
    """Addresses, then sizes."""

    out: int
    x: int
    codes: int
    scales: int
    zeros: int
    bias: int
    rows: int
    inputs: int
    outputs: int
    group: int
    stretch: int
    coding: int


def stretch_of(weight: Quantized) -> int:
    return next(length for length in range(_LONGEST_STRETCH, 0, -2) if weight.group % length == 0)


def packed(weight: Quantized) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zeros in the order that they are read. A byte of 4-bit codes serves two vectors."""
    is_fp8 = weight.coding is Coding.FP8
    codes = panels(weight.codes, 1 if is_fp8 else 2)
    if weight.coding is Coding.INT4:
        low, high = codes.unflatten(2, (-1, 2, LANES)).unbind(3)
        codes = low | high << 4
    scales, zeros = (
        functional.pad(part, (0, 0, 0, -len(part) % WIDTH)).unflatten(0, (-1, WIDTH)).transpose(1, 2)
        for part in (weight.scales * (256 if is_fp8 else 1), weight.zeros)
    )
    return codes, scales, zeros


@routine
def _stage(p: Problem, row: int, staged: Any, summaries: Any, element: Element) -> None:
    """One row of the input, and for each stretch of it the scale and the sum of what was staged."""
    for number in range(p.inputs // p.stretch):
        start = row * p.inputs + number * p.stretch
        x, address = at(pointer(p.x, element), start), np.int64(staged.ctypes.data)
        peak, total = np.float32(1e-30), np.float32(0)
        if p.coding == _FP8:
            floats = at(pointer(address, np.float32(0)), start)
            for i in range(p.stretch):
                floats[i] = load(x, i)
            summaries[row, number, 0], summaries[row, number, 1] = 1, 0
            continue
        for i in range(p.stretch):
            peak = larger(peak, abs(load(x, i)))
        integers, factor = at(pointer(address, np.int16(0)), start), np.float32(32767) / peak
        for i in range(p.stretch):
            rounded = np.rint(load(x, i) * factor)
            integers[i] = np.int16(np.int32(rounded))
            total += rounded  # which also carries any NaN along
        summaries[row, number, 0], summaries[row, number, 1] = 1 / factor, total


@routine
def _multiply_panel(p: Problem, panel: int, first: int, staged: Any, summaries: Any, element: Element) -> None:
    rows, stretches, address = min(BAND, p.rows - first), p.inputs // p.stretch, np.int64(staged.ctypes.data)
    sums, part = scratch(ROWS * WIDTH, np.float32(0)), scratch(ROWS * WIDTH, np.float32(0))
    stretch_bytes = p.stretch * WIDTH // (2 if p.coding == _INT4 else 1)
    column, tiles = panel * WIDTH, -(-rows // ROWS)
    for tile in range(tiles):
        top = first + tile * ROWS
        count = min(ROWS, first + rows - top)
        for i in range(count * WIDTH):
            sums[i] = 0
        for number in range(stretches):
            codes = at(pointer(p.codes, np.uint8(0)), (panel * stretches + number) * stretch_bytes)
            start = top * p.inputs + number * p.stretch
            # One tile reads just ahead of itself. Several fetch the next panel between them.
            ahead = at(codes, _READ_AHEAD if tiles == 1 else stretches * stretch_bytes)
            fetching = number % tiles == tile
            integers, half, quarter = at(pointer(address, np.int16(0)), start), p.stretch // 2, WIDTH // 4
            if p.coding == _FP8:
                floats = at(pointer(address, np.float32(0)), start)
                fp8_matmul(
                    part, WIDTH, floats, p.inputs, codes, quarter, count, p.stretch, False, ahead, quarter * fetching
                )
            elif p.coding == _INT4:
                int4_matmul(
                    part, WIDTH, integers, p.inputs // 2, codes, quarter, count, half, False, ahead, quarter * fetching
                )
            else:
                words = WIDTH // 2
                int8_matmul(
                    part, WIDTH, integers, p.inputs // 2, codes, words, count, half, False, ahead, words * fetching
                )
            place = (panel * p.inputs + number * p.stretch) // p.group * WIDTH
            scales, zeros = at(pointer(p.scales, np.float32(0)), place), at(pointer(p.zeros, np.uint8(0)), place)
            for row in range(count):
                scale, total = summaries[top + row, number, 0], summaries[top + row, number, 1]
                own, products = at(sums, row * WIDTH), at(part, row * WIDTH)
                for i in range(WIDTH):
                    own[i] += scale * scales[i] * (products[i] - np.float32(zeros[i]) * total)
        out, bias = at(pointer(p.out, element), top * p.outputs + column), at(pointer(p.bias, element), column)
        write_rows(out, sums, bias, count, min(WIDTH, p.outputs - column), p.outputs)


@kernel
def multiply(element: Element, fields: tuple[int, ...], threads: int) -> None:
    p = Problem(*fields)
    count, rows = -(-p.outputs // WIDTH), p.rows
    staged, summaries = np.empty(rows * p.inputs, np.float32), np.empty((rows, p.inputs // p.stretch, 2), np.float32)
    for row in prange(rows):
        _stage(Problem(*fields), np.int64(row), staged, summaries, element)
    for thread in prange(threads):
        for first in range(0, rows, BAND):
            for panel in range(count * np.int64(thread) // threads, count * (np.int64(thread) + 1) // threads):
                _multiply_panel(Problem(*fields), panel, first, staged, summaries, element)
