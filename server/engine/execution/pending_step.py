"""One step on the device, from its forward pass until its tokens have been taken."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from hotzone.kernels.transfer import download, upload
from hotzone.models.decoder import Decoder
from hotzone.server.cache.transfers import Offloaded
from hotzone.server.engine.execution import sampler
from hotzone.server.engine.request import Logprob
from hotzone.server.engine.scheduling.plan import Draw, Sampled, Samples, ScheduledSequence, StepPlan, StepResult

Sample: TypeAlias = Callable[[Tensor, Sequence[Draw]], Tensor]

_SCORED_AT_ONCE = 128
"""Rows of logits, each of which is as wide as the vocabulary."""


class DeviceStep:
    """The model runner's `PendingStep`. Making one only queues work for the device, and `wait` waits for it."""

    def __init__(self, plan: StepPlan, model: Decoder, sample: Sample, offloaded: Offloaded) -> None:
        self.offloaded = offloaded
        self.tokens: Tensor | None = None
        """Those of the plan's draws, on the device."""
        self.seconds: Callable[[], float] = float
        self.seconds_per_load = 0.0
        self._plan, self._model, self._sample = plan, model, sample
        self._first_rows: dict[int, int] = {}
        """For each sequence that samples, its first row of logits."""
        self._finite: Callable[[], list[bool]] = list
        self._drawn: Callable[[], list[int]] = list

    def queue_sampling(self, hidden: Tensor) -> None:
        """`hidden` has the outputs of every span, in order."""
        self._hidden, self._finite = hidden, download(hidden.sum(dim=1).isfinite())
        wanted: list[int] = []
        end = 0
        for one in self._plan.sequences:
            end += one.span.outputs
            if one.samples:
                self._first_rows[one.id] = len(wanted)
                wanted += range(end - 1 - len(one.draft), end)
        if wanted:
            self._logits = self._model.logits(_select(hidden, wanted))
        if self._plan.draws:
            self.tokens = self._draw(self._plan.draws)
            self._drawn = download(self.tokens)

    @torch.inference_mode()
    def wait(self) -> StepResult:
        finite, not_finite, prompt_logprobs, end = self._finite(), set(), {}, 0
        for one in self._plan.sequences:
            start, end = end, end + one.span.outputs
            if not all(finite[start:end]):
                not_finite.add(one.id)
            elif one.scored:
                prompt_logprobs[one.id] = self._score(one, self._hidden[start : start + len(one.scored)])
        samples = self._samples(self._plan.draws, self._drawn())
        return StepResult(self.seconds(), samples, prompt_logprobs, frozenset(not_finite), self.seconds_per_load)

    @torch.inference_mode()
    def sample(self, draws: Sequence[Draw]) -> Samples:
        return self._samples(draws, self._draw(draws).tolist())

    def _row(self, draw: Draw) -> int:
        return self._first_rows[draw.sequence] + draw.row

    def _draw(self, draws: Sequence[Draw]) -> Tensor:
        return self._sample(_select(self._logits, [self._row(draw) for draw in draws]), draws)

    def _samples(self, draws: Sequence[Draw], tokens: list[int]) -> Samples:
        samples = {}
        for draw, token in zip(draws, tokens, strict=True):
            logprob = None
            if draw.sampling.logprobs is not None:
                (logprob,) = sampler.logprobs(self._logits[self._row(draw), None], [token], draw.sampling.logprobs)
            samples[draw.sequence, draw.row] = Sampled(token, logprob)
        return samples

    def _score(self, one: ScheduledSequence, hidden: Tensor) -> list[Logprob]:
        logprobs: list[Logprob] = []
        for part in hidden.split(_SCORED_AT_ONCE):
            tokens = one.scored[len(logprobs) : len(logprobs) + len(part)]
            logprobs += sampler.logprobs(self._model.logits(part), list(tokens), one.alternatives)
        return logprobs


def _select(rows: Tensor, wanted: list[int]) -> Tensor:
    """`wanted` is ascending."""
    if wanted[-1] - wanted[0] == len(wanted) - 1:
        return rows[wanted[0] : wanted[-1] + 1]
    return rows.index_select(0, upload(wanted, rows.device))
