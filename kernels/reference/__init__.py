"""Plain torch: the specification of each operation, and the path for devices that have no kernels."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from hotzone.kernels.batch import NO_SLOT, AttentionMetadata, Batch, RecurrentMetadata
from hotzone.kernels.parameters import (
    Activation,
    Adjustments,
    AttentionShape,
    DeltaRule,
    GroupedLinear,
    Linear,
    Norm,
    Rope,
)
from hotzone.kernels.quantized import Matrix, Quantized
from hotzone.kernels.reference import delta, follow, sampling
from hotzone.kernels.spans import BLOCK_SIZE, MAX_DECODE_TOKENS
from hotzone.kernels.tiling import TileSize, TileSizes

_ACTIVATIONS: dict[Activation, Linear] = {
    Activation.SILU: functional.silu,
    Activation.GELU: partial(functional.gelu, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
}


def _normalised(x: Tensor, norm: Norm | None) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps) if norm else x.float()


class Kernels:
    """The operations that models are built from. Other back ends override those that they do faster.

    A layer's `kv` is `[blocks, kv heads, 2, BLOCK_SIZE, head size]`. How the last three axes are
    ordered inside is the back end's own affair: only `rope_and_store` and `attention` look there.
    """

    stored_name = "Kernels"
    """Names this back end's order of states in a cache directory, so it must never change."""
    capturable = False
    """Whether a forward pass never waits for the device, so that a graph can record it."""
    chunk = 64
    """The most tokens that `delta_rule` takes in a chunk."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def share_cpu(self, wanted: bool) -> None:
        """Leave one CPU core to other work, or take them all again. Only a back end that needs them all cares."""

    def tile_sizes(self, heads: AttentionShape) -> TileSizes:
        """How `attention` wants its work cut up. A model asks before it runs one of this shape."""
        return TileSizes(TileSize(512), TileSize(MAX_DECODE_TOKENS), TileSize(512), heads.window)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Memory for something large that stays, such as the KV pool."""
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def erase_after(self, blocks: Tensor, tokens: int) -> None:
        """Zero the keys and values of all but the first `tokens` tokens."""
        blocks[..., tokens:, :] = 0

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """`x @ weight.T + bias`, with the weight laid out once for this device. A quantised one stays so."""
        if isinstance(weight, Tensor):
            return self._plain_linear(weight, bias)
        matmul, order = self._quantized_linear(weight._replace(order=None), bias), weight.order
        return matmul if order is None else lambda x: matmul(x.index_select(1, order))

    def _plain_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return partial(functional.linear, weight=weight, bias=bias)

    def _quantized_linear(self, weight: Quantized, bias: Tensor | None) -> Linear:
        return lambda x: functional.linear(x, weight.values().to(x.dtype), bias)

    def tied(self, weight: Tensor) -> tuple[Linear, Linear]:
        """The lookup of a weight's rows and the product with it, from one copy of it if that can be."""
        return partial(weight.index_select, 0), self.linear(weight)

    def grouped_linear(self, weights: Sequence[Matrix]) -> GroupedLinear:
        """Each expert's rows times that expert's weight."""
        matmuls = [self.linear(weight) for weight in weights]

        def apply(x: Tensor, starts: Tensor) -> Tensor:
            parts = zip(matmuls, pairwise(starts.tolist()), strict=True)
            return torch.cat([matmul(x[start:stop]) for matmul, (start, stop) in parts if start < stop])

        return apply

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """With a float32 `residual`, `x` is first added to it in place, and the sum is what is normalised."""
        return _normalised(x if residual is None else residual.add_(x), norm).to(x.dtype)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        """`activation(gates) * x`. Either may be some columns of a wider tensor."""
        return (_ACTIVATIONS[activation](gates.float()) * x).to(x.dtype)

    def rope_and_store(self, qkv: Tensor, rope: Rope, kv: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Rotate queries and keys, store keys and values, and return the queries as `[tokens, heads, head size]`.

        `qkv` may be some columns of a wider tensor. In a layer that reads another's `kv`, it is queries alone.
        """
        heads = qkv.unflatten(1, (-1, kv.shape[-1]))
        cos, sin = rope.rotations[metadata.positions, None].chunk(2, dim=-1)

        def rotated(x: Tensor, norm: Norm | None) -> Tensor:
            x = _normalised(x, norm).clone()
            low, high = (x.narrow(-1, start, cos.shape[-1]) for start in (0, rope.distance))
            low[:], high[:] = low * cos - high * sin, high * cos + low * sin
            return x

        if heads.shape[1] > rope.heads:
            keys, values = heads[:, rope.heads :].chunk(2, dim=1)
            both = torch.stack((rotated(keys, rope.key_norm), _normalised(values, rope.value_norm)), dim=2)
            real = metadata.slots != NO_SLOT
            slots = metadata.slots[real]
            kv[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = both[real].to(kv.dtype)
        return rotated(heads[:, : rope.heads], rope.query_norm).to(qkv.dtype)

    def attention(
        self, queries: Tensor, kv: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0
    ) -> Tensor:
        """Of each token over its own sequence, or the last `window` tokens of it, as `[tokens, heads * head size]`."""
        out = torch.empty_like(queries)
        for first, count, table, _, earlier_stop, _ in metadata.tiles.tolist():
            if earlier_stop or not count:  # The tile that holds a token's own key does the work of all its others.
                continue
            rows = slice(first, first + count)
            own = metadata.positions[rows, None]
            stop = int(own[-1]) + 1
            places = torch.arange(max(0, int(own[0]) + 1 - (window or stop)), stop, device=kv.device)
            states = kv[metadata.blocks[table + places // BLOCK_SIZE], :, :, places % BLOCK_SIZE]
            keys, values = states.permute(2, 1, 0, 3).float()
            visible = (places <= own) & (places > own - (window or stop))
            out[rows] = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1).float(), keys, values, visible, scale=scale, enable_gqa=True
            ).transpose(0, 1)
        return out.flatten(1)

    def delta_rule(self, x: Tensor, rule: DeltaRule, states: Tensor, metadata: RecurrentMetadata) -> Tensor:
        """A gated DeltaNet's convolution and recurrence, as `[tokens, value heads * value size]`.

        `states` is float32, `[slots, state size]`. No slot is both read and written in one step.
        """
        return delta.delta_rule(x, rule, states, metadata)

    def sample(self, drawn: Tensor, logits: Tensor, draws: Tensor, adjustments: Adjustments | None = None) -> None:
        """Write each draw's token to its row of `drawn`, or NOT_FINITE. `logits` is left as it is."""
        sampling.sample(drawn, logits, draws, adjustments)

    def follow(self, batch: Batch, drawn: Tensor) -> None:
        """Fill in each span that has a `Continuation`, from the tokens that the step before drew."""
        follow.follow(batch, drawn)
