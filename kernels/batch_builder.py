"""Cuts a step's spans into the kernels' units of work, on the host."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hotzone.kernels.batch import NO_SLOT, RUN_FIELDS, Batch, Chunk, Follow, Layout, Run, TileCounts
from hotzone.kernels.prefixes import common_length
from hotzone.kernels.spans import BLOCK_SIZE, Continuation, Span
from hotzone.kernels.tiling import Tiles, Tiling
from hotzone.kernels.transfer import upload

_FEWEST_SHARED_BLOCKS = 4


class _Runs:
    """Collects a recurrence's part of a batch, for prefill spans or for decode ones."""

    def __init__(self, chunk: int) -> None:
        self._chunk = chunk
        self.runs: list[Run] = []
        self.chunks: list[Chunk] = []

    def add(self, span: Span, first: int) -> None:
        source, known = span.snapshots.get(span.start, NO_SLOT), len(self.chunks)
        cuts = sorted({*range(span.start, span.stop, self._chunk), *span.snapshots, span.stop})
        for start, stop in pairwise(cuts):
            before = start - span.start
            self.chunks.append(Chunk(first + before, stop - start, before, source, span.snapshots.get(stop, NO_SLOT)))
        self.runs.append(Run(known, len(self.chunks) - known))


class BatchBuilder:
    """Collects a step's spans into tiles and runs, and writes them to one flat buffer."""

    def __init__(self, spans: Sequence[Span], tiling: Tiling, max_shared_tiles: float = math.inf) -> None:
        self._tiling = tiling
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._lists: list[int] = []
        self._follows: list[Follow] = []
        self._texts: list[NDArray[np.int32]] = []
        self._text_length = 0
        self._full, self._windowed = (Tiles(sizes, self._lists) if sizes else None for sizes in tiling[:2])
        self._prefill, self._decode = _Runs(tiling.chunk), _Runs(tiling.chunk)
        ends = [0] * len(spans)
        for members, prefix in _groups(spans):
            count = sum(len(spans[number].tokens) for number in members)
            is_shared = prefix and self._full and self._full.share(count, prefix, max_shared_tiles)
            for number in members:
                self._add(spans[number], prefix if is_shared else 0)
                ends[number] = len(self._tokens)
        self._outputs = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.outputs, end)]
        (full, full_parts), (windowed, window_parts) = (
            tiles.cut() if tiles else (TileCounts(), 0) for tiles in (self._full, self._windowed)
        )
        self.layout = Layout(
            tokens=len(self._tokens),
            outputs=len(self._outputs),
            follows=len(self._follows),
            prefill_runs=len(self._prefill.runs),
            decode_runs=len(self._decode.runs),
            prefill_chunks=len(self._prefill.chunks),
            decode_chunks=len(self._decode.chunks),
            parts=max(full_parts, window_parts),
            full=full,
            windowed=windowed,
        )

    def _add(self, span: Span, prefix: int) -> None:
        table = self._full.add(span, prefix) if self._full else 0
        window_table = self._windowed.add(span) if self._windowed else 0
        if span.follows:
            self._add_follow(span.follows, len(span.tokens), table, window_table)
        if self._tiling.chunk:
            (self._decode if span.is_decode else self._prefill).add(span, len(self._tokens))
        self._tokens += span.tokens
        self._positions += range(span.start, span.stop)

    def _add_follow(self, follows: Continuation, tokens: int, table: int, window_table: int) -> None:
        text = self._text_length, len(follows.text)
        places = table, window_table, len(self._lists), len(self._decode.chunks)
        self._follows.append(Follow(len(self._tokens), tokens, follows.row, follows.slack, *text, *places))
        self._lists += follows.states
        self._texts.append(follows.text)
        self._text_length += len(follows.text)

    def batch(self, device: torch.device, layout: Layout | None = None) -> Batch:
        """In a buffer of its own."""
        layout = layout or self.layout
        return layout.view(upload(self.flat(layout), device))

    def flat(self, layout: Layout, draws: NDArray[np.float32] | None = None) -> NDArray[np.int32]:
        """`layout` may have room to spare. Padding tokens store nothing, and other padding is empty."""
        prefill, decode, earlier_chunks = self._prefill, self._decode, layout.prefill_chunks
        runs = [*chain(*prefill.runs), *[0] * RUN_FIELDS * (layout.prefill_runs - len(prefill.runs))]
        runs += chain(*(Run(earlier_chunks + first, count) for first, count in decode.runs))
        no_chunk = Chunk(0, 0, 0, NO_SLOT, NO_SLOT)
        # The texts lie after all other lists.
        follows = (
            one._replace(text=len(self._lists) + one.text, chunk=earlier_chunks + one.chunk) for one in self._follows
        )
        parts: list[Any] = [
            self._tokens,
            self._positions,
            self._outputs,
            () if draws is None else draws.view(np.int32).ravel(),
            list(chain(*follows)),
            runs,
            list(chain(*prefill.chunks, no_chunk * (earlier_chunks - len(prefill.chunks)), *decode.chunks)),
            *(self._full.flat(layout.tokens, layout.full) if self._full else [()] * 3),
            *(self._windowed.flat(layout.tokens, layout.windowed) if self._windowed else [()] * 3),
            self._lists,
        ]
        sections = layout.sections()
        flat = np.zeros(sections[-1].start + len(self._lists), np.int32)
        for section, values in zip(sections, parts, strict=True):
            flat[section.start : section.start + len(values)] = values
        return np.concatenate([flat, *self._texts]) if self._texts else flat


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
        yield members, common_length(tables) * BLOCK_SIZE
    yield [number for number, span in enumerate(spans) if not span.is_decode], 0
