"""Reads a value as a model writes it, and passes it on as JSON that always parses.

Valid JSON comes through to the letter. Anything else is taken as it was meant: a backslash that starts no escape is
a backslash, and a quote after which the value cannot end is a quote. Gemma's notation is read here too.
"""

import json
import math
import re

from hotzone.server.chat.reply.tool_formats.lark import Schema, types_of
from hotzone.server.chat.reply.tool_formats.source import END, SPACE, TOKEN_SIGN, Reading, Sink, Source, either_way

RAW_QUOTE = '<|"|>'
"""Gemma's. Between two of these there are no escapes."""
_LITERAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null")
_LOOSE_NUMBER = re.compile(r"\+?(-?)([0-9]*)(?:\.([0-9]*))?")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_MAX_DEPTH = 100
_KEY = (
    rf"""(?:"(?:[^"\\]|\\.)*+"|'[^']*+'|{either_way(RAW_QUOTE)}[^{TOKEN_SIGN}]*+{either_way(RAW_QUOTE)}|\w++)\s*+[:=]"""
)
_AFTER_MEMBER = rf"""\s*+(?:,[\s,]*+(?:{_KEY}|[}}\]])|[}}\]{END}{TOKEN_SIGN}])|\s++"\w++"\s*+:"""
_AFTER_ITEM = rf"\s*+[,}}\]{END}{TOKEN_SIGN}]"
_AFTER_KEY = ""
_UNCLEAR_ESCAPES = (r"\b", r"\f")
_PLAIN_MEMBERS = r"""(?:\s*+,\s*+"\w++"\s*+:\s*+(?:"[^"]*+"|[\w.+-]++))*+"""
_NEXT_STRING = r'\s*+,\s*+"\w'
"""Inside a string of valid JSON this cannot come, since its quote would end the string."""
_FOLDER = r"(?:[\w.$~()-]| [A-Z(])++"
_PATH_SO_FAR = re.compile(rf"(?<!\w)[A-Za-z]:(\\{_FOLDER})*+\Z")
_STRAY_IN_PATH = rf"(?:(?=[bfnrt]){_FOLDER}\\)++(?:[^\Wbfnrtu]|[.$~(-]|u[0-9a-fA-F]{{0,3}}+[^0-9a-fA-F])"
"""It has no negative look-ahead, which would pass where the text has only not arrived yet."""
_LONGEST_PATH = 260


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def literal(word: str) -> str | None:
    """The JSON of a number, a boolean or null. A leading zero may matter, as in `0755`, so that is no number."""
    word = _PYTHON.get(word, word)
    if (number := _LOOSE_NUMBER.fullmatch(word)) and (number[2] or number[3]):
        word = number[1] + (number[2] or "0") + ("" if number[3] is None else f".{number[3] or 0}")
    # A commit's hash such as 12e4567 would be read as infinity, which JSON cannot hold.
    return word if _LITERAL.fullmatch(word) and not (word[-1].isdigit() and math.isinf(float(word))) else None


def repaired(text: str, parameters: Schema | None = None) -> str | None:
    """The JSON of a text that is one object or array, and nothing more."""
    parts: list[str] = []
    source = Source.of(text.strip())
    is_whole = text.lstrip().startswith(("{", "[")) and _finished(
        ValueReader(source, parts.append, parameters=parameters).read()
    )
    return "".join(parts) if is_whole and not _finished(source.peek()) else None


def _finished[T](reading: Reading[T]) -> T:
    try:
        next(reading)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a reader waited for more of a text that is whole")


