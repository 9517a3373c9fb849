"""Parts a reply into reasoning, text and tool calls, as it streams."""

import json
import re
import secrets
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn

from hotzone.compression.conversation import Message, ToolCall
from hotzone.server.chat.prompt.template import Thinking
from hotzone.server.chat.reply.events import Arguments, CallStarted, Content, Reasoning, Text
from hotzone.server.chat.reply.prose import FENCES, Prose
from hotzone.server.chat.reply.tool_formats.base import CallFormat, Calls, Function
from hotzone.server.chat.reply.tool_formats.source import END, TOKEN_SIGN, Reading, Source
from hotzone.server.engine.output.detokenizer import StopStrings

_END_OF_WRAPPING = rf"{END}|(?:{'|'.join(FENCES)})\s*+(?:{END}|{'|'.join(FENCES)})"
_JOINED = 1000
"""Pieces that one feed gives are joined until they are this long, since each event is a message to the client."""


class Syntax(NamedTuple):
    """What one reply may hold."""

    token_markers: Collection[str]
    thinking: Thinking | None
    starts_in_thought: bool
    calls: CallFormat | None
    functions: Mapping[str, Function]
    """Those that may be called."""
    several_calls: bool = True
    answers_in_data: bool = False
    """Whether the answer follows a schema or the like, and so may look like a call that lacks its opening."""


class Halt(NamedTuple):
    """The parser has ended a reply that the model went on with. Places count characters, but no token's sign."""

    stop_string: str | None
    """None if the model began a second call, and only one is allowed."""
    delivered: int
    """Where the part that the client was given ends."""


class _HaltedError(Exception):
    pass


def call_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def thought_start(thinking: Thinking) -> str:
    """A pattern for what follows an opening in mid-reply if it does open a thought."""
    return thinking.label or r"[\w\n]"


@dataclass
class _HeldCalls:
    """Calls that may yet turn out to be text."""

    functions: Mapping[str, Function]
    found: list[tuple[str, str | None, list[str]]] = field(default_factory=list)
    finished: int = 0

    def start(self, name: str, identifier: str | None = None) -> None:
        self.found.append((name, identifier, []))

    def arguments(self, json_text: str) -> None:
        self.found[-1][2].append(json_text)

    def finish(self) -> None:
        self.finished += self.found[-1][0] in self.functions

    def pass_to(self, calls: Calls) -> None:
        for name, identifier, parts in self.found:
            calls.start(name, identifier)
            calls.arguments("".join(parts))
            calls.finish()


