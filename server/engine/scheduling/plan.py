"""What the core asks of a model runner, and what it gets back. All of it is plain data, with no tensor in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from hotzone.kernels.spans import Span
from hotzone.server.cache.transfers import Offloaded, Transfers
from hotzone.server.engine.request import Logprob, Sampling


class ScheduledSequence(NamedTuple):
    """One sequence's part in a step."""

    id: int
    span: Span
    """Its pending tokens, or some of them, and then any draft."""
    draft: Sequence[int] = ()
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
    counts: Mapping[int, int] = {}
    """How often the reply has had each token. Only penalties read this and the prompt."""


class StepPlan(NamedTuple):
    """A step, completely: first the transfers, then one forward pass over the spans, then the draws."""

    sequences: Sequence[ScheduledSequence]
    draws: Sequence[Draw]
    """Those that depend on no token of this step. The others are asked for once that token is known."""
    transfers: Transfers
    follows: bool = False
    """Whether each span is one placeholder, which stands for the token that the step before drew for it."""


class Sampled(NamedTuple):
    token: int
    logprob: Logprob | None


Samples: TypeAlias = dict[tuple[int, int], Sampled]
"""By the sequence and the row of their draws."""


class StepResult(NamedTuple):
    seconds: float
    """The device's time for the forward pass and the draws."""
    samples: Samples
    prompt_logprobs: Mapping[int, list[Logprob]]
    not_finite: frozenset[int] = frozenset()
    """The sequences whose output held an infinity or a NaN."""
    seconds_per_load: float = 0.0


class PendingStep(Protocol):
    """A step that has been launched."""

    offloaded: Offloaded

    def wait(self) -> StepResult: ...

    def sample(self, draws: Sequence[Draw]) -> Samples:
        """Make further draws from this step's logits."""


class Runner(Protocol):
    """Whatever holds the weights and the states. Any of its calls may raise, as when memory runs out."""

    def launch(self, plan: StepPlan) -> PendingStep:
        """Queue a step behind the one before."""

    def probe(self) -> None:
        """Run the smallest step that there is, and store nothing. It raises only if the device is of no more use."""

    def share_cpu(self, wanted: bool) -> None:
        """Leave one CPU core to others, or take them all again."""
