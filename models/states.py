"""What a model's layers keep between steps."""

import math
from typing import NamedTuple

import torch

from hotzone.kernels.batch import BLOCK_SIZE, MAX_DECODE_TOKENS, LayerKind
from hotzone.kernels.batch_builder import Tiling
from hotzone.kernels.reference import Kernels
from hotzone.models.families.config import ModelConfig


class State(NamedTuple):
    """One unit of a kind's pool: a block of tokens' keys and values, or a snapshot of a recurrence."""

    layers: int
    shape: tuple[int, ...]
    """In each layer."""
    dtype: torch.dtype

    @property
    def size(self) -> int:
        """In bytes."""
        return self.layers * math.prod(self.shape) * self.dtype.itemsize


def states_of(config: ModelConfig, dtype: torch.dtype) -> dict[LayerKind, State]:
    states: dict[LayerKind, State] = {}
    for kind in LayerKind:
        if not (own := [layer for layer in config.layers if layer.kind is kind and layer.stores]):
            continue
        if kind is LayerKind.RECURRENT:
            states[kind] = State(len(own), (config.delta_shape.state_size,), torch.float32)
        else:
            states[kind] = State(len(own), (own[0].kv_heads, 2, BLOCK_SIZE, own[0].head_size), dtype)
    return states


def tiling_of(config: ModelConfig, kernels: Kernels) -> Tiling:
    by_kind = {layer.kind: layer for layer in config.layers}
    chunk = kernels.chunk if by_kind.pop(LayerKind.RECURRENT, None) else 0
    tiles = {kind: kernels.tile_tokens(config.heads // one.kv_heads, one.head_size) for kind, one in by_kind.items()}
    prefill, prefill_in_window = (tiles.get(kind, (0, 0))[1] for kind in (LayerKind.FULL, LayerKind.WINDOW))
    decode = min((decode for decode, _ in tiles.values()), default=MAX_DECODE_TOKENS)
    return Tiling(decode, prefill, prefill_in_window, chunk, config.window)
