"""Linear layers over prepacked weights."""

import numpy as np
from numba import prange
from torch import Tensor
from torch.nn import functional

from hotzone.kernels.cpu.intrinsics import at, load, per_word, pointer, scratch, store
from hotzone.kernels.cpu.jit import Element, Pointer, kernel, routine
from hotzone.kernels.cpu.product import ROWS, WIDTH, tile_product

_BAND = 44 * ROWS  # input rows that stay in the L2 cache while the weights stream past
_READ_AHEAD_WORDS = 1024


def panels(weight: Tensor) -> Tensor:
    """A view of the weight in the order that it is read: panels of WIDTH outputs, each one run of memory."""
    paired = 4 // weight.element_size()
    if missing := -len(weight) % WIDTH:
        weight = functional.pad(weight, (0, 0, 0, missing))
    return weight.unflatten(0, (-1, WIDTH)).unflatten(2, (-1, paired)).transpose(1, 2)


@routine
def _multiply_panel(
    out: Pointer, x: Pointer, panel: Pointer, bias: Pointer, rows: int, columns: int, inputs: int, outputs: int
) -> None:
    sums = scratch(ROWS * WIDTH, np.float32(0))
    depth = inputs // per_word(x)
    tiles = -(-rows // ROWS)
    share = -(-WIDTH // tiles)
    for tile in range(tiles):
        first = tile * ROWS
        count = min(ROWS, rows - first)
        # One tile is bound by memory and reads just ahead of itself. Several fetch the next panel between them.
        ahead = _READ_AHEAD_WORDS if tiles == 1 else (WIDTH + tile * share) * depth
        upcoming = at(panel, ahead * per_word(x))
        tile_product(sums, WIDTH, at(x, first * inputs), depth, panel, WIDTH, count, depth, False, upcoming, share)
        for row in range(count):
            source, target = at(sums, row * WIDTH), at(out, (first + row) * outputs)
            if columns == WIDTH:  # a constant length is unrolled into whole vectors
                for column in range(WIDTH):
                    source[column] += load(bias, column)
                for column in range(WIDTH):
                    store(target, column, source[column])
            else:
                for column in range(columns):
                    store(target, column, source[column] + load(bias, column))


@kernel
def multiply(
    element: Element, out: int, x: int, weight: int, bias: int, rows: int, inputs: int, outputs: int, threads: int
) -> None:
    count = -(-outputs // WIDTH)
    for thread in prange(threads):
        for first in range(0, rows, _BAND):
            for panel in range(count * np.int64(thread) // threads, count * (np.int64(thread) + 1) // threads):
                column = panel * WIDTH
                _multiply_panel(
                    at(pointer(out, element), first * outputs + column),
                    at(pointer(x, element), first * inputs),
                    at(pointer(weight, element), column * inputs),
                    at(pointer(bias, element), column),
                    min(_BAND, rows - first),
                    min(WIDTH, outputs - column),
                    inputs,
                    outputs,
                )
