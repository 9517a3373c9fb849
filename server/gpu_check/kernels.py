"""Each kernel of a back end, beside the reference."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotzone.kernels.batch import BLOCK_SIZE, PagedBatch, Span, flatten
from hotzone.kernels.reference import Kernels, Norm

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Of the largest error, relative to the largest value."""


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    normed: bool = False


def paged_batch(kernels: Kernels, heads: Heads, spans: Sequence[Span], padding: int = 0) -> PagedBatch:
    layout, flat = flatten(spans, kernels.tiling(heads.queries // heads.kv, heads.size), padding)
    return layout.view(torch.from_numpy(flat).to(kernels.device))


def kernel_errors(kernels: Kernels, heads: Heads, sequences: Sequence[tuple[int, int]]) -> dict[str, float]:
    """Each sequence is (cached tokens, new tokens). Their blocks are scattered through a pool full of NaN."""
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

    sizes = [-(-(cached + new) // BLOCK_SIZE) for cached, new in sequences]
    free = random.Random(0).sample(range(sum(sizes)), sum(sizes))
    tables = [[free.pop() for _ in range(size)] for size in sizes]
    kv = kernels.zeros(sum(sizes), heads.kv, 2, BLOCK_SIZE, heads.size).fill_(torch.nan)
    angles = 3 * noise(max(sizes) * BLOCK_SIZE, heads.size // 2).float()
    rotations = torch.cat((angles.cos(), angles.sin()), dim=1)
    norms = (Norm(noise(heads.size), 1e-5), Norm(noise(heads.size), 1e-5)) if heads.normed else None

    def store(spans: list[Span], padding: int) -> tuple[Tensor, PagedBatch]:
        batch = paged_batch(kernels, heads, spans, padding)
        qkv = noise(len(batch.tokens), width + 2 * heads.kv * heads.size)
        return kernels.rope_and_store(qkv, rotations, norms, kv, batch), batch

    pairs = list(zip(sequences, tables, strict=True))
    if earlier := [Span([0] * cached, 0, table) for (cached, _), table in pairs if cached]:
        store(earlier, 0)
    queries, batch = store([Span([0] * new, cached, table) for (cached, new), table in pairs], 1)
    attended = kernels.attention(queries, kv, batch, heads.size**-0.5)
    return results | {"rope_and_store": queries[:rows], "attention": attended[:rows]}
