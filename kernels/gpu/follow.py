"""Fills in the spans of a step that was planned before the last one's tokens were known, drafts included."""

import triton
import triton.language as tl
from torch import Tensor

from hotzone.kernels import batch as fields
from hotzone.kernels import prompt_lookup, spans
from hotzone.kernels.batch import ATTENTION_KINDS, Batch

_SEARCHERS = tl.constexpr(16)
"""The programs that share the search of one text."""
_LANES = tl.constexpr(2048)
_PLACES = tl.constexpr(2**24)
"""A match is scored as its length above the place after it, so the highest score is the latest of the longest."""
_LONGEST_MATCH, _MOST_TOKENS = tl.constexpr(prompt_lookup.LONGEST_MATCH), tl.constexpr(spans.MAX_DECODE_TOKENS)
_FOLLOW_FIELDS, _CHUNK_FIELDS = tl.constexpr(fields.FOLLOW_FIELDS), tl.constexpr(fields.CHUNK_FIELDS)
_BLOCK_SIZE, _SOURCE = tl.constexpr(spans.BLOCK_SIZE), tl.constexpr(fields.Chunk._fields.index("source"))


@triton.jit
def _outcome(follow: tl.tensor, lists: tl.tensor, drawn: tl.tensor) -> tl.tuple:
    """How many drafted tokens were right, the token after them, and the text before that token with its length."""
    given, slack, text = drawn + tl.load(follow + 2), tl.load(follow + 3), lists + tl.load(follow + 4)
    known, steps = tl.load(follow + 5) - slack, tl.arange(0, _MOST_TOKENS)
    is_wrong = tl.load(given + steps, steps < slack, other=0) != tl.load(text + known + steps, steps < slack, other=1)
    right = tl.min(tl.where(is_wrong, steps, slack))
    return right, tl.maximum(tl.load(given + right), 0), text, known + right


@triton.jit
def search(scores: tl.tensor, follows: tl.tensor, lists: tl.tensor, drawn: tl.tensor) -> None:
    """The grid is (follows, searchers)."""
    follow = follows + tl.program_id(0) * _FOLLOW_FIELDS
    if tl.load(follow + 1) > 1:
        _, token, text, length = _outcome(follow, lists, drawn)
        best = tl.zeros((_LANES,), tl.int32) + length
        for start in range(tl.program_id(1) * _LANES, length, _SEARCHERS * _LANES):
            ends = start + tl.arange(0, _LANES)
            matches = tl.load(text + ends, ends < length, other=-1) == token
            matched = matches.to(tl.int32)
            for back in tl.static_range(1, _LONGEST_MATCH):
                inside = (ends >= back) & (ends < length)
                wanted = tl.load(text + length - back, length >= back, other=0)
                matches &= inside & (tl.load(text + ends - back, inside, other=0) == wanted)
                matched += matches.to(tl.int32)
            best = tl.maximum(best, tl.where(matched > 0, matched * _PLACES + ends + 1, 0))
        tl.store(scores + tl.program_id(0) * _SEARCHERS + tl.program_id(1), tl.max(best))


@triton.jit
def _store_slots(slots: tl.tensor, table: tl.tensor, rows: tl.tensor, places: tl.tensor, real: tl.tensor) -> None:
    if slots is not None:
        tl.store(slots + rows, tl.load(table + places // _BLOCK_SIZE, real) * _BLOCK_SIZE + places % _BLOCK_SIZE, real)


@triton.jit
def fill_in(
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    window_slots: tl.tensor,
    chunks: tl.tensor,
    scores: tl.tensor,
    follows: tl.tensor,
    lists: tl.tensor,
    drawn: tl.tensor,
) -> None:
    """One program for each follow."""
    follow, steps = follows + tl.program_id(0) * _FOLLOW_FIELDS, tl.arange(0, _MOST_TOKENS)
    count = tl.load(follow + 1)
    if count > 0:
        right, token, text, length = _outcome(follow, lists, drawn)
        rows, real = tl.load(follow) + steps, steps < count
        own_scores = scores + tl.program_id(0) * _SEARCHERS + tl.arange(0, _SEARCHERS)
        source = tl.max(tl.where(count > 1, tl.load(own_scores), length)) % _PLACES
        copied = tl.where(steps > 0, source + tl.maximum(steps - 1, 0) % (length + 1 - source), length)
        tl.store(tokens + rows, tl.maximum(tl.load(text + copied, real & (copied < length), other=token), 0), real)

        places = tl.load(positions + rows, real, other=0) + right
        tl.debug_barrier()  # Several threads may hold one position, and all must read it before any writes it.
        tl.store(positions + rows, places, real)
        _store_slots(slots, lists + tl.load(follow + 6), rows, places, real)
        _store_slots(window_slots, lists + tl.load(follow + 7), rows, places, real)
        if chunks is not None:
            state = tl.load(lists + tl.load(follow + 8) + right)
            tl.store(chunks + (tl.load(follow + 9) + steps) * _CHUNK_FIELDS + _SOURCE, state, real)


def launch(batch: Batch, drawn: Tensor) -> None:
    count, chunks = len(batch.follows), batch.recurrent.chunks
    scores = drawn.new_empty(count, _SEARCHERS.value)
    slots = (batch.attention[kind].slots if kind in batch.attention else None for kind in ATTENTION_KINDS)
    inputs = scores, batch.follows, batch.lists, drawn
    search[count, _SEARCHERS.value](*inputs, num_warps=8)
    fill_in[count,](batch.tokens, batch.positions, *slots, chunks if len(chunks) else None, *inputs, num_warps=1)
