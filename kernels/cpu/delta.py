"""The gated delta rule, a chunk of tokens at a time, fused with its convolution. Decoding is a chunk of one.

Within a chunk the state stands still. One product asks it about all the chunk's keys and queries, the tokens
then correct one another, and a second product writes them all into it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from hotzone.kernels.batch import CHUNK_FIELDS, NO_SLOT, RUN_FIELDS
from hotzone.kernels.cpu.intrinsics import at, load, pointer, scratch, store, take_next
from hotzone.kernels.cpu.jit import Element, Pointer, helper, kernel, routine
from hotzone.kernels.cpu.matmul import ROWS, WIDTH, tile_matmul
from hotzone.kernels.cpu.pointwise import sigmoid

CHUNK = 2 * ROWS
_ZERO, _ONE = np.float32(0), np.float32(1)
_FORGOTTEN = np.float32(1e-20)  # a smaller decay counts as none, which keeps denormals out of the products


class Problem(NamedTuple):
    """Addresses, then sizes."""

    out: int
    x: int
    convolution: int
    rates: int
    step_biases: int
    states: int
    runs: int
    chunks: int
    run_count: int
    width: int
    channels: int
    state_size: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int


@helper
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = load(source, i)


@helper
def _part(p: Problem, head: int, part: int) -> tuple[int, int, int]:
    """A head's key, query or value: where it is among all channels, where among the head's own, and its size."""
    if part == 2:
        return 2 * p.key_heads * p.key_size + head * p.value_size, 2 * p.key_size, p.value_size
    key_head = head * p.key_heads // p.value_heads
    return ((1 - part) * p.key_heads + key_head) * p.key_size, part * p.key_size, p.key_size


@helper
def _gather(own: Pointer, rows: Pointer, count: int, stride: int, p: Problem, head: int) -> None:
    for row in range(count):
        for part in range(3):
            channel, place, size = _part(p, head, part)
            _copy(at(own, row * (2 * p.key_size + p.value_size) + place), at(rows, row * stride + channel), size)


@helper
def _convolve(out: Pointer, inputs: Pointer, taps: Pointer, size: int, p: Problem) -> None:
    own = 2 * p.key_size + p.value_size
    for i in range(size):
        out[i] = inputs[i] * taps[i]
    for tap in range(1, p.taps):
        later, weights = at(inputs, tap * own), at(taps, tap * own)
        for i in range(size):
            out[i] += later[i] * weights[i]
    for i in range(size):
        out[i] *= sigmoid(out[i], out)


@helper
def _dot(first: Pointer, second: Pointer, size: int) -> np.float32:
    total = _ZERO
    for i in range(size):
        total += first[i] * second[i]
    return total


@helper
def _fade(decay: np.float32, further: np.float32) -> np.float32:
    return decay * further if decay * further > _FORGOTTEN else _ZERO * further  # NaN stays NaN


@helper
def _multiply(out: Pointer, left: Pointer, right: Pointer, rows: int, depth: int, stride: int, add: bool) -> None:
    for column in range(0, stride, WIDTH):
        for row in range(0, rows, ROWS):
            tile_matmul(
                at(out, row * stride + column), stride,
                at(left, row * depth), depth,
                at(right, column), stride,
                min(ROWS, rows - row), depth, add,
                right, 0,
            )  # fmt: skip


@routine
def _absorb(
    state: Pointer, inputs: Pointer, taps: Pointer, first: int, count: int, head: int, p: Problem, element: Element
) -> None:
    """Take one chunk into a head's state, and write its tokens' outputs."""
    size, values = p.key_size, p.value_size
    own, stride = 2 * size + values, values + -values % WIDTH
    probes, answers = scratch(2 * count * size, _ZERO), scratch(2 * count * stride, _ZERO)  # a key's, then a query's
    writes, faded_keys = scratch(count * stride, _ZERO), scratch(size * count, _ZERO)
    decays = scratch(count, _ZERO)  # from each token to the one at hand

    for row in range(2 * count):
        probe = at(probes, row * size)
        _convolve(probe, at(inputs, row // 2 * own + row % 2 * size), at(taps, row % 2 * size), size, p)
        factor = np.float32(1 / math.sqrt((_dot(probe, probe, size) + 1e-6) * (size if row % 2 else 1)))
        for i in range(size):
            probe[i] *= factor
    _multiply(answers, probes, state, 2 * count, size, stride, False)

    rate, step_bias, overall = pointer(p.rates, _ZERO)[head], pointer(p.step_biases, _ZERO)[head], _ONE
    for token in range(count):
        gates = at(pointer(p.x, element), (first + token + 1) * p.width - 2 * p.value_heads + head)
        strength, step = sigmoid(load(gates, 0), state), load(gates, p.value_heads) + step_bias
        decay = np.float32(math.exp(-rate * (step if step > 20 else math.log1p(math.exp(step)))))
        overall, decays[token] = _fade(overall, decay), _ONE
        key, query = at(probes, 2 * token * size), at(probes, (2 * token + 1) * size)
        known, read = at(answers, 2 * token * stride), at(answers, (2 * token + 1) * stride)
        write = at(writes, token * stride)
        _convolve(write, at(inputs, token * own + 2 * size), at(taps, 2 * size), values, p)
        for i in range(values):
            write[i], read[i] = write[i] - overall * known[i], overall * read[i]
        for i in range(values, stride):
            write[i] = 0
        for earlier in range(token):
            decays[earlier] = _fade(decays[earlier], decay)
            other, written = at(probes, 2 * earlier * size), at(writes, earlier * stride)
            overlap, match = decays[earlier] * _dot(key, other, size), decays[earlier] * _dot(query, other, size)
            for i in range(values):
                write[i], read[i] = write[i] - overlap * written[i], read[i] + match * written[i]
        out, match = (
            at(pointer(p.out, element), ((first + token) * p.value_heads + head) * values),
            _dot(query, key, size),
        )
        for i in range(values):
            write[i] *= strength
            store(out, i, read[i] + match * write[i])

    for token in range(count):
        for i in range(size):
            faded_keys[i * count + token] = decays[token] * probes[2 * token * size + i]
    for i in range(size * stride):
        state[i] *= overall
    _multiply(state, faded_keys, writes, size, count, stride, True)


@routine
def _run(chunks: Pointer, count: int, head: int, p: Problem, element: Element) -> None:
    size, values, kept = p.key_size, p.value_size, p.taps - 1
    own, stride, matrices = 2 * size + values, values + -values % WIDTH, p.value_heads * size * values
    state, inputs = scratch(size * stride, _ZERO), scratch((kept + CHUNK) * own, _ZERO)
    taps = scratch(p.taps * own, _ZERO)
    _gather(taps, pointer(p.convolution, _ZERO), p.taps, p.channels, p, head)
    if chunks[3] == NO_SLOT or stride > values:
        for i in range(size * stride):
            state[i] = 0
        for i in range(kept * own):
            inputs[i] = 0
    if chunks[3] != NO_SLOT:
        source = at(pointer(p.states, _ZERO), chunks[3] * p.state_size)
        for row in range(size):
            _copy(at(state, row * stride), at(source, (head * size + row) * values), values)
        _gather(inputs, at(source, matrices), kept, p.channels, p, head)

    for number in range(count):
        chunk = at(chunks, number * CHUNK_FIELDS)
        first, tokens = np.int64(chunk[0]), np.int64(chunk[1])
        _gather(at(inputs, kept * own), at(pointer(p.x, element), first * p.width), tokens, p.width, p, head)
        _absorb(state, inputs, taps, first, tokens, head, p, element)
        for row in range(kept):
            _copy(at(inputs, row * own), at(inputs, (tokens + row) * own), own)
        if chunk[4] == NO_SLOT:
            continue
        target = at(pointer(p.states, _ZERO), chunk[4] * p.state_size)
        for row in range(size):
            _copy(at(target, (head * size + row) * values), at(state, row * stride), values)
        for row in range(kept):
            for part in range(3):  # heads that share a key write the same values
                channel, place, length = _part(p, head, part)
                _copy(at(target, matrices + row * p.channels + channel), at(inputs, row * own + place), length)


@routine
def _run_while_work_is_left(counter: Any, p: Problem, element: Element) -> None:
    while True:
        item = take_next(counter)
        if item >= p.run_count * p.value_heads:
            return
        run = at(pointer(p.runs, np.int32(0)), item // p.value_heads * RUN_FIELDS)
        if run[1]:
            _run(at(pointer(p.chunks, np.int32(0)), run[0] * CHUNK_FIELDS), run[1], item % p.value_heads, p, element)


@kernel
def delta_rule(element: Element, fields: tuple[int, ...], threads: int) -> None:
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _run_while_work_is_left(counter, Problem(*fields), element)
