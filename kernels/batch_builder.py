"""Cuts a step's spans into the kernels' units of work, on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotzone.kernels.batch import BLOCK_SIZE, NO_SLOT, SHORT_SPAN, Batch, Chunk, Layout, Run, Span, Tile
from hotzone.kernels.transfer import upload

_FEWEST_SHARED_BLOCKS = 4


class Tiling(NamedTuple):
    """The most tokens in each unit of work. 0 for a kind of layer that the model lacks."""

    short: int = SHORT_SPAN
    """In a tile of a short span."""
    long: int = 0
    long_in_window: int = 0
    chunk: int = 0
    window: int = 0
    """How many tokens a windowed layer sees, the newest included."""


@dataclass
class _Paging:
    slots: list[int] = field(default_factory=list)
    shared: list[Tile] = field(default_factory=list)
    short: list[Tile] = field(default_factory=list)
    long: list[Tile] = field(default_factory=list)

    def flat(self, shared: int, short: int) -> list[int]:
        empty = [Tile(0, 0, 0)]
        tiles = [*self.shared, *empty * (shared - len(self.shared)), *self.short, *empty * (short - len(self.short))]
        return list(chain(*tiles, *self.long))


class Arrangement:
    """A step before it is padded and made flat."""

    def __init__(self, spans: Sequence[Span], tiling: Tiling, max_shared_tiles: int | None = None) -> None:
        self._tiling = tiling
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._blocks: list[int] = []
        self._full, self._windowed = full, windowed = _Paging(), _Paging()
        firsts = [0] * len(spans)
        for members, prefix in _groups(spans):
            count = sum(len(spans[number].tokens) for number in members)
            together = _tiles(len(self._tokens), count, tiling.long, len(self._blocks), 0, prefix) if prefix else []
            if max_shared_tiles is not None and len(full.shared) + len(together) > max_shared_tiles:
                together, prefix = [], 0
            full.shared += together
            for number in members:
                firsts[number] = len(self._tokens)
                self._add(spans[number], prefix)
        placed = list(zip(spans, firsts, strict=True))
        self._outputs = [
            first + row for span, first in placed for row in range(len(span.tokens) - span.outputs, len(span.tokens))
        ]
        self._runs: list[Run] = []
        self._chunks: list[Chunk] = []
        long_runs = long_chunks = 0
        for span, first in sorted(placed, key=lambda pair: pair[0].short) if tiling.chunk else ():
            self._add_run(span, first)
            if not span.short:
                long_runs, long_chunks = len(self._runs), len(self._chunks)
        self.layout = Layout(
            tokens=len(self._tokens),
            short_tokens=sum(len(span.tokens) for span in spans if span.short),
            outputs=len(self._outputs),
            shared_tiles=len(full.shared),
            short_tiles=len(full.short or windowed.short),
            short_runs=len(self._runs) - long_runs,
            short_chunks=len(self._chunks) - long_chunks,
            long_tiles=len(full.long),
            long_window_tiles=len(windowed.long),
            long_runs=long_runs,
            long_chunks=long_chunks,
        )

    def _add(self, span: Span, prefix: int) -> None:
        tiling = self._tiling
        if tiling.long:
            self._page(self._full, span, span.blocks, 0, tiling.long, prefix)
        if tiling.long_in_window:
            oldest = max(0, span.start + 1 - tiling.window) // BLOCK_SIZE
            self._page(self._windowed, span, span.window_blocks, oldest, tiling.long_in_window, 0)
        self._tokens += span.tokens
        self._positions += range(span.start, span.stop)

    def _page(self, paging: _Paging, span: Span, blocks: Sequence[int], oldest: int, long: int, prefix: int) -> None:
        tiles, size = (paging.short, self._tiling.short) if span.short else (paging.long, long)
        tiles += _tiles(len(self._tokens), len(span.tokens), size, len(self._blocks) - oldest, prefix, 0)
        places = range(span.start, span.stop)
        paging.slots += [blocks[place // BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE for place in places]
        self._blocks += blocks[oldest : places[-1] // BLOCK_SIZE + 1]

    def _add_run(self, span: Span, first: int) -> None:
        source, known = span.snapshots.get(span.start, NO_SLOT), len(self._chunks)
        cuts = sorted({*range(span.start, span.stop, self._tiling.chunk), *span.snapshots, span.stop})
        for start, stop in pairwise(cuts):
            before = start - span.start
            self._chunks.append(Chunk(first + before, stop - start, before, source, span.snapshots.get(stop, NO_SLOT)))
        self._runs.append(Run(known, len(self._chunks) - known))

    def batch(self, device: torch.device, layout: Layout | None = None) -> Batch:
        """In a buffer of its own."""
        layout = layout or self.layout
        return layout.view(upload(self.flat(layout), device))

    def flat(self, layout: Layout) -> NDArray[np.int32]:
        """`layout` may have more short spans than ours. Padding tokens store nothing, and other padding is empty."""
        sections = layout.sections()
        flat = np.zeros(sections[-1].start + len(self._blocks), np.int32)
        padding = [NO_SLOT] * (layout.tokens - len(self._tokens))
        parts = (
            self._tokens,
            self._positions,
            self._full.slots + padding,
            self._windowed.slots + padding,
            self._outputs,
            self._full.flat(layout.shared_tiles, layout.short_tiles),
            self._windowed.flat(0, layout.short_tiles),
            list(chain(*self._runs)),
            list(chain(*self._chunks)),
            self._blocks,
        )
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
            may_share = span.blocks and span.start >= _FEWEST_SHARED_BLOCKS * BLOCK_SIZE
            by_block.setdefault(span.blocks[_FEWEST_SHARED_BLOCKS - 1] if may_share else ~number, []).append(number)
    for members in by_block.values():
        tables: Any = [spans[n].blocks[: spans[n].start // BLOCK_SIZE] for n in members if len(members) > 1]
        yield members, len(commonprefix(tables)) * BLOCK_SIZE
    yield [number for number, span in enumerate(spans) if not span.short], 0
