"""Operations on one token at a time, each fused into a single pass over memory."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    real = columns < SIZE
    cells = tl.program_id(0).to(tl.int64) * SIZE + columns
    total = tl.load(x + cells, real, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + cells, real, other=0.0)
        tl.store(residual + cells, total, real)
    factor = tl.rsqrt(tl.sum(total * total) / SIZE + eps)
    tl.store(out + cells, total * factor * tl.load(weight + columns, real), real)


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
) -> None:
    """ACTIVATION is an `Activation`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < SIZE
    own = tl.load(gates + row * GATE_STRIDE + columns, real).to(tl.float32)
    if ACTIVATION == 0:
        factor = own * tl.sigmoid(own)
    elif ACTIVATION == 1:
        factor = own * tl.sigmoid(1.5957691216 * own * (1 + 0.044715 * own * own))
    else:
        factor = tl.sigmoid(own)
    tl.store(out + row * SIZE + columns, factor * tl.load(x + row * STRIDE + columns, real).to(tl.float32), real)


@triton.jit
def _prepare_heads(
    target: tl.tensor,
    source: tl.tensor,
    rotation: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
) -> None:
    """Normalise HEADS consecutive heads, and rotate PAIRS pairs of each."""
    heads, columns = tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    real = (heads < HEADS) & (columns < SIZE)
    own = tl.load(source + heads * SIZE + columns, real, other=0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
        own *= factor * tl.load(norm + columns, columns < SIZE)
    if PAIRS > 0:
        is_low, pair = columns < DISTANCE, columns % DISTANCE
        turns, partners = (pair < PAIRS) & (columns < 2 * DISTANCE), tl.where(is_low, pair + DISTANCE, pair)
        other = tl.load(source + heads * SIZE + partners, real & turns, other=0.0).to(tl.float32)
        if norm is not None:
            other *= factor * tl.load(norm + partners, turns, other=0.0)
        cos, sin = tl.load(rotation + pair, turns, other=1.0), tl.load(rotation + PAIRS + pair, turns, other=0.0)
        own = own * cos + other * tl.where(is_low, -sin, sin)
    tl.store(target + heads * SIZE + columns, own, real)


@triton.jit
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
) -> None:
    """One program for each token and KV head. Without `kv`, there are only queries."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, rotation = qkv + token * STRIDE, rotations + tl.load(positions + token).to(tl.int64) * 2 * PAIRS
    target, own = queries + (token * KV_HEADS + head) * GROUP * SIZE, row + head * GROUP * SIZE
    _prepare_heads(target, own, rotation, query_norm, eps, GROUP, GROUP_PADDED, SIZE, PADDED, PAIRS, DISTANCE)

    if kv is not None:
        slot = tl.load(slots + token).to(tl.int64)
        if slot >= 0:
            key = row + (GROUP * KV_HEADS + head) * SIZE
            home = kv + ((slot // BLOCK_SIZE * KV_HEADS + head) * 2 * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE
            _prepare_heads(home, key, rotation, key_norm, eps, 1, 1, SIZE, PADDED, PAIRS, DISTANCE)
            value = key + KV_HEADS * SIZE
            _prepare_heads(home + BLOCK_SIZE * SIZE, value, rotation, value_norm, eps, 1, 1, SIZE, PADDED, 0, 0)
