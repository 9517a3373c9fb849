"""Linear layers over prepacked weights."""

import numpy as np
from numba import prange
from torch import Tensor
from torch.nn import functional

from hotzone.kernels.cpu.intrinsics import at, load, per_word, pointer, scratch, store
from hotzone.kernels.cpu.jit import Element, Pointer, helper, kernel, routine
from hotzone.kernels.cpu.matmul import ROWS, WIDTH, tile_matmul

BAND = 44 * ROWS  # input rows that stay in the L2 cache while the weights stream past
_READ_AHEAD_WORDS = 2048
_STRETCH_WORDS = 32
_FEW_TILES = 5


def panels(weight: Tensor, paired: int) -> Tensor:
    """A view of the weight in the order that it is read: panels of WIDTH outputs, each one run of memory."""
    if missing := -len(weight) % WIDTH:
        weight = functional.pad(weight, (0, 0, 0, missing))
    return weight.unflatten(0, (-1, WIDTH)).unflatten(2, (-1, paired)).transpose(1, 2)


@helper
def write_rows(out: Pointer, sums: Pointer, bias: Pointer, rows: int, columns: int, outputs: int) -> None:
    for row in range(rows):
        source, target = at(sums, row * WIDTH), at(out, row * outputs)
        if columns == WIDTH:  # a constant length is unrolled into whole vectors
            for column in range(WIDTH):
                source[column] += load(bias, column)
            for column in range(WIDTH):
                store(target, column, source[column])
        else:
            for column in range(columns):
                store(target, column, source[column] + load(bias, column))


@routine
def _multiply_panel(
    out: Pointer, x: Pointer, panel: Pointer, bias: Pointer, rows: int, columns: int, inputs: int, outputs: int
) -> None:
    paired, tiles = per_word(x), -(-rows // ROWS)
    sums, depth, share = scratch(tiles * ROWS * WIDTH, np.float32(0)), inputs // paired, -(-WIDTH // tiles)
    # Few rows are bound by memory: their tiles take turns on short stretches, so that reading never pauses.
    # Many rows keep their sums in registers for the whole panel, and fetch the next one between them.
    stretch = _STRETCH_WORDS if 1 < tiles <= _FEW_TILES else depth
    lead = _READ_AHEAD_WORDS if tiles <= _FEW_TILES else WIDTH * depth
    for start in range(0, depth, stretch):
        length, weights = min(stretch, depth - start), at(panel, start * WIDTH * paired)
        for tile in range(tiles):
            first, last = rows * tile // tiles, rows * (tile + 1) // tiles
            tile_matmul(
                at(sums, first * WIDTH), WIDTH,
                at(x, first * inputs + start * paired), depth,
                weights, WIDTH,
                last - first, length, start > 0,
                at(weights, (lead + tile * share * length) * paired), share,
            )  # fmt: skip
    write_rows(out, sums, bias, rows, columns, outputs)


@kernel
def multiply(
    element: Element, out: int, x: int, weight: int, bias: int, rows: int, inputs: int, outputs: int, threads: int
) -> None:
    count = -(-outputs // WIDTH)
    for thread in prange(threads):
        for first in range(0, rows, BAND):
            for panel in range(count * np.int64(thread) // threads, count * (np.int64(thread) + 1) // threads):
                column = panel * WIDTH
                _multiply_panel(
                    at(pointer(out, element), first * outputs + column),
                    at(pointer(x, element), first * inputs),
                    at(pointer(weight, element), column * inputs),
                    at(pointer(bias, element), column),
                    min(BAND, rows - first),
                    min(WIDTH, outputs - column),
                    inputs,
                    outputs,
                )
