"""What a terminal would not have left on the screen as text: colour codes, and progress that was drawn over."""

import re
from itertools import pairwise

from hotzone.compression.classify import ContentKind
from hotzone.compression.folds.fold import Context, Fold, Lines
from hotzone.compression.text.lines import TROUBLE

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]|\x1b\[\?25[hl]")
_RESET = r"\x1b\[(?:0|39)?m"
# Word diffs set red words against green ones, test runners show what differs in inverse video, and a
# status light has nothing but its colour.
_MEANINGFUL_COLOUR = re.compile(rf"\x1b\[31m[^\x1b]*{_RESET}\x1b\[32m|\x1b\[[79]m|31m[●■•◆█]")
_ASKS_FOR_WORD_DIFF = re.compile(r"--color-words|--word-diff|--color-moved")

_RUBBED_OUT_SPINNER = re.compile(r"[-\\|/]\x08 \x08|[-\\|/]\x08(?=[-\\|/ ])")
_PROGRESS = re.compile(r"\d ?%|(?<![\d/])\d++ ?/ ?\d++(?!/)|\d ?[kKMG]i?B\b|\dit\b|[⠁-⣿━█]")
_WORD = re.compile(r"[^\W\d_][\w.-]*+")
_MEASURE = re.compile(r"(?<![\w.])[\d.?]++ ?(?:[kKMG]?i?B|it|[smh])?(?:/(?:s|it))?\b|\beta\b", re.IGNORECASE)


def _without_colour(lines: Lines, context: Context) -> Lines:
    text, command = "\n".join(lines), context.origin.command or ""
    if context.origin.kind is ContentKind.EXCERPT and "color" not in command:  # the codes may be the file's own
        return lines
    if _MEANINGFUL_COLOUR.search(text) or _ASKS_FOR_WORD_DIFF.search(command):
        return lines
    return _COLOUR.sub("", text).split("\n")


def _final_states(lines: Lines, context: Context) -> Lines:
    return [_final_state(_RUBBED_OUT_SPINNER.sub("", line)) if "\r" in line or "\b" in line else line for line in lines]


def _final_state(line: str) -> str:
    """A state goes only if the next one says all its words too. Anything else that was drawn over may be news."""
    body = line.rstrip("\r")
    states = [state for state in body.split("\r") if state.strip()]
    kept = [state for state, later in pairwise([*states, ""]) if not _replaces(later, state)]
    return line if kept == states else "\r".join(kept) + line[len(body) :]


def _replaces(later: str, state: str) -> bool:
    is_progress = _PROGRESS.search(state) and _PROGRESS.search(later) and not TROUBLE.search(state)
    return bool(is_progress) and _words(state) <= _words(later)


def _words(state: str) -> set[str]:
    return set(_WORD.findall(_MEASURE.sub(" ", state)))


COLOUR = Fold("colour", frozenset(ContentKind) - {ContentKind.FILE}, _without_colour, None)
PROGRESS = Fold("progress", frozenset({ContentKind.DATA, ContentKind.UNKNOWN}), _final_states, None)
