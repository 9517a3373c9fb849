"""Sampling in one kernel, with one program for each draw.

Top-k and top-p both keep the tokens above some weight. One pass finds a floor that is surely no higher, a second
gathers the few tokens above the floor, and only those are searched for the exact threshold. Nothing is sorted.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotzone.kernels.batch import DRAW_FIELDS, NOT_FINITE
from hotzone.kernels.gpu.card import Card, await_inputs
from hotzone.kernels.parameters import Adjustments

_MOST_CANDIDATES = 2**15
"""If more tokens than this lie above the floor, the whole row is searched."""
_LANES, _SEARCH_LANES, _WARPS = 8192, 1024, 16
_UNDERFLOW = tl.constexpr(104.0)
"""A float32 weight is 0 from this far below the peak on, at a temperature of 1."""
_ONE = tl.constexpr(0x3F800000)
"""The bits of the largest weight. Floats that are not negative are ordered as their bits are."""


@triton.jit
def _logits(row: tl.tensor, places: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(row + places, places < count, other=float("-inf")).to(tl.float32)


@triton.jit
def _weights(row: tl.tensor, places: tl.tensor, count: tl.tensor, scale: tl.tuple, lightest: tl.tensor) -> tl.tensor:
    """Those under `lightest` are 0."""
    peak, coldness = scale
    weights = tl.exp((_logits(row, places, count) - peak) * coldness)
    return tl.where(weights >= lightest, weights, 0.0)


@triton.jit
def _total(
    row: tl.tensor, count: tl.tensor, scale: tl.tuple, lightest: tl.tensor, BY_MASS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The mass, or else the number, of the tokens that weigh at least `lightest`."""
    totals = tl.zeros((LANES,), tl.float32)
    for start in range(0, count, LANES):
        weights = _weights(row, start + tl.arange(0, LANES), count, scale, lightest)
        totals += weights if BY_MASS else (weights > 0).to(tl.float32)
    return tl.sum(totals)


@triton.jit
def _threshold(
    row: tl.tensor, count: tl.tensor, scale: tl.tuple, goal: tl.tensor, BY_MASS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """A weight that keeps the fewest tokens whose `_total` reaches the goal, by bisection."""
    low, high = tl.full((), 0, tl.int32), tl.full((), _ONE, tl.int32)
    while low < high:
        middle = high - (high - low) // 2
        total = _total(row, count, scale, middle.to(tl.float32, bitcast=True), BY_MASS, LANES)
        low = tl.where(total >= goal, middle, low)
        high = tl.where(total > goal, high, tl.where(total == goal, middle, middle - 1))
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _invert(
    row: tl.tensor, count: tl.tensor, scale: tl.tuple, lightest: tl.tensor, goal: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """The first place at which the mass so far reaches the goal. If rounding leaves it short, the last that has any."""
    start, chosen, before, mass = 0, 0, 0.0, 0.0
    while (start < count) & ((mass < goal) | (mass == 0)):
        own = tl.sum(_weights(row, start + tl.arange(0, LANES), count, scale, lightest))
        chosen, before = tl.where(own > 0, start, chosen), tl.where(own > 0, mass, before)
        start, mass = start + LANES, mass + own
    places = chosen + tl.arange(0, LANES)
    weights = _weights(row, places, count, scale, lightest)
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (before + tl.cumsum(weights) >= goal), places, last))


