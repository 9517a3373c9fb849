"""The place where a prompt leaves the one before it."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher

from hotzone.server.cache.hashing import common_tokens

_SHOWN_TOKENS = 16


@dataclass(frozen=True)
class PromptDiff:
    token: int
    """How many the two prompts have in common."""
    common: str
    was: str
    now: str
    """The text just before that place, and what differs after it."""
    then: str
    """Text that follows in both, if they soon agree again."""

    @classmethod
    def between(cls, old: "array[int]", new: "array[int]", spell: Callable[[list[int]], str]) -> "PromptDiff | None":
        """None if the new prompt starts with the old one."""
        token = common_tokens(old.tobytes(), new.tobytes())
        if token == len(old):
            return None
        was, now = (one[token : token + 2 * _SHOWN_TOKENS].tolist() for one in (old, new))
        matches = SequenceMatcher(None, was, now).get_matching_blocks()
        again = next((match for match in matches if match.size >= _SHOWN_TOKENS // 2), matches[-1])
        common, then = old[max(0, token - _SHOWN_TOKENS) : token].tolist(), was[again.a :][: _SHOWN_TOKENS // 2]
        return cls(token, *map(spell, (common, was[: again.a], now[: again.b], then)))
