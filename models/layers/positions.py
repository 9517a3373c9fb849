"""What a token's position does to its queries and keys, as tables."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hotzone.models.families.config import LayerConfig


class Positions(NamedTuple):
    rotations: Tensor
    distance: int
    """Both as in `Rope`."""
    query_scales: Tensor | None
    """Ministral 3 sharpens its attention as the context grows."""

    @classmethod
    def of(cls, layer: LayerConfig, context: int, device: torch.device) -> "Positions":
        rope, places = layer.rope, torch.arange(context).float()
        if not layer.rotates:  # one pair of dimensions turns by no angle, so the kernels need no special case
            return cls(torch.tensor([1.0, 0.0], device=device).repeat(context, 1), layer.head_size // 2, None)
        if rope["rope_type"] == "default":
            turned = int(layer.head_size * rope.get("partial_rotary_factor", 1))
            frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, turned, 2) / turned), 1.0
        else:
            own_type = layer.type if layer.type in layer.source.rope_parameters else None
            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](layer.source, layer_type=own_type)
        angles = torch.outer(places, frequencies[frequencies != 0])
        rotations, scales = torch.cat((angles.cos(), angles.sin()), dim=1) * gain, None
        if beta := rope.get("llama_4_scaling_beta"):
            scales = (1 + beta * (places // rope["original_max_position_embeddings"]).log1p()).to(device)
        return cls(rotations.to(device), len(frequencies), scales)
