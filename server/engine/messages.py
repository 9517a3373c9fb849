"""All that crosses the engine core's edge: commands go in, and events come out. Each is plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.occupancy import Occupancy
from hotzone.server.engine.request import Output, Request, Sampling
from hotzone.server.engine.scheduling.costs import Costs


class Add(NamedTuple):
    """Start a request. Its outputs will carry `id`."""

    id: int
    request: Request
    arrived: float
    """A reading of `time.monotonic`, which all of a machine's processes share."""


class Abort(NamedTuple):
    id: int


class Clear(NamedTuple):
    """Forget one key's states. It is answered once their files are gone."""

    id: int
    api_key: str | None


class GetCachedTokens(NamedTuple):
    id: int
    tokens: Sequence[int]
    scope: Scope


class GetStats(NamedTuple):
    id: int
    api_keys: Sequence[str | None] | None


class GetHoldings(NamedTuple):
    id: int
    api_key: str | None


class ShareCpu(NamedTuple):
    """Whether the caller needs a CPU core for itself."""

    wanted: bool


class Signalled(NamedTuple):
    """The core's process got SIGTERM. The core passes this on, because its caller decides when both stop."""


class Stop(NamedTuple):
    """Drop all requests, write what belongs on disk, and end."""


type Command = Add | Abort | Clear | GetCachedTokens | GetStats | GetHoldings | ShareCpu | Signalled | Stop


class StoredCache(NamedTuple):
    """A cache directory that the core holds."""

    path: Path
    limit: int
    model: str
    """The name that this model's files and records are marked with."""


@dataclass(frozen=True)
class Ready:
    """The first event of a core that has loaded. It says what is being served."""

    pickled_tokenizer: bytes
    """Loading one from its files imports torch, and unpickling it does not."""
    family: str
    parameters: int
    device: str
    dtype: str
    vocabulary: int
    context: int
    window: int
    block_bytes: Mapping[LayerKind, int]
    end_tokens: frozenset[int]
    defaults: Sampling
    stored_cache: StoredCache | None


class StepOutputs(NamedTuple):
    outputs: list[tuple[int, Output | Exception]]
    """Each with the id of its request."""
    costs: Costs | None
    """As they have been measured so far."""


class Answer(NamedTuple):
    id: int
    value: object
    """An exception if the command failed."""


class Stopped(NamedTuple):
    """The last event. Requests that are still open will get no more."""

    error: Exception | None
    """None if the core was asked to stop."""


type Event = Ready | StepOutputs | Answer | Signalled | Stopped


@dataclass
class Counters:
    """Totals since the engine started."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    computed_tokens: int = 0
    """Every token that went through the model, whether of a prompt, generated, or after a preemption."""
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Stats:
    """The answer to `GetStats`."""

    pools: dict[str, dict[LayerKind, Occupancy]]
    """By tier, then by kind of layer."""
    running: int
    waiting: int
    preemptions: int
    counters: Counters

    @property
    def tiers(self) -> dict[str, Occupancy]:
        return {name: Occupancy.sum(kinds.values()) for name, kinds in self.pools.items()}
