"""What the core asks of a model runner, and what it gets back. All of it is plain data, with no tensor in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hotzone.kernels.spans import Span
from hotzone.server.cache.transfers import Offloaded, Transfers
from hotzone.server.engine.request import Logprob, Sampling

NO_TOKENS: NDArray[np.int32] = np.empty(0, np.int32)


class StepLimits(NamedTuple):
    """The most that one step holds."""

    tokens: int
    sequences: int
    draws: int
    """Each sequence has one, and one more for each token of its draft."""


class ScheduledSequence(NamedTuple):
    """One sequence's part in a step."""

    id: int
    span: Span
    """Its pending tokens, or some of them, and then any draft."""
    draft: Sequence[int] = ()
    """In a span that follows a running step, it is placeholders until that step's tokens are known."""
    samples: bool = True
    """False in a chunk that does not reach the end of its prompt."""
    scored: Sequence[int] = ()
    """Tokens of the prompt whose log-probabilities are wanted. The span's first outputs predict them."""
    alternatives: int = 0
    """How many of the likeliest other tokens to report with each of those."""


class Draw(NamedTuple):
    """All that is needed to sample one token."""

    sequence: int
    row: int
    """0 for the logits of the sequence's last pending token, and n for those of its nth drafted one."""
    place: int
    """The token's place in its reply."""
    sampling: Sampling
    quantile: float
    """Its random number, in (0, 1]."""
    mask: bytes = b""
    """If there is a grammar, a bit for each token that it allows, lowest first."""
    prompt: Sequence[int] = ()
    prompt_tokens: NDArray[np.int32] = NO_TOKENS
    """If there is a repetition penalty, the tokens that the prompt has."""
    counts: Mapping[int, int] = {}
    """If there is any penalty, how often the reply has had each token."""

    @property
    def is_plain(self) -> bool:
        """Whether it is made from the logits as they are."""
        return not (self.mask or self.counts or len(self.prompt_tokens) or self.sampling.logit_bias)


class StepPlan(NamedTuple):
    """A step, completely: first the transfers, then one forward pass over the spans, then the draws."""

    sequences: Sequence[ScheduledSequence]
    draws: Sequence[Draw]
    """The plain ones that are known already. The others are worked out while the device runs the step."""
    transfers: Transfers


class Sampled(NamedTuple):
    token: int
    logprob: Logprob | None


type Samples = dict[tuple[int, int], Sampled]
"""By the sequence and the row of their draws."""


class StepResult(NamedTuple):
    seconds: float
    """The device's time for the forward pass and the head."""
    samples: Samples
    prompt_logprobs: Mapping[int, list[Logprob]]
    not_finite: frozenset[int] = frozenset()
    """The sequences whose output held an infinity or a NaN."""
    seconds_per_load: float = 0.0


class PendingStep(Protocol):
    """A step that has been launched."""

    offloaded: Offloaded

    def finish(self, draws: Sequence[Draw]) -> None:
        """Queue the draws that the plan lacked. It is called once, before `wait` and before the next launch."""

    def wait(self) -> StepResult: ...

    def sample(self, draws: Sequence[Draw]) -> Samples:
        """Make further draws from this step's logits, if no later step has been launched."""


class Runner(Protocol):
    """Whatever holds the weights and the states. Any of its calls may raise, as when memory runs out."""

    def launch(self, plan: StepPlan) -> PendingStep:
        """Queue a step behind the one before."""

    def probe(self) -> None:
        """Run the smallest step that there is, and store nothing. It raises only if the device is of no more use."""

    def share_cpu(self, wanted: bool) -> None:
        """Leave one CPU core to others, or take them all again."""
