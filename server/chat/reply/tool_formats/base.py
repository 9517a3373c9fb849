"""What a format of tool calls has to provide."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from hotzone.server.chat.reply.tool_formats.lark import GAP, Lark, Schema
from hotzone.server.chat.reply.tool_formats.source import END, Reading, Source, either_way
from hotzone.server.chat.reply.tool_formats.values import ValueReader
from hotzone.server.engine.request import REPLY_START

LINE_START = f"[{REPLY_START}\n]"
"""In a trigger."""


class Function(NamedTuple):
    name: str
    parameters: Schema
    strict: bool


class Calls(Protocol):
    """Where a reader puts what it finds."""

    functions: Mapping[str, Function]

    def start(self, name: str, identifier: str | None = None) -> None: ...

    def arguments(self, json_text: str) -> None: ...

    def finish(self) -> None:
        """The call that was started last is whole."""


def parameters_of(name: str, calls: Calls) -> Schema:
    return calls.functions[name].parameters if name in calls.functions else {}


class CallFormat(ABC):
    opening: str
    """Starts a call."""
    closing: str | None = None
    markers: tuple[str, ...] = ()
    """The others that a reader must see, even if they are special tokens."""
    end_of_turn: str | None = None
    """What the model writes after its calls, if not its usual end token."""
    bare = False
    """Whether a reply may also be calls with no opening at all."""
    untagged: str | None = None
    """How a call begins if the model forgets its opening."""
    is_json = False
    """Whether a call without its opening looks like any other data."""
    is_list = False
    """Whether one opening serves all of a reply's calls."""

    @property
    def end_of_call(self) -> str:
        """A pattern for what shows that a call is over. A closing alone does not, since a value may hold one."""
        return rf"{END}|{either_way(self.closing)}\s*+(?:{END}|{either_way(self.opening)})" if self.closing else END

    def read_arguments(self, source: Source, calls: Calls, name: str, identifier: str | None = None) -> Reading[bool]:
        """Starts a call whose arguments come next as one object. Returns whether it was whole."""
        calls.start(name, identifier)
        reader = ValueReader(source, calls.arguments, self.end_of_call, parameters=parameters_of(name, calls))
        if is_whole := (yield from reader.read()):
            calls.finish()
        return is_whole

    @abstractmethod
    def read(self, source: Source, calls: Calls) -> Reading[None]:
        """What is between an opening and a closing. If no call is started, all that was read counts as text."""

    @abstractmethod
    def strict_call(self, lark: Lark, function: Function) -> str:
        """The grammar of what follows an opening and the preamble, with arguments that follow the function's schema."""

    @abstractmethod
    def loose_call(self, lark: Lark, names: Sequence[str]) -> str:
        """The same for a call to any of the names, with whatever arguments `read` can make sense of."""

    def preamble(self, lark: Lark) -> str:
        """The grammar of what every call has after its opening."""
        return ""

    def text_before_call(self, lark: Lark) -> str:
        """The grammar of any text, and then all that comes before a call's own grammar."""
        return f"{lark.text_until(self.opening)} {self.preamble(lark)}"

    def calls(self, lark: Lark, call: str, *, several: bool) -> str:
        """The grammar of all the calls, after the first one's preamble."""
        return f"{call} ({GAP} {lark.exactly(self.opening)} {self.preamble(lark)} {call})*" if several else call

    def trigger(self, spelt: Callable[[str], str]) -> str:
        """A pattern that ends where a call's preamble starts. `spelt` gives a marker as it is in a reply's text."""
        return re.escape(spelt(self.opening))


def after_tag(opening: str, body: str) -> str:
    """A trigger for a tag that prose may mention: it has a line to itself, or the pattern `body` follows it."""
    return rf"{LINE_START}{re.escape(opening)}(?=\n)|{re.escape(opening)}(?=\s*{body})"
