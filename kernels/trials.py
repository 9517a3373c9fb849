"""Each kernel of a back end, beside the reference."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotzone.kernels.batch import AttentionMetadata
from hotzone.kernels.batch_builder import BatchBuilder
from hotzone.kernels.parameters import Activation, Adjustments, AttentionShape, DeltaRule, DeltaShape, Norm, Rope
from hotzone.kernels.quantized import Coding, Matrix, Quantized
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE, Continuation, LayerKind, Span, blocks_for
from hotzone.kernels.tiling import TileSize, TileSizes, Tiling
from hotzone.kernels.transfer import upload

TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Of the largest error, relative to the largest value."""

_ROWS = 3
_ANY_TILES = TileSizes(TileSize(16), TileSize(16), TileSize(16))
"""For trials that read no tiles."""

type Result = Tensor | dict[str, Tensor]
"""All that an operation returns or changes."""
type Trial = Callable[[], Result]
type Sequences = Sequence[tuple[int, int]]
"""Each is (cached tokens, new tokens)."""


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    normed: bool = False
    """Then only half of each head is rotated, too."""
    window: int = 0

    @property
    def shape(self) -> AttentionShape:
        return AttentionShape(self.queries, self.kv, self.size, self.window)


class RopeShape(NamedTuple):
    """Everything that the kernel for `rope_and_store` is compiled for."""

    heads: int
    kv_heads: int
    size: int
    width: int
    stride: int
    pairs: int
    distance: int
    normed: tuple[bool, bool, bool]
    """Queries, keys and values."""

    @classmethod
    def of(cls, qkv: Tensor, rope: Rope, kv: Tensor) -> "RopeShape":
        normed = rope.query_norm is not None, rope.key_norm is not None, rope.value_norm is not None
        sizes = rope.heads, kv.shape[1], kv.shape[-1], qkv.shape[1], qkv.stride(0)
        return cls(*sizes, rope.rotations.shape[1] // 2, rope.distance, normed)


class _Noise:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._generator = kernels, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._kernels.device, self._kernels.dtype)

    def norm(self, size: int) -> Norm:
        return Norm(self(size).float(), 1e-5)

    def matrix(self, coding: Coding | None, outputs: int, inputs: int) -> Matrix:
        if coding is None:
            return self(outputs, inputs)
        top = {Coding.INT8: 256, Coding.INT4: 16, Coding.FP8: 126}[coding]
        codes, zeros = (
            torch.randint(top, (outputs, n), generator=self._generator, dtype=torch.uint8).to(self._kernels.device)
            for n in (inputs, inputs // 32)
        )
        if coding is Coding.FP8:
            codes, zeros = codes | (codes & 1) << 7, zeros * 0
        return Quantized(coding, codes, self(*zeros.shape).float() / 100, zeros)


def relative_error(ours: Result, expected: Result) -> float:
    """The largest error, relative to the largest value. It is infinite for a NaN, or a result of the wrong shape."""
    if isinstance(ours, dict) and isinstance(expected, dict):
        return max(relative_error(ours[name], part) for name, part in expected.items())
    if isinstance(ours, dict) or isinstance(expected, dict) or ours.shape != expected.shape:
        return torch.inf
    error, largest = (ours.float() - expected.float()).abs().max(), expected.abs().max()
    return (error / largest).nan_to_num(torch.inf).item() if error else 0.0


def errors[Shape](
    results: Callable[[Kernels, Shape, Sequences], dict[str, Tensor]], kernels: Kernels, shape: Shape, batch: Sequences
) -> dict[str, float]:
    ours, expected = (results(one, shape, batch) for one in (kernels, Kernels(kernels.device, kernels.dtype)))
    return {name: relative_error(ours[name], value) for name, value in expected.items()}


def by_token(kernels: Kernels, width: int, sequences: Sequences) -> dict[str, Tensor]:
    noise, rows = _Noise(kernels), sum(new for _, new in sequences)
    residual, (look_up, _) = noise(rows, width).float(), kernels.tied(noise(rows + 70, width))
    results = {
        "linear": kernels.linear(noise(width + 10, width), noise(width + 10))(noise(rows, width)),
        "lookup": look_up(torch.arange(70, 70 + rows, dtype=torch.int32, device=kernels.device)),
        "rms_norm": kernels.rms_norm(noise(rows, width), noise.norm(width)),
        "rms_norm of a sum": kernels.rms_norm(noise(rows, width), noise.norm(width), residual),
        "residual": residual,
    }
    for activation in Activation:
        gates, x = (4 * noise(rows, 2 * width)).chunk(2, dim=1)
        results[f"{activation.name.lower()} gate"] = kernels.gate(gates, x, activation)
    for coding in Coding:
        matmul = kernels.linear(noise.matrix(coding, 70, 192), noise(70))
        results[f"{coding.name.lower()} linear"] = matmul(noise(rows, 192))
    starts = torch.tensor([0, rows // 5, rows // 5, rows], device=kernels.device)
    for name, kind, inputs in (("plain", None, 88), ("int4", Coding.INT4, 96)):
        experts = kernels.grouped_linear([noise.matrix(kind, 40, inputs) for _ in range(3)])
        results[f"{name} experts"] = experts(noise(rows, inputs), starts)
    return results


def attention_metadata(
    sizes: TileSizes, spans: Sequence[Span], device: torch.device, *, padded: bool = False
) -> AttentionMetadata:
    if sizes.window:
        spans = [span._replace(block_table=(), window_block_table=span.block_table) for span in spans]
    builder = BatchBuilder(spans, Tiling(windowed=sizes) if sizes.window else Tiling(sizes))
    own, kind = builder.layout, "windowed" if sizes.window else "full"
    tiles = getattr(own, kind)
    layout = own._replace(tokens=own.tokens + padded, **{kind: tiles._replace(narrow=tiles.narrow + padded)})
    (metadata,) = builder.batch(device, layout).attention.values()
    return metadata


def _scattered(sequences: Sequences) -> list[list[int]]:
    """Block tables. Sequences with as many cached tokens share their full blocks."""
    sizes = [blocks_for(cached + new) for cached, new in sequences]
    free = random.Random(0).sample(range(sum(sizes)), sum(sizes))
    tables = [[free.pop() for _ in range(size)] for size in sizes]
    for (cached, _), table in zip(sequences, tables, strict=True):
        twin = tables[[other for other, _ in sequences].index(cached)]
        table[: cached // BLOCK_SIZE] = twin[: cached // BLOCK_SIZE]
    return tables


def attention(kernels: Kernels, heads: Heads, sequences: Sequences) -> dict[str, Tensor]:
    """Blocks are scattered through a pool full of NaN."""
    noise, rows, width = _Noise(kernels), sum(new for _, new in sequences), heads.queries * heads.size
    tables = _scattered(sequences)
    sizes = list(map(len, tables))
    kv = kernels.zeros(sum(sizes), heads.kv, 2, BLOCK_SIZE, heads.size).fill_(torch.nan)
    angles = 3 * noise(max(sizes) * BLOCK_SIZE, heads.size // (4 if heads.normed else 2)).float()
    norms = [noise.norm(heads.size) for _ in range(3 * heads.normed)]
    rope = Rope(heads.queries, torch.cat((angles.cos(), angles.sin()), dim=1), heads.size // 2, *norms)

    def store(spans: list[Span], padded: bool) -> tuple[Tensor, AttentionMetadata]:
        metadata = attention_metadata(kernels.tile_sizes(heads.shape), spans, kernels.device, padded=padded)
        qkv = noise(len(metadata.slots), width + 2 * heads.kv * heads.size + 16)[:, :-16]
        return kernels.rope_and_store(qkv, rope, kv, metadata), metadata

    pairs = list(zip(sequences, tables, strict=True))
    for (cached, _), table in pairs:
        if cached:
            store([Span([0] * cached, 0, table)], False)
    queries, metadata = store([Span([0] * new, cached, table) for (cached, new), table in pairs], True)
    return {
        "rope_and_store": queries[:rows],
        "rope alone": kernels.rope_and_store(noise(len(queries), width), rope, kv, metadata)[:rows],
        "attention": kernels.attention(queries, kv, metadata, heads.size**-0.5, heads.window)[:rows],
    }


def recurrence(kernels: Kernels, shape: DeltaShape, sequences: Sequences) -> dict[str, Tensor]:
    """Each sequence saves its state after its first token, a third of the way and at its end."""
    noise, heads, spans = _Noise(kernels), shape.value_heads, []
    for number, (cached, new) in enumerate(sequences):
        places = [cached] * bool(cached) + [cached + 1, cached + 1 + new // 3, cached + new]
        spans.append(Span([0] * new, cached, snapshots={end: 4 * number + n for n, end in enumerate(places)}))
    builder = BatchBuilder(spans, Tiling(chunk=kernels.chunk))
    padded = builder.layout._replace(decode_runs=builder.layout.decode_runs + 1)
    rates, biases = (noise(heads).float() - 3).exp(), noise(heads).float()
    rule = DeltaRule(shape, noise(shape.taps, shape.channels).float(), rates, biases)
    states = noise(4 * len(spans), shape.state_size).float()
    x = noise(padded.tokens, shape.channels + shape.values + 2 * heads)
    out = kernels.delta_rule(x, rule, states, builder.batch(kernels.device, padded).recurrent)
    return {"delta_rule": out, "recurrent states": states}


# The first start runs the trials below at the model's own shapes and strides, so they try the very binaries that
# will serve. Each makes its weights first, because a kernel may read those before the kernel ahead of it has ended.


def rms_norm(kernels: Kernels, size: int, adds_residual: bool) -> Result:
    noise = _Noise(kernels)
    norm, residual = noise.norm(size), noise(_ROWS, size).float()
    return {"out": kernels.rms_norm(noise(_ROWS, size), norm, residual if adds_residual else None), "sum": residual}


def gate(kernels: Kernels, size: int, strides: tuple[int, int], activation: Activation) -> Result:
    noise = _Noise(kernels)
    gates, x = ((4 * noise(_ROWS, stride))[:, :size] for stride in strides)
    return kernels.gate(gates, x, activation)


def rope_and_store(kernels: Kernels, shape: RopeShape) -> Result:
    """The tokens cross from one block to another, and a padding token follows them."""
    noise, span = _Noise(kernels), Span([0] * _ROWS, BLOCK_SIZE - 2, [2, 0])
    norms = [noise.norm(shape.size) if normed else None for normed in shape.normed]
    rope = Rope(shape.heads, noise(span.stop, 2 * shape.pairs).float(), shape.distance, *norms)
    metadata = attention_metadata(_ANY_TILES, [span], kernels.device, padded=True)
    kv, qkv = noise(3, shape.kv_heads, 2, BLOCK_SIZE, shape.size), noise(len(metadata.slots), shape.stride)
    return {"queries": kernels.rope_and_store(qkv[:, : shape.width], rope, kv, metadata), "kv": kv}


def delta_rule(kernels: Kernels, shape: DeltaShape) -> Result:
    """A decode span and a prefill one, which have kernels of their own."""
    return recurrence(kernels, shape, [(5, 2), (5, 35)])


def attention_alone(kernels: Kernels, heads: AttentionShape, sequences: Sequences) -> Trial:
    """It is also timed. The scale is so large that a few keys decide each result, and so none can be missed unseen."""
    noise, tables = _Noise(kernels), _scattered(sequences)
    spans = [Span([0] * new, cached, table) for (cached, new), table in zip(sequences, tables, strict=True)]
    metadata = attention_metadata(kernels.tile_sizes(heads), spans, kernels.device)
    queries = noise(len(metadata.slots), heads.queries, heads.size)
    # Random numbers are slow to make on the host, so the pool is the sums of every two of a few blocks.
    few = noise(math.isqrt(sum(map(len, tables))) + 1, 2, heads.kv, 2, BLOCK_SIZE, heads.size)
    kv = (few[:, None, 0] + few[None, :, 1]).flatten(0, 1)
    return partial(kernels.attention, queries, kv, metadata, 2 * heads.size**-0.5, heads.window)


def _bits(numbers: Tensor) -> Tensor:
    """With these, a number that is off by one counts as altogether wrong."""
    return numbers[..., None] >> torch.arange(32, device=numbers.device) & 1


def sample(kernels: Kernels, width: int, dtype: torch.dtype, is_adjusted: bool) -> Result:
    """A hundred tokens hold all the mass, so that rounding hardly ever moves a quantile to the next token."""
    # Each is a temperature, top-k, top-p and min-p.
    settings = [(0, 0, 1, 0), (0.6, 20, 0.95, 0), (1, 0, 0.9, 0), (1, 0, 1, 0), (2, 5, 1, 0), (1.5, 0, 1, 0.1)] * 2
    chance, count, device = np.random.default_rng(0), len(settings), kernels.device
    logits, likely = chance.normal(size=(count + 1, width)), chance.choice(width, min(100, width), replace=False)
    logits[:, likely] += 40
    logits[1, width // 2] = np.nan
    draws = [(count - number, *own, 1 - chance.random()) for number, own in enumerate(settings)]
    adjustments = None
    if is_adjusted:
        masks = upload(chance.integers(-(2**31), 2**31, (count, -(-width // 32)), np.int32), device)
        named = np.tile(likely[::2], count)
        starts, tokens = (upload(own, device, torch.int32) for own in (np.arange(count + 1) * len(likely[::2]), named))
        penalties, shifts = (upload(chance.normal(1, by, len(named)), device, torch.float32) for by in (0.02, 1))
        adjustments = Adjustments(masks, starts, tokens, penalties, shifts)
    drawn = kernels.zeros(count + 1, dtype=torch.int32)
    kernels.sample(drawn, upload(logits, device, dtype), upload(draws, device, torch.float32), adjustments)
    return _bits(drawn)


def follow(kernels: Kernels, *kinds: str) -> Result:
    """Drafts of several lengths, of which none, some or all was right, near the end of a block."""
    chance, spans = np.random.default_rng(0), []
    drawn: list[int] = []
    for length, slack, right, tokens in (0, 0, 0, 1), (3, 3, 3, 16), (2500, 15, 0, 4), (90, 7, 4, 9), (40, 0, 0, 2):
        text, start = chance.integers(0, 3, length, np.int32), BLOCK_SIZE - 3
        follows = Continuation(len(drawn), slack, text, chance.integers(0, 99, slack + 1).tolist())
        earlier = text[length - slack :].tolist()
        drawn += [*earlier[:right], *((token + 1) % 3 for token in earlier[right:]), 1]
        full, windowed = chance.integers(0, 99, (2, 2)).tolist()
        slots = {place: place for place in range(start, start + tokens + 1)}
        spans.append(Span([0] * tokens, start, full, tokens, windowed, slots, follows))
    tiling = Tiling(
        _ANY_TILES if LayerKind.FULL in kinds else None,
        _ANY_TILES._replace(window=BLOCK_SIZE) if LayerKind.WINDOW in kinds else None,
        kernels.chunk if LayerKind.RECURRENT in kinds else 0,
    )
    builder = BatchBuilder(spans, tiling)
    layout = builder.layout._replace(follows=len(spans) + 1)
    buffer = upload(builder.flat(layout), kernels.device)
    kernels.follow(layout.view(buffer), upload(drawn, kernels.device, torch.int32))
    return _bits(buffer)
