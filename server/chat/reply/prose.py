"""Follows a reply's text far enough to tell a marker that is used from one that is only mentioned."""

import re

FENCES = ("````", "```", "~~~")
"""Code runs from a line that starts with one of these to the next line that starts with the same."""
_FENCE = re.compile(rf"[ \t]*(?!`++[^`]++`)({'|'.join(FENCES)})")
_TICKS = re.compile("`+")
_KEPT = 200  # characters from the start of a line


class Prose:
    def __init__(self) -> None:
        self._line = ""
        """The start of the last line, and its last character."""
        self._fence: str | None = None
        self._had_words = self._in_ticks = False

    def add(self, text: str) -> None:
        *whole, line = (self._line + text).split("\n")
        fresh = line if whole else text.lstrip("`") if self._line.endswith("`") else text
        self._in_ticks = (self._in_ticks and not whole) != len(_TICKS.findall(fresh)) % 2
        self._line = line[:_KEPT] + line[_KEPT:][-1:]
        for line in whole:
            fence = _FENCE.match(line[:_KEPT])
            if fence and (not self._fence or fence[1].startswith(self._fence)):
                self._fence = None if self._fence else fence[1]
            self._had_words |= not (fence or _is_blank(line))

    @property
    def at_line_start(self) -> bool:
        return _is_blank(self._line)

    @property
    def has_words(self) -> bool:
        return self._had_words or not self.at_line_start

    @property
    def in_fence(self) -> bool:
        return bool(self._fence)

    @property
    def is_quoting(self) -> bool:
        """Whether what comes next is shown as code."""
        return self._in_ticks or self.in_fence

    @property
    def in_sentence(self) -> bool:
        return self._line.endswith((" ", "`", '"', "'")) and not self.at_line_start


def _is_blank(line: str) -> bool:
    return len(line) <= _KEPT and not line.strip()
