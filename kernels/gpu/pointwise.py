"""Operations on one token at a time, each fused into a single pass over memory."""

import triton
import triton.language as tl


@triton.jit
def add_rms_norm(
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
    total = tl.load(residual + cells, real, other=0.0) + tl.load(x + cells, real, other=0.0).to(tl.float32)
    tl.store(residual + cells, total, real)
    factor = tl.rsqrt(tl.sum(total * total) / SIZE + eps)
    tl.store(out + cells, total * factor * tl.load(weight + columns, real).to(tl.float32), real)


@triton.jit
def gated_silu(out: tl.tensor, gate_and_up: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < SIZE
    gate = tl.load(gate_and_up + 2 * row * SIZE + columns, real).to(tl.float32)
    up = tl.load(gate_and_up + (2 * row + 1) * SIZE + columns, real).to(tl.float32)
    tl.store(out + row * SIZE + columns, gate * tl.sigmoid(gate) * up, real)


@triton.jit
def _rotate(
    target: tl.tensor,
    source: tl.tensor,
    rotation: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Normalise and rotate HEADS consecutive heads."""
    HALF: tl.constexpr = SIZE // 2
    heads, columns = tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, PADDED // 2)[None, :]
    inside = columns < HALF
    cells, real = heads * SIZE + columns, (heads < HEADS) & inside
    low = tl.load(source + cells, real, other=0.0).to(tl.float32)
    high = tl.load(source + HALF + cells, real, other=0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
        low *= factor * tl.load(norm + columns, inside).to(tl.float32)
        high *= factor * tl.load(norm + HALF + columns, inside).to(tl.float32)
    cos, sin = tl.load(rotation + columns, inside), tl.load(rotation + HALF + columns, inside)
    tl.store(target + cells, low * cos - high * sin, real)
    tl.store(target + HALF + cells, high * cos + low * sin, real)


@triton.jit
def rope_and_store(
    queries: tl.tensor,
    qkv: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program for each token and KV head."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = qkv + token * (GROUP + 2) * KV_HEADS * SIZE
    position, slot = tl.load(positions + token).to(tl.int64), tl.load(slots + token).to(tl.int64)
    rotation = rotations + position * SIZE

    target = queries + (token * KV_HEADS + head) * GROUP * SIZE
    _rotate(target, row + head * GROUP * SIZE, rotation, query_norm, eps, GROUP, GROUP_PADDED, SIZE, PADDED)

    if slot >= 0:
        key = row + (GROUP * KV_HEADS + head) * SIZE
        home = kv + ((slot // BLOCK_SIZE * KV_HEADS + head) * 2 * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE
        _rotate(home, key, rotation, key_norm, eps, 1, 1, SIZE, PADDED)
        columns = tl.arange(0, PADDED)
        value = tl.load(key + KV_HEADS * SIZE + columns, columns < SIZE)
        tl.store(home + BLOCK_SIZE * SIZE + columns, value, columns < SIZE)