@triton.jit
def _gather_above(
    values: tl.tensor,
    ids: tl.tensor,
    row: tl.tensor,
    floor: tl.tensor,
    WIDTH: tl.constexpr,
    CANDIDATES: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Copy the logits from `floor` up, in order and as far as there is room. Returns how many there are."""
    count = 0
    for start in tl.range(0, WIDTH, LANES, num_stages=2):
        tokens = start + tl.arange(0, LANES)
        logits = _logits(row, tokens, WIDTH)
        above = (logits >= floor).to(tl.int32)
        places = count + tl.cumsum(above) - 1
        tl.store(ids + places, tokens, (above > 0) & (places < CANDIDATES))
        count += tl.sum(above)
    tl.debug_barrier()
    for start in range(0, tl.minimum(count, CANDIDATES), LANES):
        places = start + tl.arange(0, LANES)
        real = places < tl.minimum(count, CANDIDATES)
        tl.store(values + places, tl.load(row + tl.load(ids + places, real, other=0), real), real)
    tl.debug_barrier()
    return count


@triton.jit
def _adjust(target: tl.tensor, row: tl.tensor, adjustments: tl.tuple, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    masks, starts, named, penalties, shifts = adjustments
    mask = masks + tl.program_id(0) * tl.cdiv(WIDTH, 32)
    for start in range(0, WIDTH, LANES):
        tokens = start + tl.arange(0, LANES)
        allowed = tl.load(mask + tokens // 32, tokens < WIDTH, other=0) >> tokens % 32 & 1
        # Unlike a choice between the two, a sum lets a NaN show through.
        logits = _logits(row, tokens, WIDTH) + tl.where(allowed > 0, 0.0, float("-inf"))
        tl.store(target + tokens, logits, tokens < WIDTH)
    tl.debug_barrier()
    stop = tl.load(starts + tl.program_id(0) + 1)
    for start in range(tl.load(starts + tl.program_id(0)), stop, LANES):
        places = start + tl.arange(0, LANES)
        real = places < stop
        cells, penalty = target + tl.load(named + places, real, other=0), tl.load(penalties + places, real, other=1.0)
        logits = tl.load(cells, real, other=0.0)
        logits = tl.where(logits > 0, logits / penalty, logits * penalty) + tl.load(shifts + places, real, other=0.0)
        tl.store(cells, logits, real)
    tl.debug_barrier()


@triton.jit
def sample(
    drawn: tl.tensor,
    logits: tl.tensor,
    draws: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    adjusted: tl.tensor,
    adjustments: tl.tuple,
    WIDTH: tl.constexpr,
    CANDIDATES: tl.constexpr,
    LANES: tl.constexpr,
    SEARCH_LANES: tl.constexpr,
    DRAW_FIELDS: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`values`, `ids` and `adjusted` are scratch, with a row for each draw."""
    await_inputs(EARLY)
    number = tl.program_id(0).to(tl.int64)
    draw, values, ids = draws + number * DRAW_FIELDS, values + number * CANDIDATES, ids + number * CANDIDATES
    place, temperature, top_k, top_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2), tl.load(draw + 3)
    min_p, quantile = tl.load(draw + 4), tl.load(draw + 5)
    if adjusted is None:
        row = logits + place.to(tl.int64) * WIDTH
    else:
        row = adjusted + number * WIDTH
        _adjust(row, logits + place.to(tl.int64) * WIDTH, adjustments, WIDTH, LANES)

    peaks = tl.full((LANES,), float("-inf"), tl.float32)
    for start in tl.range(0, WIDTH, LANES, loop_unroll_factor=4):
        peaks = tl.maximum(peaks, _logits(row, start + tl.arange(0, LANES), WIDTH), tl.PropagateNan.ALL)
    peak = tl.max(tl.where(peaks == peaks, peaks, float("inf")))
    token = NOT_FINITE
    if tl.abs(peak) < float("inf"):
        scale = peak, 1 / tl.maximum(temperature, 1e-30)
        depth, mass = _UNDERFLOW * temperature, 0.0
        if top_k > 0:
            # Each lane's peak is another token, so the k-th highest of them is no higher than the k-th of all.
            shallow = 0.0
            for _ in range(9):
                middle = (shallow + depth) / 2
                is_enough = tl.sum((peaks >= peak - middle).to(tl.float32)) >= top_k
                shallow, depth = tl.where(is_enough, shallow, middle), tl.where(is_enough, middle, depth)
        elif temperature > 0:
            # All the tokens below this depth together weigh less than top-p leaves out.
            depth = tl.minimum(depth, temperature * tl.log(WIDTH / tl.maximum(1 - top_p, 1e-30)))
            mass = _total(row, WIDTH, scale, 0.0, True, LANES)

        count = _gather_above(values, ids, row, peak - depth, WIDTH, CANDIDATES, LANES)
        is_gathered = count <= CANDIDATES
        if is_gathered:
            row = values
        count, lightest = tl.where(is_gathered, count, WIDTH), 0.0
        if top_k > 0:
            lightest = _threshold(row, count, scale, top_k, False, SEARCH_LANES)
            mass = _total(row, count, scale, lightest, True, SEARCH_LANES)
            # Tokens that tie with the k-th are kept, but top-p counts the mass of exactly k.
            spare = tl.maximum(_total(row, count, scale, lightest, False, SEARCH_LANES) - top_k, 0.0)
            mass -= spare * lightest
        if (top_p < 1) & (temperature > 0):
            lightest = tl.maximum(lightest, _threshold(row, count, scale, top_p * mass, True, SEARCH_LANES))
        lightest = tl.maximum(lightest, min_p)
        goal = tl.where(temperature > 0, quantile, 0.0) * _total(row, count, scale, lightest, True, SEARCH_LANES)
        token = _invert(row, count, scale, lightest, goal, SEARCH_LANES)
        if is_gathered:
            token = tl.load(ids + token)
    tl.store(drawn + place.to(tl.int32), token)


def launch(card: Card, drawn: Tensor, logits: Tensor, draws: Tensor, adjustments: Adjustments | None) -> None:
    count, width = len(draws), logits.shape[1]
    most = triton.next_power_of_2(width)
    candidates = min(most, _MOST_CANDIDATES)
    adjusted = logits.new_empty(count, width, dtype=torch.float32) if adjustments else None
    values = (logits if adjusted is None else adjusted).new_empty(count, candidates)
    sample[count,](
        *(drawn, logits, draws, values, drawn.new_empty(count, candidates), adjusted),
        tuple(adjustments) if adjustments else None,
        *(width, candidates, min(most, _LANES), min(most, _SEARCH_LANES), DRAW_FIELDS, NOT_FINITE),
        num_warps=_WARPS,
        **card.early_launch,
    )
