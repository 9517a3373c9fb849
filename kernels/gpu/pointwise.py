"""Operations on one token at a time, each fused into a single pass over memory."""

import triton
import triton.language as tl

from hotzone.kernels.gpu.card import await_inputs


@triton.jit
def rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    real = columns < SIZE
    weights = tl.load(weight + columns, real)
    await_inputs(EARLY)
    cells = tl.program_id(0).to(tl.int64) * SIZE + columns
    total = tl.load(x + cells, real, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + cells, real, other=0.0)
        tl.store(residual + cells, total, real)
    factor = tl.rsqrt(tl.sum(total * total) / SIZE + eps)
    tl.store(out + cells, total * factor * weights, real)


@triton.jit
def gate(
    out: tl.tensor,
    gates: tl.tensor,
    x: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """ACTIVATION is an `Activation`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < SIZE
    await_inputs(EARLY)
    own = tl.load(gates + row * GATE_STRIDE + columns, real).to(tl.float32)
    values = tl.load(x + row * STRIDE + columns, real).to(tl.float32)
    if ACTIVATION == 0:
        factor = own * tl.sigmoid(own)
    elif ACTIVATION == 1:
        factor = own * tl.sigmoid(1.5957691216 * own * (1 + 0.044715 * own * own))
    else:
        factor = tl.sigmoid(own)
    tl.store(out + row * SIZE + columns, factor * values, real)


@triton.jit
def _load_paired(heads: tl.tensor, real: tl.tensor, pairing: tl.tuple) -> tl.tuple:
    """Each element of some heads, and the element that turns with it."""
    columns, partners, turns = pairing
    own, other = tl.load(heads + columns, real, other=0.0), tl.load(heads + partners, real & turns, other=0.0)
    return own.to(tl.float32), other.to(tl.float32)


@triton.jit
def _load_weights(norm: tl.tensor, real: tl.tensor, pairing: tl.tuple) -> tl.tuple:
    return (1.0, 1.0) if norm is None else _load_paired(norm, real, pairing)


@triton.jit
def _factor(heads: tl.tensor, norm: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """What normalises each head, if there is a norm."""
    return 1.0 if norm is None else tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) / SIZE + eps)


@triton.jit
def _rotated(paired: tl.tuple, weights: tl.tuple, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    return paired[0] * weights[0] * cos + paired[1] * weights[1] * sin


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rope_and_store(
    queries: tl.tensor,
    qkv: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program for each token and KV head. Without `kv`, there are only queries.

    In decoding, its time is that of its trips to memory. So every load comes before the first store, and they overlap.
    """
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group, columns = tl.arange(0, GROUP_PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    real, is_low, pair = columns < SIZE, columns < DISTANCE, columns % DISTANCE
    turns = (pair < PAIRS) & (columns < 2 * DISTANCE)
    pairing = columns, tl.where(is_low, pair + DISTANCE, pair), turns
    query_weights, key_weights = _load_weights(query_norm, real, pairing), _load_weights(key_norm, real, pairing)
    value_weights = 1.0 if value_norm is None else tl.load(value_norm + columns, real, other=0.0)
    await_inputs(EARLY)

    row, own = qkv + token * STRIDE, (head * GROUP + group) * SIZE
    rotation = rotations + tl.load(positions + token).to(tl.int64) * 2 * PAIRS
    query = _load_paired(row + own, real & (group < GROUP), pairing)
    if kv is not None:
        slot, key_start = tl.load(slots + token).to(tl.int64), row + (GROUP * KV_HEADS + head) * SIZE
        key = _load_paired(key_start, real, pairing)
        value = tl.load(key_start + KV_HEADS * SIZE + columns, real, other=0.0).to(tl.float32)
    cos, sin = tl.load(rotation + pair, turns, other=1.0), tl.load(rotation + PAIRS + pair, turns, other=0.0)
    sin = tl.where(is_low, -sin, sin)

    rotated = _rotated(query, query_weights, cos, sin) * _factor(query[0], query_norm, eps, SIZE)
    tl.store(queries + token * KV_HEADS * GROUP * SIZE + own + columns, rotated, real & (group < GROUP))
    if kv is not None:
        home = kv + ((slot // BLOCK_SIZE * KV_HEADS + head) * 2 * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE + columns
        if slot >= 0:
            tl.store(home, _rotated(key, key_weights, cos, sin) * _factor(key[0], key_norm, eps, SIZE), real)
            tl.store(home + BLOCK_SIZE * SIZE, value * value_weights * _factor(value, value_norm, eps, SIZE), real)