class ValueReader:
    def __init__(self, source: Source, sink: Sink, end_of_call: str = END, *, parameters: Schema | None = None) -> None:
        """`end_of_call` is a pattern for what shows, after a call's last bracket, that the call is over.

        `parameters` is the tool's schema, if the value is a call's arguments.
        """
        self._source, self._sink, self._parameters = source, sink, parameters or {}
        self._end_of_call, self._raw_quote = end_of_call, re.escape(source.spelling(RAW_QUOTE))
        self._last_brackets = rf"(?:\s*+[}}\]])++\s*+(?:{end_of_call})"

    def read(self, depth: int = 0, after: str = _AFTER_MEMBER) -> Reading[bool]:
        """Returns whether the value was whole. `after` is a pattern for what may follow it."""
        source, first = self._source, (yield from self._source.peek())
        if not first or depth > _MAX_DEPTH:
            return False
        if first in "{[":
            return (yield from self._read_items(source.take(1), depth))
        if (is_whole := (yield from self._read_any_string(self._sink, after))) is not None:
            return is_whole
        word = (yield from source.read_word(",}]\n")).rstrip()
        self._sink(literal(word or "null") or f'"{escaped(word)}"')
        return True

    def _read_items(self, opening: str, depth: int) -> Reading[bool]:
        source, closing, is_first = self._source, "}" if opening == "{" else "]", True
        self._sink(opening)
        while True:
            gap = yield from source.skip(SPACE + ",")
            first = yield from source.peek()
            if not first and source.was_cut:
                return False
            if first in "}]" or (first == TOKEN_SIGN and not (yield from source.ahead(self._raw_quote))):
                yield from source.accept(closing)  # If it is the other kind, it closes the value around this one.
                if first == "]" != closing and not depth:
                    source.take(1)
                self._sink(gap.replace(",", "") + closing)
                return True
            if first == "<" and (yield from source.ahead(self._end_of_call)):
                self._sink(closing)
                return True
            lead = gap.replace(",", "") if is_first else gap if gap.count(",") == 1 else ", "
            if (key := (yield from self._read_key()) if opening == "{" else "") is None:
                continue
            self._sink(lead + key)
            is_first = False
            reading = (
                self._read_argument(key)
                if key and not depth
                else self.read(depth + 1, _AFTER_MEMBER if key else _AFTER_ITEM)
            )
            if not (yield from reading):
                return False

    def _read_argument(self, key: str) -> Reading[bool]:
        """Models often put an array or an object in quotes. It is taken out where the schema allows no string."""
        kinds = types_of(json.loads(key.rstrip(SPACE + ":")), self._parameters)
        brackets = [
            pair for kind, pair in (("array", "[]"), ("object", "{}")) if kind in kinds and "string" not in kinds
        ]
        parts: list[str] = []
        if not brackets or (is_whole := (yield from self._read_any_string(parts.append, _AFTER_MEMBER))) is None:
            return (yield from self.read(1))
        text = json.loads("".join(parts)).strip() if is_whole else ""
        self._sink((text[:1] + text[-1:] in brackets and repaired(text)) or "".join(parts))
        return is_whole

    def _read_key(self) -> Reading[str | None]:
        """The key and its colon. None if no value follows, and so it is left out."""
        source, parts = self._source, list[str]()
        if (yield from self._read_any_string(parts.append, _AFTER_KEY)) is None:
            parts = [f'"{escaped((yield from source.read_word(":=,}]")).strip())}"']
        parts.append((yield from source.skip()))
        if not ((yield from source.accept(":")) or (yield from source.accept("="))):
            return None
        parts += ":", (yield from source.skip())
        return "".join(parts) if (yield from source.peek()) else None

    def _read_any_string(self, sink: Sink, after: str) -> Reading[bool | None]:
        """Returns whether it was whole, or None if no string comes next."""
        if (first := (yield from self._source.peek())) in ('"', "'"):
            self._source.take(1)
            return (yield from self._read_string(_String(sink), first, after))
        if first in (TOKEN_SIGN, "<") and (yield from self._source.accept(RAW_QUOTE)):
            return (yield from self._read_raw_string(_String(sink)))
        return None

    def _read_raw_string(self, string: "_String") -> Reading[bool]:
        source = self._source
        while mark := (yield from source.stream_before(string.add_text, RAW_QUOTE, '"', "}")):
            if mark == RAW_QUOTE or (yield from source.ahead(f'"?+{self._last_brackets}')):
                if mark != "}":
                    yield from source.accept(mark)
                return string.close()
            string.add_text(source.take(1))
        return False

    def _read_string(self, string: "_String", quote: str, after: str) -> Reading[bool]:
        """Quotes inside a string come in pairs, which tells most of them from the one that ends it."""
        source, in_bare_pair, in_escaped_pair = self._source, False, False
        while mark := (yield from source.stream_before(string.add_text, quote, "\\", "}")):
            if mark == "}" and (yield from source.ahead(self._last_brackets)):
                return string.close()  # The closing quote was forgotten.
            source.take(1)
            if mark == "}":
                string.add_text(mark)
            elif mark == quote:
                ending = _PLAIN_MEMBERS + self._last_brackets if in_bare_pair else after
                if not ending or (yield from source.ahead(ending, in_doubt=not in_bare_pair)):
                    return string.close()
                string.add_text(quote)
                in_bare_pair = not in_bare_pair
            elif (yield from source.peek()) != quote:
                yield from self._read_escape(string)
            elif not in_escaped_pair and (yield from source.ahead(f"{quote}(?:{self._last_brackets}|{_NEXT_STRING})")):
                string.add_text("\\")  # It ends in a backslash, as `C:\` does.
            else:
                string.add_text(source.take(1))
                in_escaped_pair = not in_escaped_pair
        return False

    def _read_escape(self, string: "_String") -> Reading[None]:
        source, letter = self._source, (yield from self._source.peek())
        # `C:\Users\nina` holds no line break. It takes a backslash that starts no escape to show that.
        path = letter in tuple("bfnrt") and _PATH_SO_FAR.search(string.tail)
        if path and (yield from source.ahead(r".[\w.-]" if path[1] else _STRAY_IN_PATH)):
            string.add_stray_backslash()
        elif letter and letter in '"\\/bfnrt':
            string.add_escape("\\" + source.take(1))
        elif letter == "u" and (yield from source.ahead("u[0-9a-fA-F]{4}")):
            string.add_escape("\\" + source.take(5))
        else:
            string.add_stray_backslash()


class _String:
    r"""Writes one JSON string.

    Where some backslash starts no escape, the model is copying a pattern or a path, and so `\b` and `\f` in that
    string are no control characters either. From the first of them on, the string is held back until that is known.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink, self._is_verbatim = sink, False
        self._held: list[tuple[str, bool]] = []
        self.tail = ""
        """The end of the text since the last escape."""
        sink('"')

    def add_text(self, text: str) -> None:
        self.tail = (self.tail + text)[-_LONGEST_PATH:]
        self._add(escaped(text))

    def add_escape(self, escape: str) -> None:
        self.tail = ""
        self._add(escape, is_unclear=escape in _UNCLEAR_ESCAPES)

    def add_stray_backslash(self) -> None:
        self._is_verbatim = True
        self.add_text("\\")

    def close(self) -> bool:
        self._sink("".join("\\" * (is_unclear and self._is_verbatim) + part for part, is_unclear in self._held) + '"')
        return True

    def _add(self, part: str, *, is_unclear: bool = False) -> None:
        if is_unclear or self._held:
            self._held.append((part, is_unclear))
        else:
            self._sink(part)
