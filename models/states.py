"""What a model's layers keep between steps."""

import math
from typing import NamedTuple

import torch

from hotzone.kernels.parameters import AttentionShape, DeltaShape
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE, LayerKind
from hotzone.kernels.tiling import Tiling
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
        if isinstance(mixer := own[0].mixer, DeltaShape):
            states[kind] = State(len(own), (mixer.state_size,), torch.float32)
        else:
            states[kind] = State(len(own), (mixer.kv_heads, 2, BLOCK_SIZE, mixer.head_size), dtype)
    return states


def tiling_of(config: ModelConfig, kernels: Kernels) -> Tiling:
    sizes = {
        kind: kernels.tile_sizes(
            AttentionShape(attention.heads, attention.kv_heads, attention.head_size, attention.window)
        )
        for kind, attention in config.attention.items()
    }
    is_recurrent = any(layer.kind is LayerKind.RECURRENT for layer in config.layers)
    return Tiling(sizes.get(LayerKind.FULL), sizes.get(LayerKind.WINDOW), kernels.chunk if is_recurrent else 0)
