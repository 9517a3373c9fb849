"""Plain torch: the specification of each operation, and the path for devices that have no kernels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from hotzone.kernels.batch import BLOCK_SIZE, NO_SLOT, SHORT_SPAN, PagedBatch, Tiling
from hotzone.kernels.quantized import Quantized

Linear: TypeAlias = Callable[[Tensor], Tensor]


class Norm(NamedTuple):
    weight: Tensor
    eps: float


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)


class Kernels:
    """The operations that models are built from. Other back ends override those that they do faster.

    A layer's `kv` is `[blocks, kv heads, 2, BLOCK_SIZE, head size]`. How the last three axes are
    ordered inside is the back end's own affair: only `rope_and_store` and `attention` look there.
    """

    capturable = False
    """Whether a forward pass never waits for the device, so that a graph can record it."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def tiling(self, group: int, head_size: int) -> Tiling:
        """How many tokens `attention` takes in a tile, when `group` query heads share a KV head."""
        return Tiling(short=SHORT_SPAN, long=512)

    def zeros(self, *shape: int) -> Tensor:
        """Memory for something large that stays, such as the KV pool."""
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def erase_after(self, blocks: Tensor, tokens: int) -> None:
        """Zero the states of all but the first `tokens` tokens."""
        blocks[..., tokens:, :] = 0

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """`x @ weight.T + bias`, with the weight laid out once for this device."""
        return partial(functional.linear, weight=weight, bias=bias)

    def quantized_linear(self, weight: Quantized, bias: Tensor | None = None) -> Linear:
        """The same, for a weight that stays quantised in memory."""
        return lambda x: functional.linear(x, weight.values().to(x.dtype), bias)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """Add `x` to the float32 `residual` in place, and return the sum normalised."""
        return rms_norm(residual.add_(x), norm).to(x.dtype)

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.float().chunk(2, dim=-1)
        return (functional.silu(gate) * up).to(gate_and_up.dtype)

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: tuple[Norm, Norm] | None, kv: Tensor, batch: PagedBatch
    ) -> Tensor:
        """Rotate queries and keys, store keys and values, and return the queries as `[tokens, heads, head size]`.

        Row `p` of the float32 `rotations` holds position p's cosines, then its sines. `norms` are
        applied to each query and key head first.
        """
        kv_heads, head_size = kv.shape[1], kv.shape[-1]
        heads = qkv.unflatten(1, (-1, head_size))
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor, norm: Norm | None) -> Tensor:
            low, high = (rms_norm(x, norm) if norm else x.float()).chunk(2, dim=-1)
            return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(qkv.dtype)

        query_norm, key_norm = norms or (None, None)
        real = batch.slots != NO_SLOT
        slots = batch.slots[real]
        kv[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = torch.stack((rotate(keys, key_norm), values), dim=2)[real]
        return rotate(queries, query_norm)

    def attention(self, queries: Tensor, kv: Tensor, batch: PagedBatch, scale: float) -> Tensor:
        """Causal attention of each token over its own sequence, as `[tokens, heads * head size]`."""
        out = torch.empty_like(queries)
        for first, count, table, _, _ in batch.tiles[batch.layout.shared_tiles :].tolist():
            if not count:
                continue
            rows = slice(first, first + count)
            length = int(batch.positions[rows][-1]) + 1
            blocks = batch.blocks[table : table + -(-length // BLOCK_SIZE)]
            keys, values = kv[blocks].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length].float()
            visible = torch.arange(length, device=kv.device) <= batch.positions[rows, None]
            out[rows] = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1).float(), keys, values, visible, scale=scale, enable_gqa=True
            ).transpose(0, 1)
        return out.flatten(1)
