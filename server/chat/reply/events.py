"""What a chat turn produces. Each dialect of the API writes these in its own format."""

from dataclasses import dataclass

from hotzone.server.chat.sessions.report import Report
from hotzone.server.engine.request import Finish, Logprob


@dataclass(frozen=True)
class Reasoning:
    choice: int
    text: str


@dataclass(frozen=True)
class Text:
    choice: int
    text: str


@dataclass(frozen=True)
class CallStarted:
    choice: int
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """More JSON of the call that was started last."""

    choice: int
    text: str


@dataclass(frozen=True)
class Scored:
    choice: int
    logprobs: list[Logprob]


@dataclass(frozen=True)
class Ended:
    choice: int
    finish: Finish


@dataclass(frozen=True)
class Reported:
    """The last event of a turn."""

    report: Report


Content = Reasoning | Text | CallStarted | Arguments  # isinstance does not take a `type` statement's alias.
type Event = Content | Scored | Ended | Reported
