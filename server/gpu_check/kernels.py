"""Each kernel of a back end, beside the reference."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotzone.kernels.batch import BLOCK_SIZE, Arrangement, PagedBatch, Span
from hotzone.kernels.quantized import Coding, Quantized
from hotzone.kernels.reference import Kernels, Norm

TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Of the largest error, relative to the largest value."""


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    normed: bool = False


def paged_batch(kernels: Kernels, heads: Heads, spans: Sequence[Span], *, padded: bool = False) -> PagedBatch:
    arrangement = Arrangement(spans, kernels.tiling(heads.queries // heads.kv, heads.size))
    own = arrangement.layout
    layout = own._replace(tokens=own.tokens + padded, short_tiles=own.short_tiles + padded)
    return layout.view(torch.from_numpy(arrangement.flat(layout)).to(kernels.device))


def kernel_errors(kernels: Kernels, heads: Heads, sequences: Sequence[tuple[int, int]]) -> dict[str, float]:
    """Each sequence is (cached tokens, new tokens). Their blocks are scattered through a pool full of NaN.

    Those with the same number of cached tokens share their full blocks.
    """
    ours = _results(kernels, heads, sequences)
    expected = _results(Kernels(kernels.device, kernels.dtype), heads, sequences)
    return {
        name: ((ours[name].float() - value.float()).abs().max() / value.abs().max()).nan_to_num(torch.inf).item()
        for name, value in expected.items()
    }


def _results(kernels: Kernels, heads: Heads, sequences: Sequence[tuple[int, int]]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(kernels.device, kernels.dtype)

    rows, width = sum(new for _, new in sequences), heads.queries * heads.size
    residual = noise(rows, width).float()
    results = {
        "linear": kernels.linear(noise(width + 10, width), noise(width + 10))(noise(rows, width)),
        "add_rms_norm": kernels.add_rms_norm(noise(rows, width), residual, Norm(noise(width), 1e-5)),
        "residual": residual,
        "gated_silu": kernels.gated_silu(4 * noise(rows, 2 * width)),
    }

    for coding, top in ((Coding.INT8, 256), (Coding.INT4, 16), (Coding.FP8, 126)):
        codes, zeros = (
            torch.randint(top, (70, n), generator=generator, dtype=torch.uint8).to(kernels.device) for n in (192, 6)
        )
        if coding is Coding.FP8:
            codes, zeros = codes | (codes & 1) << 7, zeros * 0
        weight = Quantized(coding, codes, noise(70, 6).float() / 100, zeros)
        results[f"{coding.name.lower()} linear"] = kernels.quantized_linear(weight, noise(70))(noise(rows, 192))

    sizes = [-(-(cached + new) // BLOCK_SIZE) for cached, new in sequences]
    free = random.Random(0).sample(range(sum(sizes)), sum(sizes))
    tables = [[free.pop() for _ in range(size)] for size in sizes]
    for (cached, _), table in zip(sequences, tables, strict=True):
        twin = tables[[other for other, _ in sequences].index(cached)]
        table[: cached // BLOCK_SIZE] = twin[: cached // BLOCK_SIZE]
    kv = kernels.zeros(sum(sizes), heads.kv, 2, BLOCK_SIZE, heads.size).fill_(torch.nan)
    angles = 3 * noise(max(sizes) * BLOCK_SIZE, heads.size // 2).float()
    rotations = torch.cat((angles.cos(), angles.sin()), dim=1)
    norms = (Norm(noise(heads.size), 1e-5), Norm(noise(heads.size), 1e-5)) if heads.normed else None

    def store(spans: list[Span], padded: bool) -> tuple[Tensor, PagedBatch]:
        batch = paged_batch(kernels, heads, spans, padded=padded)
        qkv = noise(len(batch.tokens), width + 2 * heads.kv * heads.size)
        return kernels.rope_and_store(qkv, rotations, norms, kv, batch), batch

    pairs = list(zip(sequences, tables, strict=True))
    for (cached, _), table in pairs:
        if cached:
            store([Span([0] * cached, 0, table)], False)
    queries, batch = store([Span([0] * new, cached, table) for (cached, new), table in pairs], True)
    attended = kernels.attention(queries, kv, batch, heads.size**-0.5)
    return results | {"rope_and_store": queries[:rows], "attention": attended[:rows]}
