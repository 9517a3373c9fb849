"""The gated delta rule, one token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from hotzone.kernels.batch import NO_SLOT, Chunk, RecurrentMetadata
from hotzone.kernels.parameters import DeltaRule


def delta_rule(x: Tensor, rule: DeltaRule, states: Tensor, metadata: RecurrentMetadata) -> Tensor:
    out, chunks = x.new_zeros(len(x), rule.shape.values), [Chunk(*fields) for fields in metadata.chunks.tolist()]
    for first, count in metadata.runs.tolist():
        for chunk in chunks[first : first + count]:
            if not chunk.before:
                state = torch.zeros_like(states[0]) if chunk.source == NO_SLOT else states[chunk.source].clone()
            for row in range(chunk.first, chunk.first + chunk.tokens):
                out[row] = _step(x[row].float(), rule, state)
            if chunk.target != NO_SLOT:
                states[chunk.target] = state
    return out


def _step(row: Tensor, rule: DeltaRule, state: Tensor) -> Tensor:
    """Advances `state` in place."""
    shape, heads = rule.shape, rule.shape.value_heads
    inputs, _, strengths, steps = row.split([shape.channels, shape.values, heads, heads])
    memory = state[: shape.key_size * shape.values].view(heads, shape.key_size, shape.value_size)
    history = state[memory.numel() :].view(shape.taps - 1, shape.channels)

    recent = torch.cat((history, inputs[None]))
    history.copy_(recent[1:])
    mixed = functional.silu((recent * rule.convolution).sum(dim=0))
    both, value = mixed[: -shape.values].view(2, -1, 1, shape.key_size), mixed[-shape.values :].view(heads, 1, -1)
    both = both * torch.rsqrt(both.square().sum(dim=-1, keepdim=True) + 1e-6)
    query, key = both.repeat_interleave(heads // shape.key_heads, dim=1)

    memory *= torch.exp(-rule.rates * functional.softplus(steps + rule.step_biases))[:, None, None]
    memory += key.mT @ (strengths.sigmoid()[:, None, None] * (value - key @ memory))
    return (query @ memory).flatten() * shape.key_size**-0.5
