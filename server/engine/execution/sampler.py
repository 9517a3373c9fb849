"""Choose the next token of many sequences at once.

Each token is the inverse of its distribution's CDF at one number from the sequence's own random
stream. So the same seed and logits give the same token, whatever else is in the batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hotzone.kernels.transfer import upload
from hotzone.server.engine.request import Logprob, Sampling
from hotzone.server.engine.scheduling.plan import Draw

_USUAL_NUCLEUS = 256


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """One token for each row. `logits` is left as it is, and on a GPU nothing here waits."""
    logits = _adjusted(logits, draws)
    rows = [row for row, draw in enumerate(draws) if not draw.sampling.greedy]
    if len(rows) == len(draws):
        return _invert(logits, draws)
    # numpy's is several times faster than torch's on a CPU.
    tokens = torch.from_numpy(logits.numpy().argmax(axis=-1)) if logits.is_cpu else logits.argmax(dim=-1)
    if rows:
        random = upload(rows, logits.device)
        tokens.index_copy_(0, random, _invert(logits.index_select(0, random), [draws[row] for row in rows]))
    return tokens


def logprobs(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
    scores = logits.float().log_softmax(dim=-1)
    own = scores.gather(1, torch.tensor(tokens, device=scores.device)[:, None])[:, 0].tolist()
    best = scores.topk(min(alternatives, scores.shape[1]))
    return [
        Logprob(token, value, list(zip(others, values, strict=True)))
        for token, value, others, values in zip(tokens, own, best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def _adjusted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A float32 copy, with biases and penalties. Both touch few tokens, so they are applied sparsely."""
    logits = logits.to(torch.float32, copy=True)
    flat, width = logits.view(-1), logits.shape[1]
    cells: list[int] = []
    shifts: list[float] = []
    repeated, factors = [], []
    for row, draw in enumerate(draws):
        sampling = draw.sampling
        if sampling.repetition_penalty != 1:
            seen = np.flatnonzero(np.bincount(np.append(draw.prompt, np.fromiter(draw.counts, np.int64))))
            repeated.append(seen + row * width)
            factors.append(np.full(len(seen), sampling.repetition_penalty, np.float32))
        cells += (row * width + token for token in sampling.logit_bias)
        shifts += sampling.logit_bias.values()
        if sampling.presence_penalty or sampling.frequency_penalty:
            cells += (row * width + token for token in draw.counts)
            shifts += (-sampling.presence_penalty - sampling.frequency_penalty * n for n in draw.counts.values())
    if repeated:
        where, factor = (upload(np.concatenate(parts), flat.device) for parts in (repeated, factors))
        values = flat[where]
        flat[where] = torch.where(values > 0, values / factor, values * factor)
    if cells:
        flat.index_add_(0, upload(cells, flat.device), upload(shifts, flat.device, flat.dtype))
    for row, draw in enumerate(draws):
        if draw.mask:
            bits = np.unpackbits(np.frombuffer(draw.mask, np.uint8), count=width, bitorder="little")
            logits[row].masked_fill_(upload(bits == 0, flat.device), -torch.inf)
    return logits


def _invert(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    samplings = [draw.sampling for draw in draws]
    settings = [(draw.sampling.temperature, draw.sampling.min_p, draw.quantile) for draw in draws]
    temperature, min_p, quantile = upload(settings, logits.device, logits.dtype).split(1, dim=1)
    # The likeliest token gets a weight of exactly 1, which makes min-p a plain threshold.
    weights = logits.sub_(logits.amax(dim=-1, keepdim=True)).div_(temperature).exp_()
    if any(sampling.top_k > 0 or sampling.top_p < 1 for sampling in samplings):
        weights *= weights >= torch.maximum(min_p, _lightest_kept(weights, samplings))
    elif any(sampling.min_p for sampling in samplings):
        weights *= weights >= min_p
    cumulative = weights.cumsum_(dim=-1)
    # A row of NaN would give an index past the end.
    return torch.searchsorted(cumulative, quantile * cumulative[:, -1:])[:, 0].clamp_(max=weights.shape[1] - 1)


def _lightest_kept(weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Each row's threshold under top-k and then top-p. It sorts only as much of the vocabulary as it must."""
    width = weights.shape[1]
    limits = [sampling.top_k if 0 < sampling.top_k < width else width for sampling in samplings]
    top_k = upload(limits, weights.device)[:, None]
    top_p = upload([sampling.top_p for sampling in samplings], weights.device, weights.dtype)[:, None]
    unfiltered = (top_k == width) & (top_p == 1)
    # A GPU sorts it all, sooner than stop to see whether a part was enough.
    first_try = _USUAL_NUCLEUS if weights.is_cpu else width
    size = min(width, max(first_try if limit == width else limit for limit in limits))
    while True:
        ranked = weights.topk(size).values
        cumulative = ranked.cumsum(dim=-1)
        mass = torch.where(
            top_k < width, cumulative.gather(1, top_k.clamp(max=size) - 1), weights.sum(-1, keepdim=True)
        )
        last = torch.searchsorted(cumulative, top_p * mass)
        if size >= max(limits) or bool(((last < size) | unfiltered).all()):
            return ranked.gather(1, last.clamp(max=size - 1)).masked_fill(unfiltered, 0)
        size = min(width, 16 * size)
