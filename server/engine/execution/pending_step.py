"""One step on the device, from its forward pass until its tokens have been taken."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hotzone.kernels.batch import NOT_FINITE
from hotzone.kernels.transfer import download, upload
from hotzone.models.decoder import Decoder
from hotzone.server.cache.transfers import Offloaded
from hotzone.server.engine.execution import sampler
from hotzone.server.engine.request import Logprob
from hotzone.server.engine.scheduling.plan import Draw, Sampled, Samples, ScheduledSequence, StepPlan, StepResult

type Sample = Callable[[Tensor, Tensor, Sequence[int], Sequence[Draw]], None]
"""As `sampler.sample`, less the kernels."""

LOGPROB_ROWS = 16
"""How many rows of logits, each as wide as the vocabulary, are turned into log-probabilities at once."""
_SCORED_AT_ONCE = 4 * LOGPROB_ROWS


class DeviceStep:
    """The model runner's `PendingStep`. Only `wait` and `sample` wait for the device."""

    def __init__(self, plan: StepPlan, model: Decoder, sample: Sample, drawn: Tensor, offloaded: Offloaded) -> None:
        """`drawn` takes a token for each row of logits. The next step reads it, and then writes over it."""
        self.offloaded = offloaded
        self.seconds: Callable[[], float] = float
        self.seconds_per_load = 0.0
        self._plan, self._model, self._sample, self._drawn = plan, model, sample, drawn
        self._outputs = output_rows(plan)
        self._first_rows: dict[int, int] = {}
        """For each sequence that samples, its first row of logits."""
        self._logits = drawn[:0]
        self._unsampled: Sequence[Draw] = ()
        self._finite: Callable[[], list[bool]] | None = None
        self._tokens: Callable[[], list[int]] = list
        self._samples: Callable[[list[int]], Samples] = lambda tokens: {}

    def take_logits(self, hidden: Tensor, logits: Tensor, *, is_sampled: bool) -> None:
        """After a graph, which makes logits of every output. `is_sampled` says if it made the plan's draws too."""
        self._hidden, self._logits, self._unsampled = hidden, logits, () if is_sampled else self._plan.draws
        self._first_rows = {one.id: first_draw(one, rows) for one, rows in self._outputs}

    def make_logits(self, hidden: Tensor) -> None:
        """Without a graph, only the outputs that are sampled pass the head."""
        self._hidden, self._unsampled = hidden, self._plan.draws
        self._finite = download(hidden.sum(dim=1).isfinite())
        wanted: list[int] = []
        for one, rows in self._outputs:
            if one.samples:
                self._first_rows[one.id] = len(wanted)
                wanted += range(first_draw(one, rows), rows.stop)
        if wanted:
            self._logits = self._model.logits(_select(hidden, wanted))

    @torch.inference_mode()
    def finish(self, draws: Sequence[Draw]) -> None:
        self._draw([*self._unsampled, *draws])
        self._samples = self._queue_logprobs([*self._plan.draws, *draws])

    @torch.inference_mode()
    def wait(self) -> StepResult:
        tokens, not_finite, prompt_logprobs = self._tokens(), set(), {}
        finite = self._finite() if self._finite else [token != NOT_FINITE for token in tokens]
        for one, rows in self._outputs:
            if not all(finite[rows.start : rows.stop]):
                not_finite.add(one.id)
            elif one.scored:
                prompt_logprobs[one.id] = self._score(one, self._hidden[rows.start : rows.start + len(one.scored)])
        samples = self._samples(tokens)
        return StepResult(self.seconds(), samples, prompt_logprobs, frozenset(not_finite), self.seconds_per_load)

    @torch.inference_mode()
    def sample(self, draws: Sequence[Draw]) -> Samples:
        self._draw(draws)
        return self._queue_logprobs(draws)(self._tokens())

    def _row(self, draw: Draw) -> int:
        return self._first_rows[draw.sequence] + draw.row

    def _draw(self, draws: Sequence[Draw]) -> None:
        if draws:
            self._sample(self._drawn, self._logits, list(map(self._row, draws)), draws)
        if len(self._logits):
            self._tokens = download(self._drawn[: len(self._logits)])

    def _queue_logprobs(self, draws: Sequence[Draw]) -> Callable[[list[int]], Samples]:
        """They cannot be left until they are asked for, because the next step writes over the logits."""
        asking = [draw for draw in draws if draw.sampling.logprobs is not None]
        most, parts = max((draw.sampling.logprobs or 0 for draw in asking), default=0), []
        for start in range(0, len(asking), LOGPROB_ROWS):
            rows = upload([self._row(draw) for draw in asking[start : start + LOGPROB_ROWS]], self._logits.device)
            parts.append(sampler.logprobs(self._logits.index_select(0, rows), self._drawn.index_select(0, rows), most))
        keys = [((draw.sequence, draw.row), self._row(draw), draw.sampling.logprobs) for draw in draws]

        def samples(tokens: list[int]) -> Samples:
            logprobs = (logprob for part in parts for logprob in part())
            return {
                key: Sampled(tokens[row], None if wanted is None else _with_fewer(next(logprobs), wanted))
                for key, row, wanted in keys
            }

        return samples

    def _score(self, one: ScheduledSequence, hidden: Tensor) -> list[Logprob]:
        logprobs: list[Logprob] = []
        tokens = upload(list(one.scored), hidden.device)
        for rows, own in zip(hidden.split(_SCORED_AT_ONCE), tokens.split(_SCORED_AT_ONCE), strict=True):
            for part in zip(self._model.logits(rows).split(LOGPROB_ROWS), own.split(LOGPROB_ROWS), strict=True):
                logprobs += sampler.logprobs(*part, one.alternatives)()
        return logprobs


def output_rows(plan: StepPlan) -> list[tuple[ScheduledSequence, range]]:
    placed, end = [], 0
    for one in plan.sequences:
        placed.append((one, range(end, end := end + one.span.outputs)))
    return placed


def first_draw(one: ScheduledSequence, rows: range) -> int:
    """The output of the sequence's last pending token."""
    return rows.stop - 1 - len(one.draft)


def _with_fewer(logprob: Logprob, alternatives: int) -> Logprob:
    return logprob._replace(alternatives=logprob.alternatives[:alternatives])


def _select(rows: Tensor, wanted: list[int]) -> Tensor:
    """`wanted` is ascending."""
    if wanted[-1] - wanted[0] == len(wanted) - 1:
        return rows[wanted[0] : wanted[-1] + 1]
    return rows.index_select(0, upload(wanted, rows.device))
