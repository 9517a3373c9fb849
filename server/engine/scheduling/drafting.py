"""Speculative decoding by prompt lookup: agents copy a great deal, so the longest earlier match is a good guess."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hotzone.server.cache.hashing import Scope

MAX_DRAFT = 15
_LONGEST_MATCH = 16  # a longer one is no likelier to go on
# By the length of a match: how often its next token was right on recorded agent sessions.
_PRIOR = np.interp(range(_LONGEST_MATCH + 1), [1, 2, 3, 4, 8, 16], [0.17, 0.36, 0.5, 0.62, 0.78, 0.93]).tolist()
_LEARNING_RATE = 0.06
_REPLIES, _REPLY_TOKENS = 32, 4096  # kept for each scope
_SCOPES = 256
_BOUNDARY = 2**32 - 1  # between two replies; no token has this id


class EarlierReplies:
    """The latest replies of each scope, which a later reply in that scope may copy from."""

    def __init__(self) -> None:
        self._replies: OrderedDict[Scope, deque[tuple[float, bytes]]] = OrderedDict()  # each with its time

    def of(self, scope: Scope) -> "array[int]":
        return array("I", b"".join(reply for _, reply in self._replies.get(scope, ())))

    def add(self, scope: Scope, reply: "array[int]", now: float) -> None:
        own = self._replies[scope] = self._replies.pop(scope, deque(maxlen=_REPLIES))
        own.append((now, (reply[-_REPLY_TOKENS:] + array("I", [_BOUNDARY])).tobytes()))
        if len(self._replies) > _SCOPES:
            self._replies.popitem(last=False)

    def clear(self, api_key: str | None) -> None:
        for scope in [scope for scope in self._replies if scope.api_key == api_key]:
            del self._replies[scope]

    def expire(self, made_before: float) -> None:
        for own in self._replies.values():
            while own and own[0][0] < made_before:
                own.popleft()


class Drafter:
    """For one reply. It learns how far its matches can be trusted from every guess, even one that was not tried."""

    def __init__(self, earlier: "array[int]", prompt: Sequence[int]) -> None:
        self._text = earlier + array("I", prompt)
        self._chances = list(_PRIOR)
        self._source: int | None = None  # where the guess for the next token stands
        self._matched = 0

    def accept(self, token: int) -> None:
        self._text.append(token)
        if self._source is not None:
            right = self._text[self._source] == token
            self._chances[self._matched] += _LEARNING_RATE * (right - self._chances[self._matched])
            # A match that was the longest, and goes on, is still the longest.
            self._source, self._matched = (
                (self._source + 1, min(self._matched + 1, _LONGEST_MATCH)) if right else (None, 0)
            )

    def draft(self, worthwhile: float, limit: int) -> list[int]:
        """The tokens whose chance of being reached and accepted is more than `worthwhile`."""
        if worthwhile >= 1:
            return []
        if self._source is None:
            self._source, self._matched = _longest_match(np.frombuffer(self._text, np.uint32))
        tokens: list[int] = []
        chance = 1.0
        while self._source is not None and len(tokens) < min(limit, MAX_DRAFT):
            chance *= self._chances[min(self._matched + len(tokens), _LONGEST_MATCH)]
            place = self._source + len(tokens)
            token = self._text[place] if place < len(self._text) else tokens[place - len(self._text)]
            if chance <= worthwhile or token == _BOUNDARY:
                break
            tokens.append(token)
        return tokens


def _longest_match(text: NDArray[np.uint32]) -> tuple[int | None, int]:
    """The place after the latest of the longest earlier matches of the text's end, and that match's length."""
    ends, length = np.flatnonzero(text[:-1] == text[-1]), 1
    if not len(ends):
        return None, 0
    while length < min(_LONGEST_MATCH, len(text)):
        longer = ends[(ends >= length) & (text[ends - length] == text[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return int(ends[-1]) + 1, length
