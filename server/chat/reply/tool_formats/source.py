"""Text that arrives in pieces, read by generators that pause until there is enough of it.

A parser written with these reads like one for a whole string, and gives the same result wherever the pieces are cut.
"""

import re
from collections.abc import Callable, Collection, Generator

from hotzone.server.engine.output.detokenizer import unfinished_from

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

TOKEN_SIGN = "\ufdd0"
"""A noncharacter, put before a marker that came as its own token. The same letters without it are only text."""

_JSON_STRUCTURE = re.compile(r'["{}\[\]]')
_JSON_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)


class Source:
    def __init__(self, token_markers: Collection[str]) -> None:
        self._token_markers = token_markers
        self._text = ""
        self._position = 0
        self._closed = False
        self.taken: list[str] | None = None
        """While this is a list, everything that is read is added to it."""

    def append(self, text: str, *, last: bool) -> None:
        self._text, self._position, self._closed = self._text[self._position :] + text, 0, last

    def _spelling(self, literal: str) -> str:
        return TOKEN_SIGN + literal if literal in self._token_markers else literal

    def _take(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if self.taken is not None:
            self.taken.append(text)
        return text.replace(TOKEN_SIGN, "")

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._position == len(self._text) and not self._closed:
            yield
        return self._text[self._position : self._position + 1]

    def skip(self, characters: str = " \t\r\n") -> Reading[str]:
        skipped = []
        while (character := (yield from self.peek())) and character in characters:
            skipped.append(self._take(self._position + 1))
        return "".join(skipped)

    def accept(self, literal: str) -> Reading[bool]:
        """Take `literal` if it comes next."""
        wanted = self._spelling(literal)
        while (ahead := self._text[self._position : self._position + len(wanted)]) != wanted:
            if self._closed or not wanted.startswith(ahead):
                return False
            yield
        self._take(self._position + len(wanted))
        return True

    def stream_until(self, sink: Sink, *ends: str) -> Reading[str | None]:
        """Pass text on up to the first of `ends`, which is taken and returned. None if the text ends first."""
        spellings = {self._spelling(end): end for end in ends}
        pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        while not (match := pattern.search(self._text, self._position)):
            safe = len(self._text) if self._closed else unfinished_from(self._text, list(spellings))
            sink(self._take(max(safe, self._position)))
            if self._closed:
                return None
            yield
        sink(self._take(match.start()))
        self._take(match.end())
        return spellings[match[0]]

    def read_until(self, *ends: str) -> Reading[tuple[str, str | None]]:
        parts: list[str] = []
        end = yield from self.stream_until(parts.append, *ends)
        return "".join(parts), end

    def read_word(self, stops: str) -> Reading[str]:
        """Up to one of the characters or a marker, which is left."""
        letters = []
        while (character := (yield from self.peek())) and character not in stops + TOKEN_SIGN:
            letters.append(self._take(self._position + 1))
        return "".join(letters)

    def stream_json(self, sink: Sink) -> Reading[None]:
        """Pass on one JSON value as it is written, going by its brackets and quotes alone."""
        if (yield from self.peek()) not in '{["':
            sink((yield from self.read_word(",}] \n")))
            return
        depth, in_string = 0, False
        while True:
            if in_string:
                body = _JSON_STRING_BODY.match(self._text, self._position)
                assert body
                end, mark = body.end(), self._text[body.end() : body.end() + 1].strip("\\")
            else:
                found = _JSON_STRUCTURE.search(self._text, self._position)
                end, mark = (found.start(), found[0]) if found else (len(self._text), "")
            sink(self._take(end + len(mark)))
            in_string ^= mark == '"'
            depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(mark, 0)
            if mark and not depth and not in_string:
                return
            if not mark:
                if self._closed:
                    sink(self._take(len(self._text)))
                    return
                yield

    def read_json(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.stream_json(parts.append)
        return "".join(parts)
