"""What a model hands to the operations that it is built from. Small tensors are float32 whatever its dtype."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

type Linear = Callable[[Tensor], Tensor]
type GroupedLinear = Callable[[Tensor, Tensor], Tensor]
"""Takes rows sorted by expert, and for each expert its first row and lastly the number of rows."""


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    """By its tanh approximation."""
    SIGMOID = 2


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class AttentionShape(NamedTuple):
    """The shape of an attention layer."""

    queries: int
    kv: int
    size: int
    window: int = 0

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.queries // self.kv


class Rope(NamedTuple):
    """What is done to each head between its projection and attention."""

    heads: int
    """Of queries."""
    rotations: Tensor
    """Row `p` holds position p's cosines, then its sines. They may be too few to turn the whole head."""
    distance: int
    """Between the two dimensions that turn together."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None

    @property
    def norms(self) -> tuple[Norm | None, ...]:
        return self.query_norm, self.key_norm, self.value_norm

    @property
    def eps(self) -> float:
        """The norms share it."""
        return self.query_norm.eps if self.query_norm else 0.0


class DeltaShape(NamedTuple):
    """Of a gated DeltaNet. A token's row is its queries, keys, values, output gates, write strengths and steps."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """Of the convolution over queries, keys and values."""

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.values

    @property
    def state_size(self) -> int:
        """A `[key size, value size]` matrix for each value head, then the convolution's last inputs."""
        return self.key_size * self.values + (self.taps - 1) * self.channels


class DeltaRule(NamedTuple):
    shape: DeltaShape
    convolution: Tensor
    """`[taps, channels]`."""
    rates: Tensor
    step_biases: Tensor
    """At each token, a head's state decays by `exp(-rate * softplus(step + step bias))`."""


class Adjustments(NamedTuple):
    """What grammars, penalties and biases do to each draw's logits."""

    masks: Tensor
    """int32, `[draws, words]`: a bit for each token that is allowed, lowest first."""
    starts: Tensor
    """For each draw, and lastly for the end, where its part of the three lists below begins."""
    tokens: Tensor
    """None is named twice for one draw."""
    penalties: Tensor
    """A positive logit is divided by this, and a negative one multiplied."""
    shifts: Tensor
    """This is added afterwards."""
