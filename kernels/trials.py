"""Each kernel of a back end, beside the reference."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from hotzone.kernels.batch import AttentionMetadata
from hotzone.kernels.batch_builder import BatchBuilder, Tiling
from hotzone.kernels.parameters import Activation, DeltaRule, DeltaShape, Norm, Rope
from hotzone.kernels.quantized import Coding, Matrix, Quantized
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE, LayerKind, Span, blocks_for

TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Of the largest error, relative to the largest value."""

_ROWS = 3

Result: TypeAlias = Tensor | dict[str, Tensor]
"""All that an operation returns or changes."""
Shape = TypeVar("Shape")
Sequences = Sequence[tuple[int, int]]
"""Each is (cached tokens, new tokens)."""


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    normed: bool = False
    """Then only half of each head is rotated, too."""
    window: int = 0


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


def errors(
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
    kernels: Kernels, heads: Heads, spans: Sequence[Span], *, padded: bool = False
) -> AttentionMetadata:
    decode, prefill = kernels.tile_tokens(heads.queries // heads.kv, heads.size)
    if heads.window:
        spans = [span._replace(block_table=(), window_block_table=span.block_table) for span in spans]
    tiling = Tiling(decode, prefill_in_window=prefill, window=heads.window) if heads.window else Tiling(decode, prefill)
    builder = BatchBuilder(spans, tiling)
    own = builder.layout
    layout = own._replace(tokens=own.tokens + padded, decode_tiles=own.decode_tiles + padded)
    return builder.batch(kernels.device, layout).attention[LayerKind.WINDOW if heads.window else LayerKind.FULL]


def attention(kernels: Kernels, heads: Heads, sequences: Sequences) -> dict[str, Tensor]:
    """Blocks are scattered through a pool full of NaN. Sequences with as many cached tokens share their full blocks."""
    noise, rows, width = _Noise(kernels), sum(new for _, new in sequences), heads.queries * heads.size
    sizes = [blocks_for(cached + new) for cached, new in sequences]
    free = random.Random(0).sample(range(sum(sizes)), sum(sizes))
    tables = [[free.pop() for _ in range(size)] for size in sizes]
    for (cached, _), table in zip(sequences, tables, strict=True):
        twin = tables[[other for other, _ in sequences].index(cached)]
        table[: cached // BLOCK_SIZE] = twin[: cached // BLOCK_SIZE]
    kv = kernels.zeros(sum(sizes), heads.kv, 2, BLOCK_SIZE, heads.size).fill_(torch.nan)
    angles = 3 * noise(max(sizes) * BLOCK_SIZE, heads.size // (4 if heads.normed else 2)).float()
    norms = [noise.norm(heads.size) for _ in range(3 * heads.normed)]
    rope = Rope(heads.queries, torch.cat((angles.cos(), angles.sin()), dim=1), heads.size // 2, *norms)

    def store(spans: list[Span], padded: bool) -> tuple[Tensor, AttentionMetadata]:
        metadata = attention_metadata(kernels, heads, spans, padded=padded)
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
    metadata = attention_metadata(kernels, Heads(shape.heads, shape.kv_heads, shape.size), [span], padded=True)
    kv, qkv = noise(3, shape.kv_heads, 2, BLOCK_SIZE, shape.size), noise(len(metadata.slots), shape.stride)
    return {"queries": kernels.rope_and_store(qkv[:, : shape.width], rope, kv, metadata), "kv": kv}


def delta_rule(kernels: Kernels, shape: DeltaShape) -> Result:
    """A decode span and a prefill one, which have kernels of their own."""
    return recurrence(kernels, shape, [(5, 2), (5, 35)])
