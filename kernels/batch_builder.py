"""Cuts a step's spans into the kernels' units of work, on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotzone.kernels.batch import NO_SLOT, Batch, Chunk, Layout, Run, Tile
from hotzone.kernels.spans import BLOCK_SIZE, MAX_DECODE_TOKENS, Span
from hotzone.kernels.transfer import upload

_FEWEST_SHARED_BLOCKS = 4


class Tiling(NamedTuple):
    """The most tokens in each unit of work. 0 for a kind of layer that the model lacks."""

    decode: int = MAX_DECODE_TOKENS
    """In a tile of a decode span."""
    prefill: int = 0
    prefill_in_window: int = 0
    chunk: int = 0
    window: int = 0
    """How many tokens a windowed layer sees, the newest included."""


@dataclass
class _AttentionParts:
    slots: list[int] = field(default_factory=list)
    shared: list[Tile] = field(default_factory=list)
    decode: list[Tile] = field(default_factory=list)
    prefill: list[Tile] = field(default_factory=list)

    def flat(self, shared: int, decode: int) -> list[int]:
        empty = [Tile(0, 0, 0)]
        tiles = [*self.shared, *empty * (shared - len(self.shared)), *self.decode, *empty * (decode - len(self.decode))]
        return list(chain(*tiles, *self.prefill))


class BatchBuilder:
    """Collects a step's spans into tiles and runs, and writes them to one flat buffer."""

    def __init__(self, spans: Sequence[Span], tiling: Tiling, max_shared_tiles: int | None = None) -> None:
        self._tiling = tiling
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._blocks: list[int] = []
        self._full, self._windowed = full, windowed = _AttentionParts(), _AttentionParts()
        firsts = [0] * len(spans)
        for members, prefix in _groups(spans):
            count = sum(len(spans[number].tokens) for number in members)
            together = _tiles(len(self._tokens), count, tiling.prefill, len(self._blocks), 0, prefix) if prefix else []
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
        prefill_runs = prefill_chunks = 0
        for span, first in sorted(placed, key=lambda pair: pair[0].is_decode) if tiling.chunk else ():
            self._add_run(span, first)
            if not span.is_decode:
                prefill_runs, prefill_chunks = len(self._runs), len(self._chunks)
        self.layout = Layout(
            tokens=len(self._tokens),
            decode_tokens=sum(len(span.tokens) for span in spans if span.is_decode),
            outputs=len(self._outputs),
            shared_tiles=len(full.shared),
            decode_tiles=len(full.decode or windowed.decode),
            decode_runs=len(self._runs) - prefill_runs,
            decode_chunks=len(self._chunks) - prefill_chunks,
            prefill_tiles=len(full.prefill),
            prefill_window_tiles=len(windowed.prefill),
            prefill_runs=prefill_runs,
            prefill_chunks=prefill_chunks,
        )

    def _add(self, span: Span, prefix: int) -> None:
        tiling = self._tiling
        if tiling.prefill:
            self._page(self._full, span, span.block_table, 0, tiling.prefill, prefix)
        if tiling.prefill_in_window:
            oldest = max(0, span.start + 1 - tiling.window) // BLOCK_SIZE
            self._page(self._windowed, span, span.window_block_table, oldest, tiling.prefill_in_window, 0)
        self._tokens += span.tokens
        self._positions += range(span.start, span.stop)

    def _page(
        self, paging: _AttentionParts, span: Span, blocks: Sequence[int], oldest: int, prefill: int, prefix: int
    ) -> None:
        tiles, size = (paging.decode, self._tiling.decode) if span.is_decode else (paging.prefill, prefill)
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
        """`layout` may have room for more decode spans. Padding tokens store nothing, and other padding is empty."""
        sections = layout.sections()
        flat = np.zeros(sections[-1].start + len(self._blocks), np.int32)
        padding = [NO_SLOT] * (layout.tokens - len(self._tokens))
        parts = (
            self._tokens,
            self._positions,
            self._full.slots + padding,
            self._windowed.slots + padding,
            self._outputs,
            self._full.flat(layout.shared_tiles, layout.decode_tiles),
            self._windowed.flat(0, layout.decode_tiles),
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
    """Groups of spans, each with the length of the prefix that its members share. Decode spans come first."""
    by_block: dict[int, list[int]] = {}
    for number, span in enumerate(spans):
        if span.is_decode:
            may_share = span.block_table and span.start >= _FEWEST_SHARED_BLOCKS * BLOCK_SIZE
            by_block.setdefault(span.block_table[_FEWEST_SHARED_BLOCKS - 1] if may_share else ~number, []).append(
                number
            )
    for members in by_block.values():
        tables: Any = [spans[n].block_table[: spans[n].start // BLOCK_SIZE] for n in members if len(members) > 1]
        yield members, len(commonprefix(tables)) * BLOCK_SIZE
    yield [number for number, span in enumerate(spans) if not span.is_decode], 0
