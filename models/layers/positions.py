"""What a token's position does to its queries and keys, as tables."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotzone.models.families.config import AttentionConfig


class Positions(NamedTuple):
    rotations: Tensor
    distance: int
    """Both are as in `Rope`."""
    query_scales: Tensor | None

    @classmethod
    def of(cls, attention: AttentionConfig, context: int, device: torch.device) -> "Positions":
        rope, places = attention.rope, torch.arange(context).float()
        if not rope:  # One pair of dimensions turns by no angle, so the kernels need no special case.
            return cls(torch.tensor([1.0, 0.0], device=device).repeat(context, 1), attention.head_size // 2, None)
        angles = torch.outer(places, torch.tensor([frequency for frequency in rope.frequencies if frequency]))
        rotations, scales = torch.cat((angles.cos(), angles.sin()), dim=1) * rope.gain, None
        if rope.query_scale_beta:
            scales = (1 + rope.query_scale_beta * (places // rope.trained_context).log1p()).to(device)
        return cls(rotations.to(device), len(rope.frequencies), scales)
