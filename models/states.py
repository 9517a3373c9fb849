"""What a model's layers keep between steps."""

import math
from typing import NamedTuple

import torch

from hotzone.kernels.batch_builder import Tiling
from hotzone.kernels.parameters import DeltaShape
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE, MAX_DECODE_TOKENS, LayerKind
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
    tiles = {
        kind: kernels.tile_tokens(attention.heads // attention.kv_heads, attention.head_size)
        for kind, attention in config.attention.items()
    }
    prefill = {kind: tokens for kind, (_, tokens) in tiles.items()}
    return Tiling(
        decode=min((tokens for tokens, _ in tiles.values()), default=MAX_DECODE_TOKENS),
        prefill=prefill.get(LayerKind.FULL, 0),
        prefill_in_window=prefill.get(LayerKind.WINDOW, 0),
        chunk=kernels.chunk if any(layer.kind is LayerKind.RECURRENT for layer in config.layers) else 0,
        window=config.window,
    )
