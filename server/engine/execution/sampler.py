"""Turns draws into the tensors that the sampling kernels read, and reports log-probabilities."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotzone.kernels.batch import DRAW_FIELDS
from hotzone.kernels.parameters import Adjustments
from hotzone.kernels.reference import Kernels
from hotzone.kernels.transfer import download, upload_together
from hotzone.server.engine.request import Logprob
from hotzone.server.engine.scheduling.plan import Draw


def sample(kernels: Kernels, drawn: Tensor, logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> None:
    """Write the token of each draw to its row of `drawn`. On a GPU this is one copy and one kernel."""
    width = logits.shape[1]
    arrays = [] if all(draw.is_plain for draw in draws) else _adjustments(draws, width)
    own, *adjustments = upload_together([settings(rows, draws, width), *arrays], logits.device)
    kernels.sample(drawn, logits, own, Adjustments(*adjustments) if adjustments else None)


def settings(rows: Sequence[int], draws: Sequence[Draw | None], width: int) -> NDArray[np.float32]:
    """A row without a draw gives its likeliest token, which shows whether its logits are numbers."""
    table = np.zeros((len(rows), DRAW_FIELDS), np.float32)
    table[:, 0] = rows
    for fields, draw in zip(table, draws, strict=True):
        if draw and not (sampling := draw.sampling).greedy:
            top_k = sampling.top_k if 0 < sampling.top_k < width else 0
            fields[1:] = sampling.temperature, top_k, sampling.top_p, sampling.min_p, draw.quantile
    return table


def _adjustments(draws: Sequence[Draw], width: int) -> list[NDArray[np.int32] | NDArray[np.float32]]:
    masks = np.full((len(draws), -(-width // 32)), -1, np.int32)
    for own, draw in zip(masks, draws, strict=True):
        if draw.mask:
            own[:] = np.frombuffer(draw.mask, np.int32, len(own))
    tokens, penalties, shifts = zip(*map(_changes, draws), strict=True)
    starts = np.array([0, *accumulate(map(len, tokens))], np.int32)
    return [masks, starts, *map(np.concatenate, (tokens, penalties, shifts))]


def _changes(draw: Draw) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
    """The tokens that biases and penalties touch, each with its repetition penalty and its shift."""
    sampling = draw.sampling
    biased, counted = (np.fromiter(own, np.int32) for own in (sampling.logit_bias, draw.counts))
    seen = np.concatenate([draw.prompt_tokens, counted])
    tokens, places = np.unique(np.concatenate([biased, seen]), return_inverse=True)
    penalties, shifts = np.ones(len(tokens), np.float32), np.zeros(len(tokens), np.float32)
    shifts[places[: len(biased)]] = list(sampling.logit_bias.values())
    penalties[places[len(biased) :]] = sampling.repetition_penalty
    counts = np.fromiter(draw.counts.values(), np.float32)
    shifts[places[len(places) - len(counts) :]] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return tokens, penalties, shifts


def logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> Callable[[], list[Logprob]]:
    """Queues the work, for one token in each row. The function returned waits for it."""
    scores, tokens = logits.log_softmax(dim=-1, dtype=torch.float32), tokens.long().clamp(min=0)
    best = scores.topk(min(alternatives, scores.shape[1]))
    columns = [download(one) for one in (tokens, scores.gather(1, tokens[:, None])[:, 0], best.indices, best.values)]
    return lambda: [
        Logprob(token, value, list(zip(others, values, strict=True)))
        for token, value, others, values in zip(*(column() for column in columns), strict=True)
    ]
