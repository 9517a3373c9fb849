"""What work costs on this machine, fitted to the steps that the engine has really run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotzone.kernels.spans import Span

_MEMORY = 0.999  # the weight that a step keeps at each later one
_STEPS_BETWEEN_FITS = 8


class Costs(NamedTuple):
    """In seconds. A cost that the steps so far cannot show is 0."""

    step: float
    token: float
    pair: float
    """Of a new token and an earlier one that it attends to."""
    carried: float
    """For each token of context that a decoding step reads."""

    def prefill(self, context: int) -> float:
        """One token, at the end of `context`."""
        return self.token + self.pair * context

    def decode(self, contexts: Sequence[int]) -> float:
        """A step that gives each sequence one token."""
        return self.step + self.token * len(contexts) + self.carried * sum(contexts)


class CostMeter:
    """Least squares, kept as running sums."""

    def __init__(self) -> None:
        self._sums = np.zeros((len(Costs._fields), len(Costs._fields) + 1))
        self._steps = 0
        self.costs: Costs | None = None
        """None until enough steps have been timed."""

    def observe(self, spans: Sequence[Span], seconds: float) -> None:
        prefills = [span for span in spans if not span.is_decode]
        work = (
            1,
            sum(len(span.tokens) for span in spans),
            sum(len(span.tokens) * (span.start + len(span.tokens) / 2) for span in prefills),
            sum(span.start for span in spans if span.is_decode),
        )
        # Dividing by the time makes the errors relative, so that a prefill does not outweigh a thousand decodes.
        row = np.array([*work, seconds]) / seconds
        self._sums = _MEMORY * self._sums + np.outer(row[:-1], row)
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_FITS == 0:
            self.costs = self._fit()

    def _fit(self) -> Costs | None:
        sums = self._sums
        scale = np.sqrt(sums.diagonal()).clip(min=1e-9)
        fit = np.linalg.solve(sums[:, :-1] / np.outer(scale, scale) + 1e-6 * np.eye(len(scale)), sums[:, -1] / scale)
        costs = Costs(*(fit / scale).clip(min=0).tolist())
        return costs if costs.token else None
