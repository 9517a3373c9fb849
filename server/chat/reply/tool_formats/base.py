"""What a format of tool calls has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from hotzone.server.chat.reply.tool_formats.lark import GAP, Lark, Schema
from hotzone.server.chat.reply.tool_formats.source import Reading, Source


class Function(NamedTuple):
    name: str
    parameters: Schema
    strict: bool


class Calls(Protocol):
    """Where a reader puts what it finds."""

    functions: Mapping[str, Function]

    def start(self, name: str, identifier: str | None = None) -> None: ...

    def arguments(self, json_text: str) -> None: ...


class CallFormat(ABC):
    opening: str
    """Starts a call."""
    markers: tuple[str, ...] = ()
    """The others that a reader must see, even if they are special tokens."""
    end_of_turn: str | None = None
    """What the model writes after its calls, if not its usual end token."""
    bare = False
    """Whether a reply may also be calls with no opening at all."""

    @abstractmethod
    def read(self, source: Source, calls: Calls) -> Reading[None]:
        """What follows an opening. If no call is started, all that was read counts as text."""

    @abstractmethod
    def call(self, lark: Lark, function: Function) -> str:
        """The grammar of what follows an opening."""

    def calls(self, lark: Lark, call: str, *, several: bool) -> str:
        """The grammar of all the calls, after the first one's opening."""
        return f"{call} ({GAP} {lark.exactly(self.opening)} {call})*" if several else call
