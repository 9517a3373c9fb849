"""Operations on one token at a time, each fused into a single pass over memory."""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from hotzone.kernels.batch import NO_SLOT
from hotzone.kernels.cpu.attention import key_index, keys_of, value_index, values_of
from hotzone.kernels.cpu.intrinsics import at, exp2, load, per_word, pointer, scratch, store
from hotzone.kernels.cpu.jit import Element, Pointer, helper, kernel, routine
from hotzone.kernels.parameters import Activation
from hotzone.kernels.spans import BLOCK_SIZE

_LOG2_E = np.float32(math.log2(math.e))
_SILU, _GELU = int(Activation.SILU), int(Activation.GELU)
# GELU's tanh form is x * sigmoid(a * x + b * x**3).
_GELU_A, _GELU_B = (np.float32(math.sqrt(8 / math.pi) * factor) for factor in (1, 0.044715))


@helper
def sigmoid(x: np.float32, destination: Pointer) -> np.float32:
    return np.float32(1) / (np.float32(1) + exp2(-x * _LOG2_E, destination))


@helper
def _inverse_rms(x: Pointer, size: int, eps: float) -> np.float32:
    squares = np.float32(0)
    for i in range(size):
        squares += load(x, i) * load(x, i)
    return np.float32(1 / math.sqrt(squares / size + eps))


@helper
def _normalise(target: Pointer, source: Pointer, weight: int, size: int, eps: float) -> None:
    factor, weights = _inverse_rms(source, size, eps), pointer(weight, np.float32(0))
    for i in range(size):
        store(target, i, load(source, i) * factor * weights[i])


@kernel
def rms_norm(element: Element, out: int, x: int, residual: int, weight: int, rows: int, size: int, eps: float) -> None:
    """The residual's address is 0 if there is none."""
    for row in prange(rows):
        source, target = at(pointer(x, element), row * size), at(pointer(out, element), row * size)
        if residual:
            total = at(pointer(residual, np.float32(0)), row * size)
            for i in range(size):
                total[i] += load(source, i)
            _normalise(target, total, weight, size, eps)
        else:
            _normalise(target, source, weight, size, eps)


@kernel
def gate(
    element: Element, out: int, gates: int, x: int, rows: int, size: int, gate_stride: int, stride: int, activation: int
) -> None:
    for row in prange(rows):
        own, source = at(pointer(gates, element), row * gate_stride), at(pointer(x, element), row * stride)
        target = at(pointer(out, element), row * size)
        if activation == _SILU:
            for i in range(size):
                store(target, i, load(source, i) * load(own, i) * sigmoid(load(own, i), target))
        elif activation == _GELU:
            for i in range(size):
                value = load(own, i)
                store(target, i, load(source, i) * value * sigmoid(value * (_GELU_A + _GELU_B * value * value), target))
        else:
            for i in range(size):
                store(target, i, load(source, i) * sigmoid(load(own, i), target))


class Heads(NamedTuple):
    """Addresses, then sizes. The address of a norm that the model lacks is 0, as is `kv` if nothing is stored."""

    qkv: int
    rotations: int
    positions: int
    slots: int
    kv: int
    query_norm: int
    key_norm: int
    value_norm: int
    tokens: int
    stride: int
    heads: int
    kv_heads: int
    size: int
    pairs: int
    distance: int


@helper
def _rotate(head: Pointer, rotation: Pointer, norm: int, exact: Pointer, p: Heads, eps: float) -> None:
    """`exact` is room for a head in float32."""
    if norm:
        _normalise(exact, head, norm, p.size, eps)
    else:
        for i in range(p.size):
            exact[i] = load(head, i)
    partners, sines = at(exact, p.distance), at(rotation, p.pairs)
    for i in range(p.pairs):
        low, high = exact[i], partners[i]
        exact[i], partners[i] = low * rotation[i] - high * sines[i], high * rotation[i] + low * sines[i]
    for i in range(p.size):
        store(head, i, exact[i])


@routine
def _rope_and_store(head: int, p: Heads, eps: float, element: Element) -> None:
    group, size, pool, exact = p.heads // p.kv_heads, p.size, pointer(p.kv, element), scratch(p.size, np.float32(0))
    paired = per_word(pool)
    for token in range(p.tokens):
        row = at(pointer(p.qkv, element), token * p.stride)
        rotation = at(pointer(p.rotations, np.float32(0)), pointer(p.positions, np.int32(0))[token] * 2 * p.pairs)
        for member in range(group):
            _rotate(at(row, (head * group + member) * size), rotation, p.query_norm, exact, p, eps)
        slot = pointer(p.slots, np.int32(0))[token]
        if slot == NO_SLOT or not p.kv:
            continue

        key, value = at(row, (p.heads + head) * size), at(row, (p.heads + p.kv_heads + head) * size)
        _rotate(key, rotation, p.key_norm, exact, p, eps)
        if p.value_norm:
            _normalise(value, value, p.value_norm, size, eps)
        page, place = slot // BLOCK_SIZE * p.kv_heads + head, slot % BLOCK_SIZE
        keys, values = keys_of(pool, page, size), values_of(pool, page, size)
        for i in range(size):
            keys[key_index(place, i, paired)] = key[i]
            values[value_index(place, i, size, paired)] = value[i]
        # Values are multiplied a word at a time. What a block's last owner left in the other
        # half gets a weight of nothing, but NaN would survive that.
        if paired == 2 and place % 2 == 0:
            for i in range(size):
                values[value_index(place + 1, i, size, paired)] = element


@kernel
def rope_and_store(element: Element, fields: tuple[int, ...], eps: float) -> None:
    """Queries are rotated in place. Threads divide the heads, because neighbouring tokens share words of the pool."""
    kv_heads = Heads(*fields).kv_heads
    for head in prange(kv_heads):
        _rope_and_store(np.int64(head), Heads(*fields), eps, element)
