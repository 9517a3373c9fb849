"""Chooses the next token of many sequences at once.

Each token is the inverse of its distribution's CDF at one number from the sequence's own random
stream. So the same seed and logits give the same token, whatever else is in the batch.
"""

import numpy as np
import torch
from torch import Tensor

from hotzone.kernels.batch import NOT_FINITE
from hotzone.kernels.parameters import Adjustments

_USUAL_NUCLEUS = 256
_MASKED = np.array([-np.inf, 0], np.float32)


def sample(drawn: Tensor, logits: Tensor, draws: Tensor, adjustments: Adjustments | None) -> None:
    """A temperature of 0 takes the likeliest token, and a top-k of 0 keeps them all."""
    rows = draws[:, 0].long()
    logits = logits.index_select(0, rows).float()
    if adjustments:
        _adjust(logits, adjustments)
    # numpy's is several times faster than torch's on a CPU.
    tokens = torch.from_numpy(logits.numpy().argmax(axis=-1)) if logits.is_cpu else logits.argmax(dim=-1)
    peaks = logits.gather(1, tokens[:, None])
    if len(random := draws[:, 1].nonzero()[:, 0]):
        tokens[random] = _invert(logits.sub_(peaks).index_select(0, random), draws[random])
    drawn[rows] = tokens.where(peaks[:, 0].isfinite(), NOT_FINITE).int()


def _adjust(logits: Tensor, adjustments: Adjustments) -> None:
    masks, starts, tokens, penalties, shifts = adjustments
    cells = torch.repeat_interleave(starts.diff()), tokens
    values = logits[cells]
    logits[cells] = torch.where(values > 0, values / penalties, values * penalties) + shifts
    allowed = np.unpackbits(masks.cpu().numpy().view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
    # Unlike filling in, adding lets a NaN show through.
    logits += torch.from_numpy(_MASKED[allowed]).to(logits.device)


def _invert(logits: Tensor, draws: Tensor) -> Tensor:
    """The largest of each row's logits is 0. So its weight is exactly 1, which makes min-p a plain threshold."""
    _, temperature, top_k, top_p, min_p, quantile = draws.split(1, dim=1)
    weights = logits.div_(temperature).exp_()
    if top_k.any() or top_p.lt(1).any():
        weights *= weights >= torch.maximum(min_p, _lightest_kept(weights, top_k.long(), top_p))
    elif min_p.any():
        weights *= weights >= min_p
    cumulative = weights.cumsum_(dim=-1)
    return torch.searchsorted(cumulative, quantile * cumulative[:, -1:])[:, 0]


def _lightest_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's threshold under top-k and then top-p. It sorts only as much of the vocabulary as it must."""
    width = weights.shape[1]
    size = min(width, int(top_k.where(top_k > 0, _USUAL_NUCLEUS).max()))
    unfiltered = (top_k == 0) & (top_p == 1)
    while True:
        ranked = weights.topk(size).values
        cumulative = ranked.cumsum(dim=-1)
        mass = torch.where(top_k > 0, cumulative.gather(1, (top_k - 1).clamp(min=0)), weights.sum(-1, keepdim=True))
        last = torch.searchsorted(cumulative, top_p * mass)
        if size == width or bool(((last < size) | unfiltered).all()):
            return ranked.gather(1, last.clamp(max=size - 1)).masked_fill(unfiltered, 0)
        size = min(width, 16 * size)
