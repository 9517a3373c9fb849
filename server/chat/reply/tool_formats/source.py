"""Text that arrives in pieces, read by generators that pause until there is enough of it.

A parser written with these reads like one for a whole string, and gives the same result wherever the pieces are cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from functools import cache
from typing import Any

import regex

from hotzone.server.engine.output.detokenizer import unfinished_from

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

TOKEN_SIGN = "\ufdd0"
"""A noncharacter, put before a marker that came as its own token. The same letters without it are only text."""
END = "\ufdd1"
"""In a pattern for `Source.ahead`, the place where the model ended its reply. A reply that was cut off has none."""
SPACE = " \t\r\n"
_HORIZON = 300
"""How many characters a reader may look ahead."""

_partial_pattern = cache(regex.compile)  # Unlike `re`, it can tell that a text may yet come to match.


def either_way(marker: str) -> str:
    """A pattern for a marker, whether it came as a token or in letters."""
    return f"{TOKEN_SIGN}?{re.escape(marker)}"


class Source:
    def __init__(self, token_markers: Collection[str]) -> None:
        self._token_markers = token_markers
        self._text = ""
        self._position = 0
        self._closed = False
        self.was_cut = False
        """Whether a limit ended the text, and not the model."""
        self.consumed = 0
        """How many characters have been read, not counting signs."""
        self.taken: list[str] | None = None
        """While this is a list, everything that is read is added to it."""

    @classmethod
    def of(cls, whole_text: str) -> "Source":
        source = cls(())
        source.append(whole_text, last=True)
        return source

    def append(self, text: str, *, last: bool, cut: bool = False) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self._closed, self.was_cut = last, cut

    def give_back(self, taken: str) -> None:
        """What was read last is to be read again."""
        self._text, self._position = taken + self._text[self._position :], 0
        self.consumed -= len(taken) - taken.count(TOKEN_SIGN)

    def spelling(self, literal: str) -> str:
        return TOKEN_SIGN + literal if literal in self._token_markers else literal

    def take(self, characters: int) -> str:
        """They must have been seen already."""
        text = self._text[self._position : self._position + characters]
        self._position += len(text)
        if self.taken is not None:
            self.taken.append(text)
        text = text.replace(TOKEN_SIGN, "")
        self.consumed += len(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._position == len(self._text) and not self._closed:
            yield
        return self._text[self._position : self._position + 1]

    def ahead(self, pattern: str, *, in_doubt: bool = False) -> Reading[bool]:
        """Whether the pattern comes next. Nothing is taken.

        `in_doubt` is the answer if the text is cut off, or the horizon is reached, before that is clear.
        """
        match = yield from self._look(pattern)
        return bool(match and (in_doubt or not match.partial))

    def next_match(self, pattern: str) -> Reading[str | None]:
        """The pattern's first group, if it comes next."""
        match = yield from self._look(pattern)
        return match[1] if match and not match.partial else None

    def _look(self, pattern: str) -> Reading[Any]:
        compiled = _partial_pattern(pattern)
        while True:
            seen = self._text[self._position : self._position + _HORIZON] + END * (self._closed and not self.was_cut)
            match = compiled.match(seen, 0, _HORIZON) or compiled.match(seen, 0, _HORIZON, partial=True)
            if not (match and match.partial) or self._closed or len(seen) >= _HORIZON:
                return match
            yield

    def skip(self, characters: str = SPACE) -> Reading[str]:
        skipped = []
        while (character := (yield from self.peek())) and character in characters:
            skipped.append(self.take(1))
        return "".join(skipped)

    def accept(self, literal: str) -> Reading[bool]:
        """Take `literal` if it comes next."""
        wanted = self.spelling(literal)
        while (ahead := self._text[self._position : self._position + len(wanted)]) != wanted:
            if self._closed or not wanted.startswith(ahead):
                return False
            yield
        self.take(len(wanted))
        return True

    def stream_before(self, sink: Sink, *ends: str) -> Reading[str | None]:
        """Pass text on up to the first of `ends`, which is returned but not taken. None if the text ends first."""
        spellings = {self.spelling(end): end for end in ends}
        pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        while True:
            match = pattern.search(self._text, self._position)
            safe = len(self._text) if self._closed else unfinished_from(self._text, list(spellings), self._position)
            if match and match.start() < safe:  # Otherwise it may be part of a longer end.
                break
            sink(self.take(safe - self._position))
            if self._closed:
                return None
            yield
        sink(self.take(match.start() - self._position))
        return spellings[match[0]]

    def read_until(self, *ends: str) -> Reading[tuple[str, str | None]]:
        """The text before the first of `ends`, and that end, which is taken too."""
        parts: list[str] = []
        if end := (yield from self.stream_before(parts.append, *ends)):
            yield from self.accept(end)
        return "".join(parts), end

    def read_word(self, stops: str) -> Reading[str]:
        """Up to one of the characters or a marker, which is left."""
        parts: list[str] = []
        yield from self.stream_before(parts.append, *stops, TOKEN_SIGN)
        return "".join(parts)
