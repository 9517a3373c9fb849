"""A step of the check, and what it can find."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hotzone.server.gpu_check.rig import Machine, Rig
from hotzone.server.sizes import GIB


class Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


class Figure(NamedTuple):
    """A measurement, which neither passes nor fails."""

    name: str
    value: float
    unit: str
    share: float | None = None
    share_of: str = ""
    """The limit of the card that `share` refers to."""


class Choices(NamedTuple):
    kernels: dict[str, dict[str, Any]]
    """By operation: the kernel that was chosen, and every candidate's verdict."""


type Finding = Check | Figure | Choices | Machine


class Skipped(Exception):
    """The step does not fit the card, or the time that is left."""


class Outcome(NamedTuple):
    """How a step ended. It is empty if the step ran to its end, whatever its checks found."""

    skipped: str = ""
    error: str = ""
    traceback: str = ""


class Step(NamedTuple):
    name: str
    """Steps of a kind share the part before the slash."""
    run: Callable[[Rig], Iterable[Finding]]
    is_timing: bool = False
    """Then it has the card to itself, and keeps its model loaded for the next step of its kind."""
    memory: int = GIB
    """What a check takes of the card, which decides how many run at once."""
    is_ours: bool = True
    """A peer's failure is reported, but does not fail the run."""

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]
