"""Follows a reply's text far enough to tell a marker that is used from one that is only mentioned."""

import re

_FENCE = re.compile(" {0,3}```")
_KEPT = 8  # characters from the start of a line


class Prose:
    def __init__(self) -> None:
        self._line = ""
        """The start of the last line, and its last character."""
        self._in_fence = self._had_words = False

    def add(self, text: str) -> None:
        *whole, line = (self._line + text).split("\n")
        self._line = line[:_KEPT] + line[_KEPT:][-1:]
        for line in whole:
            is_fence = bool(_FENCE.match(line))
            self._in_fence ^= is_fence
            self._had_words |= not (is_fence or _is_blank(line))

    @property
    def at_line_start(self) -> bool:
        return _is_blank(self._line)

    @property
    def has_words(self) -> bool:
        return self._had_words or not self.at_line_start

    @property
    def in_fence(self) -> bool:
        return self._in_fence

    @property
    def is_quoting(self) -> bool:
        """Whether what comes next is shown as code. A fence with no word before it is only a wrapping."""
        return self._line.endswith("`") or (self._in_fence and self._had_words)

    @property
    def in_sentence(self) -> bool:
        return self._line.endswith((" ", "`", '"', "'")) and not self.at_line_start


def _is_blank(line: str) -> bool:
    return len(line) <= _KEPT and not line.strip()
