"""A step's input as the kernels read it: tokens, and the metadata that says where each one's states are."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from hotzone.kernels.spans import LayerKind

NO_SLOT = -1
"""Where a padding token is stored, where a first token's state comes from, and where an unwanted state goes."""


class Tile(NamedTuple):
    """Attention's unit of work: a run of tokens, and the keys that they read."""

    first: int
    tokens: int
    """0 in a padding tile."""
    table: int
    """Where their sequence's first block is, or would be, in the batch's list of blocks."""
    start: int = 0
    """The keys before this one are read by a shared tile."""
    stop: int = 0
    """In a shared tile, the length of the prefix that its tokens' sequences have in common. Else 0."""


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


TILE_FIELDS, CHUNK_FIELDS, RUN_FIELDS = len(Tile._fields), len(Chunk._fields), len(Run._fields)


class AttentionMetadata(NamedTuple):
    """A step, as one kind of attention sees it."""

    positions: Tensor
    slots: Tensor
    """For each token, its block's id times BLOCK_SIZE, plus its place in the block."""
    tiles: Tensor
    """Shared ones, then decode ones, then prefill ones."""
    blocks: Tensor
    shared_tiles: int
    decode_tiles: int
    decode_tokens: int


class RecurrentMetadata(NamedTuple):
    """A step, as a recurrence sees it. Prefill spans come first."""

    runs: Tensor
    chunks: Tensor
    prefill_runs: int
    prefill_chunks: int


class Batch(NamedTuple):
    """One step's input. Every tensor is int32, on the model's device."""

    tokens: Tensor
    output_rows: Tensor
    """In the order in which the spans were given."""
    attention: Mapping[LayerKind, AttentionMetadata]
    recurrent: RecurrentMetadata


class Layout(NamedTuple):
    """The sizes that fix where each part of a batch lies in one flat buffer, so that one copy uploads it."""

    tokens: int
    decode_tokens: int
    """Those of decode spans, which come first."""
    outputs: int
    shared_tiles: int
    decode_tiles: int
    decode_runs: int
    decode_chunks: int
    prefill_tiles: int = 0
    prefill_window_tiles: int = 0
    prefill_runs: int = 0
    prefill_chunks: int = 0

    def sections(self) -> list[slice]:
        sizes = [
            *[self.tokens] * 4,
            self.outputs,
            TILE_FIELDS * (self.shared_tiles + self.decode_tiles + self.prefill_tiles),
            TILE_FIELDS * (self.decode_tiles + self.prefill_window_tiles),
            RUN_FIELDS * (self.prefill_runs + self.decode_runs),
            CHUNK_FIELDS * (self.prefill_chunks + self.decode_chunks),
        ]
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = [0, *accumulate(size + -size % 4 for size in sizes)]
        fixed = (slice(start, start + size) for start, size in zip(starts, sizes, strict=False))
        return [*fixed, slice(starts[-1], None)]

    def view(self, buffer: Tensor) -> Batch:
        parts = (buffer[section] for section in self.sections())
        tokens, positions, slots, window_slots, output_rows, tiles, window_tiles, runs, chunks, blocks = parts
        decode = self.decode_tiles, self.decode_tokens
        attention = {
            LayerKind.FULL: AttentionMetadata(
                positions, slots, tiles.view(-1, TILE_FIELDS), blocks, self.shared_tiles, *decode
            ),
            LayerKind.WINDOW: AttentionMetadata(
                positions, window_slots, window_tiles.view(-1, TILE_FIELDS), blocks, 0, *decode
            ),
        }
        recurrent = RecurrentMetadata(
            runs.view(-1, RUN_FIELDS), chunks.view(-1, CHUNK_FIELDS), self.prefill_runs, self.prefill_chunks
        )
        return Batch(tokens, output_rows, attention, recurrent)
