"""What a chat turn produces. Each dialect of the API writes these in its own format."""

from dataclasses import dataclass
from typing import TypeAlias

from hotzone.server.chat.report import Report
from hotzone.server.engine.request import Finish, Logprob


@dataclass(frozen=True)
class Text:
    choice: int
    text: str
    logprobs: list[Logprob]


@dataclass(frozen=True)
class Ended:
    choice: int
    finish: Finish


@dataclass(frozen=True)
class Reported:
    """The last event of a turn."""

    report: Report


Event: TypeAlias = Text | Ended | Reported
