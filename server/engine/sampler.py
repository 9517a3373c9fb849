"""Choose the next token of many generations at once.

Each token is the inverse of its distribution's CDF at one number from the generation's own random
stream. So a seed gives the same text whatever else is in the batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hotzone.server.engine.generation import Generation
from hotzone.server.engine.request import Logprob, Sampling

_USUAL_NUCLEUS = 256


def sample(logits: Tensor, generations: Sequence[Generation]) -> list[int]:
    """One token for each row. `logits` is left as it is."""
    logits = _adjusted(logits, generations)
    rows = [row for row, generation in enumerate(generations) if not generation.sampling.greedy]
    if len(rows) == len(generations):
        return _draw(logits, generations).tolist()
    tokens = logits.argmax(dim=-1)
    if rows:
        tokens[rows] = _draw(logits[rows], [generations[row] for row in rows])
    return tokens.tolist()


def logprobs(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
    scores = logits.float().log_softmax(dim=-1)
    own = scores.gather(1, torch.tensor(tokens, device=scores.device)[:, None])[:, 0].tolist()
    best = scores.topk(min(alternatives, scores.shape[1]))
    return [
        Logprob(token, value, list(zip(others, values, strict=True)))
        for token, value, others, values in zip(tokens, own, best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def _adjusted(logits: Tensor, generations: Sequence[Generation]) -> Tensor:
    """A float32 copy, with biases and penalties. Both touch few tokens, so they are applied sparsely."""
    logits = logits.to(torch.float32, copy=True)
    flat, width = logits.view(-1), logits.shape[1]
    cells: list[int] = []
    shifts: list[float] = []
    repeated, factors = [], []
    for row, generation in enumerate(generations):
        sampling = generation.sampling
        if sampling.repetition_penalty != 1:
            seen = np.flatnonzero(np.bincount(generation.chain.tokens))
            repeated.append(seen + row * width)
            factors.append(np.full(len(seen), sampling.repetition_penalty, np.float32))
        cells += (row * width + token for token in sampling.logit_bias)
        shifts += sampling.logit_bias.values()
        if sampling.presence_penalty or sampling.frequency_penalty:
            cells += (row * width + token for token in generation.counts)
            shifts += (-sampling.presence_penalty - sampling.frequency_penalty * n for n in generation.counts.values())
    if repeated:
        where, factor = (torch.from_numpy(np.concatenate(parts)).to(flat.device) for parts in (repeated, factors))
        values = flat[where]
        flat[where] = torch.where(values > 0, values / factor, values * factor)
    if cells:
        flat.index_add_(0, torch.tensor(cells, device=flat.device), flat.new_tensor(shifts))
    for row, generation in enumerate(generations):
        if generation.grammar:
            bits = np.unpackbits(np.frombuffer(generation.grammar.allowed(), np.uint8), count=width, bitorder="little")
            logits[row].masked_fill_(torch.from_numpy(bits == 0).to(flat.device), -torch.inf)
    return logits


def _draw(logits: Tensor, generations: Sequence[Generation]) -> Tensor:
    samplings = [generation.sampling for generation in generations]
    settings = [(g.sampling.temperature, g.sampling.min_p, 1 - g.random.random()) for g in generations]
    temperature, min_p, quantile = logits.new_tensor(settings).split(1, dim=1)
    # The likeliest token gets a weight of exactly 1, which makes min-p a plain threshold.
    weights = logits.sub_(logits.amax(dim=-1, keepdim=True)).div_(temperature).exp_()
    if any(sampling.top_k > 0 or sampling.top_p < 1 for sampling in samplings):
        weights *= weights >= torch.maximum(min_p, _lightest_kept(weights, samplings))
    elif any(sampling.min_p for sampling in samplings):
        weights *= weights >= min_p
    cumulative = weights.cumsum_(dim=-1)
    return torch.searchsorted(cumulative, quantile * cumulative[:, -1:])[:, 0]


def _lightest_kept(weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Each row's threshold under top-k and then top-p. It sorts only as much of the vocabulary as it must."""
    width = weights.shape[1]
    limits = [sampling.top_k if 0 < sampling.top_k < width else width for sampling in samplings]
    top_k = torch.tensor(limits, device=weights.device)[:, None]
    top_p = weights.new_tensor([sampling.top_p for sampling in samplings])[:, None]
    unfiltered = (top_k == width) & (top_p == 1)
    size = min(width, max(_USUAL_NUCLEUS if limit == width else limit for limit in limits))
    while True:
        ranked = weights.topk(size).values
        cumulative = ranked.cumsum(dim=-1)
        mass = torch.where(
            top_k < width, cumulative.gather(1, top_k.clamp(max=size) - 1), weights.sum(-1, keepdim=True)
        )
        last = torch.searchsorted(cumulative, top_p * mass)
        if size == width or bool(((last < size) | unfiltered).all()):
            return ranked.gather(1, last.clamp(max=size - 1)).masked_fill(unfiltered, 0)
        size = min(width, 16 * size)
