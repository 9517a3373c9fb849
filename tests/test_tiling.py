"""How attention's work is shared among a card's programs."""

from itertools import count, pairwise
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from hotzone.kernels.batch import Tile
from hotzone.kernels.batch_builder import BatchBuilder
from hotzone.kernels.gpu.card import Card
from hotzone.kernels.gpu.paged_attention import PagedAttention, candidates
from hotzone.kernels.parameters import AttentionShape
from hotzone.kernels.spans import BLOCK_SIZE, MAX_DECODE_TOKENS, Span, blocks_for
from hotzone.kernels.tiling import Tiling
from hotzone.server.engine.execution.graphs import graph_layouts

CPU = torch.device("cpu")
CARDS = [Card(28, 99 * 1024, 86), Card(128, 99 * 1024, 89), Card(132, 227 * 1024, 90)]
HEADS = [AttentionShape(32, 8, 128, 0), AttentionShape(16, 2, 256, 0), AttentionShape(32, 32, 64, 0)]


def tilings(card, heads):
    """Between them, they have every shape that the card may choose."""
    options = candidates(card, torch.bfloat16, heads)
    for number in range(max(map(len, options))):
        shapes = [own[number % len(own)] for own in options]
        yield Tiling(PagedAttention(CPU, torch.bfloat16, card, shapes).tile_sizes(heads))


def spans_of(sequences):
    blocks = count()
    return [
        Span([0] * new, cached, [next(blocks) for _ in range(blocks_for(cached + new))]) for cached, new in sequences
    ]


def reads(builder):
    """The tokens of each program, and the keys that it reads for them."""
    (metadata,) = builder.batch(CPU).attention.values()
    for tile in map(Tile._make, metadata.tiles.tolist()):
        first, tokens, _, start, stop, _ = tile
        yield range(first, first + tokens), range(start, stop or int(metadata.positions[first + tokens - 1]) + 1)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("short", [100, 1024, 4000])
def test_no_program_reads_twice_the_mean_with_one_long_conversation_among_16_short(card, heads, short):
    for tiling in tilings(card, heads):
        builder = BatchBuilder(spans_of([(100_000, 1), *[(short, 1)] * 16]), tiling)
        lengths = [len(keys) for _, keys in reads(builder)]
        assert max(lengths) <= 2 * fmean(lengths)
        assert len(lengths) * heads.kv >= 0.75 * card.multiprocessors
        assert any(map(builder.layout.fits_in, graph_layouts(tiling, 64, 2048)))


@pytest.mark.parametrize("card", CARDS)
def test_a_draft_reads_each_key_once(card):
    for tiling in tilings(card, HEADS[0]):
        builder = BatchBuilder(spans_of([(50_000, MAX_DECODE_TOKENS)]), tiling)
        assert sum(len(keys) for _, keys in reads(builder)) == 50_000 + MAX_DECODE_TOKENS


@given(
    card=st.sampled_from(CARDS),
    heads=st.sampled_from(HEADS),
    sequences=st.lists(
        st.tuples(st.integers(0, 9) | st.integers(0, 300 * BLOCK_SIZE), st.sampled_from([1, 1, 3, 16, 17, 200])),
        min_size=1,
        max_size=8,
    ),
)
def test_every_token_meets_each_of_its_keys_once(card, heads, sequences):
    builder = BatchBuilder(spans_of(sequences), next(tilings(card, heads)))
    (metadata,), programs = builder.batch(CPU).attention.values(), list(reads(builder))
    for token, position in enumerate(metadata.positions.tolist()):
        pieces = sorted((keys.start, keys.stop) for tokens, keys in programs if token in tokens)
        assert pieces[0][0] == 0 and pieces[-1][1] > position
        assert all(earlier[1] == later[0] for earlier, later in pairwise(pieces))
