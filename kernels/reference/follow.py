"""Fills in the spans of a step that was planned before the last one's tokens were known."""

import torch
from torch import Tensor

from hotzone.kernels.batch import Batch, Chunk, Follow
from hotzone.kernels.prefixes import common_length
from hotzone.kernels.spans import BLOCK_SIZE, Continuation, LayerKind

_SOURCE = Chunk._fields.index("source")


def follow(batch: Batch, drawn: Tensor) -> None:
    for one in (Follow(*fields) for fields in batch.follows.tolist()):
        if not one.tokens:
            continue
        text = batch.lists[one.text : one.text + one.text_length].cpu().numpy()
        given = drawn[one.row : one.row + one.slack + 1].tolist()
        right = common_length([given, text[len(text) - one.slack :].tolist()])
        taken = [*given[:right], max(0, given[right])]
        rows = slice(one.first, one.first + one.tokens)
        draft = Continuation(one.row, one.slack, text).draft(taken, one.tokens - 1)
        batch.tokens[rows] = torch.tensor([taken[-1], *draft])
        batch.positions[rows] += right
        places = batch.positions[rows]
        for kind, metadata in batch.attention.items():
            table = one.table if kind is LayerKind.FULL else one.window_table
            metadata.slots[rows] = batch.lists[table + places // BLOCK_SIZE] * BLOCK_SIZE + places % BLOCK_SIZE
        if len(chunks := batch.recurrent.chunks):
            chunks[one.chunk : one.chunk + one.tokens, _SOURCE] = batch.lists[one.states + right]
