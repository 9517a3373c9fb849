"""Where the tokens of one step are, in their sequences and in the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

BLOCK_SIZE = 64
NO_SLOT = -1
"""The slot of a padding token, whose keys and values are not stored."""


class Span(NamedTuple):
    """Consecutive tokens of one sequence, from position `start`, and all the blocks of that sequence."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    outputs: int = 1
    """How many of the last tokens the caller wants hidden states for."""

    @property
    def decodes(self) -> bool:
        return len(self.tokens) == self.outputs == 1


class Tiling(NamedTuple):
    """Attention works on tiles: runs of tokens from one span. Decoding makes short ones, prefill long ones."""

    short: int
    long: int


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """One step's input. Every tensor is int32, on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """For each token, its block's number times BLOCK_SIZE, plus its place in the block."""
    output_rows: Tensor
    tiles: Tensor
    """Rows of (first token, number of tokens, where the sequence starts in `blocks`), short tiles first."""
    blocks: Tensor
    short_tiles: int


class Layout(NamedTuple):
    """The sizes that fix where each part of a batch lies in one flat buffer, so that one copy uploads it."""

    tokens: int
    outputs: int
    short_tiles: int
    long_tiles: int

    def sections(self) -> list[slice]:
        sizes = [self.tokens] * 3 + [self.outputs, 3 * (self.short_tiles + self.long_tiles)]
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = [0, *accumulate(size + -size % 4 for size in sizes)]
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)] + [
            slice(starts[-1], None)
        ]

    def view(self, buffer: Tensor) -> PagedBatch:
        tokens, positions, slots, output_rows, tiles, blocks = (buffer[section] for section in self.sections())
        return PagedBatch(tokens, positions, slots, output_rows, tiles.view(-1, 3), blocks, self.short_tiles)


def flatten(spans: Sequence[Span], tiling: Tiling, padding: int = 0) -> tuple[Layout, NDArray[np.int32]]:
    """Lay a step out flat. Each of `padding` extra rows is a one-token span that stores nothing."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    output_rows: list[int] = []
    short: list[int] = []
    long: list[int] = []
    blocks: list[int] = []
    for span in [*spans, *[Span([0], 0, [0])] * padding]:
        first, count = len(tokens), len(span.tokens)
        places = range(span.start, span.start + count)
        tokens += span.tokens
        positions += places
        slots += [span.blocks[place // BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE for place in places]
        output_rows += range(first + count - span.outputs, first + count)
        tiles = short if count <= tiling.short else long
        # Later tiles see more keys. Starting them first evens out the end of the launch.
        for offset in reversed(range(0, count, tiling.long)):
            tiles += first + offset, min(tiling.long, count - offset), len(blocks)
        blocks += span.blocks[: places[-1] // BLOCK_SIZE + 1]
    slots[len(slots) - padding :] = [NO_SLOT] * padding

    layout = Layout(len(tokens), len(output_rows), len(short) // 3, len(long) // 3)
    sections = layout.sections()
    flat = np.zeros(sections[-1].start + len(blocks), np.int32)
    for section, values in zip(sections, (tokens, positions, slots, output_rows, short + long, blocks), strict=True):
        flat[section] = values
    return layout, flat
