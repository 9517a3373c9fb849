"""Where the tokens of one step are, in their sequences and in the KV pool."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

BLOCK_SIZE = 64
SHORT_SPAN = 16
"""The most tokens that count as decoding: one, and a draft."""
NO_SLOT = -1
"""The slot of a padding token, whose keys and values are not stored."""
_FEWEST_SHARED_BLOCKS = 4


class Span(NamedTuple):
    """Consecutive tokens of one sequence, from position `start`, and all the blocks of that sequence."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    outputs: int = 1
    """How many of the last tokens the caller wants hidden states for."""

    @property
    def short(self) -> bool:
        return len(self.tokens) <= SHORT_SPAN


class Tile(NamedTuple):
    """Attention's unit of work: a run of tokens, and the keys that they read."""

    first: int
    tokens: int
    """0 in a padding tile."""
    table: int
    """Where their blocks start in the batch's list of blocks."""
    start: int = 0
    """The keys before this one are read by a shared tile."""
    stop: int = 0
    """In a shared tile, the length of the prefix that its tokens' sequences have in common. Else 0."""


TILE_FIELDS = len(Tile._fields)


class Tiling(NamedTuple):
    """The most tokens in a tile of a short span, and in any other tile."""

    short: int
    long: int


class Layout(NamedTuple):
    """The sizes that fix where each part of a batch lies in one flat buffer, so that one copy uploads it."""

    tokens: int
    short_tokens: int
    """Those of short spans, which come first."""
    outputs: int
    shared_tiles: int
    short_tiles: int
    long_tiles: int

    def sections(self) -> list[slice]:
        tiles = self.shared_tiles + self.short_tiles + self.long_tiles
        sizes = [self.tokens] * 3 + [self.outputs, TILE_FIELDS * tiles]
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = [0, *accumulate(size + -size % 4 for size in sizes)]
        return [
            *(slice(start, start + size) for start, size in zip(starts, sizes, strict=False)),
            slice(starts[-1], None),
        ]

    def view(self, buffer: Tensor) -> "PagedBatch":
        tokens, positions, slots, output_rows, tiles, blocks = (buffer[section] for section in self.sections())
        return PagedBatch(self, tokens, positions, slots, output_rows, tiles.view(-1, TILE_FIELDS), blocks)


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """One step's input. Every tensor is int32, on the model's device."""

    layout: Layout
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """For each token, its block's number times BLOCK_SIZE, plus its place in the block."""
    output_rows: Tensor
    """In the order in which the spans were given."""
    tiles: Tensor
    """Shared ones, then short ones, then long ones."""
    blocks: Tensor


class Arrangement:
    """A step on the host, before it is padded and made flat."""

    def __init__(self, spans: Sequence[Span], tiling: Tiling, max_shared_tiles: int | None = None) -> None:
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._slots: list[int] = []
        self._blocks: list[int] = []
        shared: list[Tile] = []
        short: list[Tile] = []
        long: list[Tile] = []
        ends = [0] * len(spans)
        for members, prefix in _groups(spans):
            first, table, count = len(self._tokens), len(self._blocks), sum(len(spans[n].tokens) for n in members)
            together = _tiles(first, count, tiling.long, table, 0, prefix) if prefix else []
            if max_shared_tiles is not None and len(shared) + len(together) > max_shared_tiles:
                together, prefix = [], 0
            shared += together
            for number in members:
                span = spans[number]
                tiles, size = (short, tiling.short) if span.short else (long, tiling.long)
                tiles += _tiles(len(self._tokens), len(span.tokens), size, len(self._blocks), prefix, 0)
                self._add(span)
                ends[number] = len(self._tokens)
        self._tiles = shared, short, long
        self._outputs = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.outputs, end)]
        short_tokens = sum(tile.tokens for tile in short)
        self.layout = Layout(len(self._tokens), short_tokens, len(self._outputs), len(shared), len(short), len(long))

    def _add(self, span: Span) -> None:
        places = range(span.start, span.start + len(span.tokens))
        self._tokens += span.tokens
        self._positions += places
        self._slots += [span.blocks[place // BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE for place in places]
        self._blocks += span.blocks[: places[-1] // BLOCK_SIZE + 1]

    def flat(self, layout: Layout) -> NDArray[np.int32]:
        """`layout` may be larger than our own. Padding tokens store nothing, and padding tiles are empty."""
        sections = layout.sections()
        flat = np.zeros(sections[-1].start + len(self._blocks), np.int32)
        slots = self._slots + [NO_SLOT] * (layout.tokens - len(self._slots))
        sizes = layout.shared_tiles, layout.short_tiles, layout.long_tiles
        padded = ([*kind, *[Tile(0, 0, 0)] * (size - len(kind))] for kind, size in zip(self._tiles, sizes, strict=True))
        tiles = [field for kind in padded for tile in kind for field in tile]
        parts = self._tokens, self._positions, slots, self._outputs, tiles, self._blocks
        for section, values in zip(sections, parts, strict=True):
            flat[section.start : section.start + len(values)] = values
        return flat


def _tiles(first: int, count: int, size: int, *rest: int) -> list[Tile]:
    """Later tiles see more keys. Starting them first evens out the end of a launch."""
    return [Tile(first + start, stop - start, *rest) for start, stop in pairwise([*range(0, count, size), count])][::-1]


def _groups(spans: Sequence[Span]) -> Iterator[tuple[list[int], int]]:
    """Short spans first, those with a long prefix in common together, each group with that prefix's length."""
    by_block: dict[int, list[int]] = {}
    for number, span in enumerate(spans):
        if span.short:
            is_long_enough = span.start >= _FEWEST_SHARED_BLOCKS * BLOCK_SIZE
            by_block.setdefault(span.blocks[_FEWEST_SHARED_BLOCKS - 1] if is_long_enough else ~number, []).append(
                number
            )
    for members in by_block.values():
        tables: Any = [spans[n].blocks[: spans[n].start // BLOCK_SIZE] for n in members if len(members) > 1]
        yield members, len(commonprefix(tables)) * BLOCK_SIZE
    yield [number for number, span in enumerate(spans) if not span.short], 0
