"""A step's input as the kernels read it: tokens, and the metadata that says where each one's states are."""

from collections.abc import Mapping
from itertools import accumulate
from operator import le
from typing import NamedTuple

import torch
from torch import Tensor

from hotzone.kernels.spans import LayerKind

NO_SLOT = -1
"""Where a padding token is stored, where a first token's state comes from, and where an unwanted state goes."""
NOT_FINITE = -1
"""What is drawn from logits that are not numbers."""
WHOLE = -1
"""The `part` of a tile that reads all the keys of its tokens."""


class Tile(NamedTuple):
    """Attention's unit of work: a run of tokens, and the keys that they read."""

    first: int
    tokens: int
    """0 in a padding tile."""
    table: int
    """Where their sequence's first block is, or would be, in the batch's list of blocks."""
    start: int = 0
    """The keys before this one are read by other tiles."""
    stop: int = 0
    """So are those from this one on. It is 0 in the tile that reads up to the tokens' own keys."""
    part: int = WHOLE
    """Its number among the tiles that share out its tokens' keys."""


class TileCounts(NamedTuple):
    """Tiles come in three sizes, and lie in this order."""

    wide: int = 0
    """Of a prefix that decode spans share, and of the drafts that a narrow tile cannot hold."""
    narrow: int = 0
    """Of the other decode spans."""
    prefill: int = 0


class Chunk(NamedTuple):
    """A recurrence's unit of work. Its state exists only between chunks, so one ends wherever that is saved."""

    first: int
    tokens: int
    before: int
    """The tokens of its span that precede it."""
    source: int
    """The slot that its span starts from."""
    target: int
    """The slot for the state after it."""


class Run(NamedTuple):
    """The chunks of one span."""

    first: int
    chunks: int
    """0 in a padding run."""


class Follow(NamedTuple):
    """Where a span lies that has a `Continuation`, and where that lies. The lists are among the batch's `lists`."""

    first: int
    tokens: int
    """0 in padding."""
    row: int
    slack: int
    text: int
    text_length: int
    table: int
    window_table: int
    states: int
    chunk: int
    """The first of its chunks, of which it has one for each token."""


TILE_FIELDS, CHUNK_FIELDS, RUN_FIELDS, FOLLOW_FIELDS = (len(one._fields) for one in (Tile, Chunk, Run, Follow))
DRAW_FIELDS = 6
"""A draw is its row of logits, temperature, top-k, top-p, min-p and quantile."""


class AttentionMetadata(NamedTuple):
    """A step, as one kind of attention sees it."""

    positions: Tensor
    slots: Tensor
    """For each token, its block's id times BLOCK_SIZE, plus its place in the block."""
    tiles: Tensor
    blocks: Tensor
    part_starts: Tensor
    """For each token, and lastly for the end, how many partial results the tokens before it have."""
    counts: TileCounts
    parts: int
    """No fewer than there are partial results."""


class RecurrentMetadata(NamedTuple):
    """A step, as a recurrence sees it. Prefill spans come first."""

    runs: Tensor
    chunks: Tensor
    prefill_runs: int
    prefill_chunks: int


class Batch(NamedTuple):
    """One step's input, on the model's device. Every tensor but `draws` is int32."""

    tokens: Tensor
    positions: Tensor
    output_rows: Tensor
    """In the order in which the spans were given."""
    draws: Tensor
    """float32, one for each output."""
    follows: Tensor
    lists: Tensor
    """All that has no fixed length: block tables, and what follows refer to."""
    attention: Mapping[LayerKind, AttentionMetadata]
    """For each kind of attention that the model has."""
    recurrent: RecurrentMetadata


ATTENTION_KINDS = LayerKind.FULL, LayerKind.WINDOW


class Layout(NamedTuple):
    """The sizes that fix where each part of a batch lies in one flat buffer, so that one copy uploads it."""

    tokens: int
    outputs: int
    follows: int
    prefill_runs: int
    decode_runs: int
    prefill_chunks: int
    decode_chunks: int
    parts: int
    full: TileCounts
    windowed: TileCounts

    @property
    def _sizes(self) -> tuple[int, ...]:
        return *self[:-2], *self.full, *self.windowed

    def fits_in(self, other: "Layout") -> bool:
        return all(map(le, self._sizes, other._sizes))

    def sections(self) -> list[slice]:
        sizes = [
            *(self.tokens, self.tokens, self.outputs, DRAW_FIELDS * self.outputs, FOLLOW_FIELDS * self.follows),
            RUN_FIELDS * (self.prefill_runs + self.decode_runs),
            CHUNK_FIELDS * (self.prefill_chunks + self.decode_chunks),
        ]
        for counts in self.full, self.windowed:
            sizes += self.tokens, TILE_FIELDS * sum(counts), self.tokens + 1
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = [0, *accumulate(size + -size % 4 for size in sizes)]
        fixed = (slice(start, start + size) for start, size in zip(starts, sizes, strict=False))
        return [*fixed, slice(starts[-1], None)]

    def view(self, buffer: Tensor) -> Batch:
        sections = self.sections()
        tokens, positions, output_rows, draws, follows, runs, chunks = (buffer[section] for section in sections[:7])
        lists, attention = buffer[sections[-1]], {}
        for kind, counts, first in zip(ATTENTION_KINDS, (self.full, self.windowed), (7, 10), strict=True):
            if any(counts):
                slots, tiles, part_starts = (buffer[section] for section in sections[first : first + 3])
                attention[kind] = AttentionMetadata(
                    positions, slots, tiles.view(-1, TILE_FIELDS), lists, part_starts, counts, self.parts
                )
        recurrent = RecurrentMetadata(
            runs.view(-1, RUN_FIELDS), chunks.view(-1, CHUNK_FIELDS), self.prefill_runs, self.prefill_chunks
        )
        draws = draws.view(torch.float32).view(-1, DRAW_FIELDS)
        return Batch(
            tokens, positions, output_rows, draws, follows.view(-1, FOLLOW_FIELDS), lists, attention, recurrent
        )