class ReplyParser:
    """A call that is opened in the ordinary way streams. One in a doubtful place is held until the rest settles it."""

    def __init__(self, syntax: Syntax, choice: int = 0, stop_strings: Sequence[str] = ()) -> None:
        """Stop strings apply to the answer's text, and not to reasoning or calls."""
        self.functions = syntax.functions
        self.halt: Halt | None = None
        self.in_call = False
        """Whether a call has been started and is not whole."""
        self._syntax, self._choice = syntax, choice
        self._source, self._prose, self._stops = Source(syntax.token_markers), Prose(), StopStrings(stop_strings)
        self._events: list[Content] = []
        self._space = ""  # held back: it belongs to the text only if more text follows
        self._last_call_end: int | None = None
        self._reading = self._read()

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[Content]:
        """The last text is `cut` if a limit ended the reply. After a halt, nothing more is read."""
        self._source.append(text, last=last, cut=cut)
        with suppress(_HaltedError):
            next(self._reading, None)
        events, self._events = self._events, []
        return events

    def start(self, name: str, identifier: str | None = None) -> None:
        if self._last_call_end is not None and not self._syntax.several_calls:
            self._halt(Halt(None, self._last_call_end))
        self._emit(Text, self._stops.pass_on("", last=True))
        self.in_call, self._space, self._source.taken, self._prose = True, "", None, Prose()
        self._events.append(CallStarted(self._choice, identifier or call_id(), name))

    def arguments(self, json_text: str) -> None:
        self._emit(Arguments, json_text)

    def finish(self) -> None:
        self.in_call, self._last_call_end = False, self._source.consumed

    def _halt(self, halt: Halt) -> NoReturn:
        self.halt = halt
        raise _HaltedError

    def _emit(self, kind: type[Text | Reasoning | Arguments], text: str) -> None:
        if not text:
            return
        last = self._events[-1] if self._events else None
        if isinstance(last, kind) and len(last.text) < _JOINED:
            text = last.text + text
            self._events.pop()
        self._events.append(kind(self._choice, text))

    def _write(self, kind: type[Text | Reasoning], text: str) -> None:
        self._prose.add(text)
        if not (body := text.rstrip()):
            self._space += text
            return
        written, self._space = self._space + body, text[len(body) :]
        if kind is Text:
            self._say(written)
        else:
            self._emit(kind, written)

    def _say(self, text: str, *, last: bool = False) -> None:
        stops = self._stops
        self._emit(Text, stops.pass_on(text, last=last))
        if stops.stopped_by:
            self._halt(Halt(stops.stopped_by, max(0, self._source.consumed - len(self._space) - len(stops.held))))

    def _read(self) -> Reading[None]:
        source, thinking, form = self._source, self._syntax.thinking, self._syntax.calls
        self._space = yield from source.skip()
        if thinking and (self._syntax.starts_in_thought or (yield from source.accept(thinking.opening))):
            yield from self._read_thought(thinking, has_label=not self._syntax.starts_in_thought)
        # In mid-reply only a control token opens a thought, since the letters alone may be anyone's.
        thought_markers = [marker for marker in (thinking or ())[:2] if marker in self._syntax.token_markers]
        markers = [*thought_markers, *_openings(form)]
        while True:
            while (
                form and form.bare and not (self.in_call or self._prose.has_words) and (yield from source.peek()) == "{"
            ):
                yield from self._read_calls(form)
            if self.in_call or not (marker := (yield from source.stream_before(partial(self._write, Text), *markers))):
                break
            if thinking and marker in thought_markers:
                yield from self._read_thought_marker(thinking, marker)
            elif form and marker == form.opening and not self._prose.is_quoting:
                yield from self._read_calls(form)
            elif form:
                yield from self._read_doubtful_calls(form, marker, Text)
        ending, self._space = self._space if self._last_call_end is None else "", ""
        self._say(ending, last=True)

    def _read_thought_marker(self, thinking: Thinking, marker: str) -> Reading[None]:
        """A thought may start after text, and a closing that closes none is dropped."""
        source, prose = self._source, self._prose
        yield from source.accept(marker)
        if marker == thinking.closing:
            self._write(Text, marker if prose.in_sentence or prose.is_quoting else "")
        elif not prose.is_quoting and (yield from source.ahead(thought_start(thinking))):
            self._emit(Text, self._stops.pass_on("", last=True))
            yield from self._read_thought(thinking, has_label=True)
        else:
            self._write(Text, marker)

    def _read_thought(self, thinking: Thinking, *, has_label: bool) -> Reading[None]:
        """A call inside a thought is a draft, unless the model ends its reply with it and never closes the thought."""
        source, form, think = self._source, self._syntax.calls, partial(self._write, Reasoning)
        answer, space = self._prose, self._space if self._prose.has_words else ""
        if has_label:
            yield from source.accept(thinking.label)
        yield from source.skip()
        self._prose, self._space = Prose(), ""
        marker = yield from source.stream_before(think, thinking.closing, *_openings(form))
        if form and marker and marker != thinking.closing:
            source.taken = held = list[str]()
            is_closed = yield from source.stream_before(len, thinking.closing)
            source.taken = None
            if is_closed:
                think("".join(held).replace(TOKEN_SIGN, ""))
            else:
                source.give_back("".join(held))
                while marker := (yield from source.stream_before(think, *_openings(form))):
                    yield from self._read_doubtful_calls(form, marker, Reasoning)
        yield from source.accept(thinking.closing)
        self._prose, self._space = answer, space
        yield from source.skip("\r\n")

    def _read_call(self, form: CallFormat, calls: Calls) -> Reading[bool]:
        """With its opening and closing, where it has them. Returns whether it had the closing."""
        yield from self._source.accept(form.opening)
        yield from form.read(self._source, calls)
        if not form.closing or (yield from self._source.accept(form.closing)):
            return bool(form.closing)
        if (yield from self._source.ahead(re.escape(form.closing))):  # In letters, it shows nothing.
            self._source.take(len(form.closing))
        return False

    def _read_calls(self, form: CallFormat) -> Reading[None]:
        source = self._source
        source.taken = []
        yield from self._read_call(form, self)
        taken, source.taken = source.taken, None
        if taken is not None:  # No call was started.
            self._write(Text, "".join(taken).replace(TOKEN_SIGN, ""))
        elif not self.in_call:
            self.finish()

    def _read_doubtful_calls(self, form: CallFormat, marker: str, kind: type[Text | Reasoning]) -> Reading[None]:
        """Calls with no opening, in a thought, or shown as code. They count if they are whole and end the reply."""
        source, prose, held = self._source, self._prose, _HeldCalls(self.functions)
        is_untagged = marker != form.opening
        if is_untagged and (self._syntax.answers_in_data or prose.in_fence or not prose.at_line_start):
            yield from source.accept(marker)
            self._write(kind, marker)
            return
        source.taken = taken = list[str]()
        while True:
            before = held.finished
            is_closed = yield from self._read_call(form, held)
            if not before < held.finished == len(held.found):
                break
            # A closing shows that a call was meant. JSON that lacks it too may be an example.
            is_data = is_untagged and form.is_json
            if is_data and any(self.functions[name].strict for name, _, _ in held.found):  # No grammar has held it.
                break
            if is_untagged and is_closed and kind is Text:
                return held.pass_to(self)
            yield from source.skip()
            # A fence with no word before or after it is only a wrapping.
            end = _END_OF_WRAPPING if prose.in_fence and not prose.has_words else END
            if (yield from source.ahead(end)) and (is_closed or not (is_data and prose.has_words)):
                return held.pass_to(self)
            if not (yield from source.ahead("|".join(re.escape(source.spelling(one)) for one in _openings(form)))):
                break
        source.taken = None
        self._write(kind, "".join(taken).replace(TOKEN_SIGN, ""))


def _openings(form: CallFormat | None) -> list[str]:
    return [marker for marker in (form.opening, form.untagged) if marker] if form else []


def is_whole(arguments: str) -> bool:
    """False for the arguments of a call that a limit cut off."""
    try:
        json.loads(arguments, parse_int=str)
    except ValueError:
        return False
    return True


def message_of(events: Iterable[Content], *, whole_calls: bool = False) -> Message:
    reasoning: list[str] = []
    text: list[str] = []
    calls: list[tuple[CallStarted, list[str]]] = []
    for event in events:
        if isinstance(event, CallStarted):
            calls.append((event, []))
        else:
            (text if isinstance(event, Text) else reasoning if isinstance(event, Reasoning) else calls[-1][1]).append(
                event.text
            )
    made = tuple(ToolCall(call.id, call.name, "".join(parts)) for call, parts in calls)
    made = tuple(call for call in made if not whole_calls or is_whole(call.arguments))
    return Message.of("assistant", "".join(text), reasoning="".join(reasoning) or None, tool_calls=made)
