"""Operations on one token at a time, each fused into a single pass over memory."""

import math

import numpy as np
from numba import prange

from hotzone.kernels.batch import BLOCK_SIZE, NO_SLOT
from hotzone.kernels.cpu.attention import key_index, keys_of, value_index, values_of
from hotzone.kernels.cpu.intrinsics import at, exp2, load, per_word, pointer, store
from hotzone.kernels.cpu.jit import Element, Pointer, helper, kernel

_LOG2_E = np.float32(math.log2(math.e))


@helper
def _inverse_rms(x: Pointer, size: int, eps: float) -> np.float32:
    squares = np.float32(0)
    for i in range(size):
        squares += load(x, i) * load(x, i)
    return np.float32(1 / math.sqrt(squares / size + eps))


@kernel
def add_rms_norm(
    element: Element, out: int, x: int, residual: int, weight: int, rows: int, size: int, eps: float
) -> None:
    for row in prange(rows):
        total, addend = at(pointer(residual, np.float32(0)), row * size), at(pointer(x, element), row * size)
        for i in range(size):
            total[i] += load(addend, i)
        target, factor = at(pointer(out, element), row * size), _inverse_rms(total, size, eps)
        for i in range(size):
            store(target, i, total[i] * factor * load(pointer(weight, element), i))


@kernel
def gated_silu(element: Element, out: int, gate_and_up: int, rows: int, size: int) -> None:
    for row in prange(rows):
        source, target = at(pointer(gate_and_up, element), 2 * row * size), at(pointer(out, element), row * size)
        for i in range(size):
            gate = load(source, i)
            store(target, i, gate * load(source, size + i) / (np.float32(1) + exp2(-gate * _LOG2_E, target)))


@helper
def _rotate(head: Pointer, rotation: Pointer, norm: int, size: int, eps: float, element: Element) -> None:
    half, weight = size // 2, pointer(norm, element)
    factor = _inverse_rms(head, size, eps) if norm else np.float32(1)
    for i in range(half):
        low, high, cos, sin = load(head, i), load(head, half + i), rotation[i], rotation[half + i]
        if norm:
            low, high = low * factor * load(weight, i), high * factor * load(weight, half + i)
        store(head, i, low * cos - high * sin)
        store(head, half + i, high * cos + low * sin)


@kernel
def rope_and_store(
    element: Element,
    qkv: int,
    rotations: int,
    query_norm: int,
    key_norm: int,
    kv: int,
    positions: int,
    slots: int,
    tokens: int,
    heads: int,
    kv_heads: int,
    size: int,
    eps: float,
) -> None:
    """Queries are rotated in place. A norm's address is 0 where the model has none."""
    group = heads // kv_heads
    # Threads divide the heads, not the tokens: neighbouring tokens share words of the pool.
    for head in prange(kv_heads):
        pool = pointer(kv, element)
        paired = per_word(pool)
        for token in range(tokens):
            row = at(pointer(qkv, element), token * (heads + 2 * kv_heads) * size)
            rotation = at(pointer(rotations, np.float32(0)), pointer(positions, np.int32(0))[token] * size)
            for member in range(group):
                _rotate(at(row, (head * group + member) * size), rotation, query_norm, size, eps, element)
            key, value = at(row, (heads + head) * size), at(row, (heads + kv_heads + head) * size)
            _rotate(key, rotation, key_norm, size, eps, element)

            slot = pointer(slots, np.int32(0))[token]
            if slot == NO_SLOT:
                continue
            page, place = slot // BLOCK_SIZE * kv_heads + np.int64(head), slot % BLOCK_SIZE
            keys, values = keys_of(pool, page, size), values_of(pool, page, size)
            for i in range(size):
                keys[key_index(place, i, paired)] = key[i]
                values[value_index(place, i, size, paired)] = value[i]
            # Values are multiplied a word at a time. What a block's last owner left in the other
            # half gets a weight of nothing, but NaN would survive that.
            if paired == 2 and place % 2 == 0:
                for i in range(size):
                    values[value_index(place + 1, i, size, paired)] = element
