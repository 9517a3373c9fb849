"""Speculative decoding by prompt lookup: agents copy a great deal, so the longest earlier match is a good guess."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from itertools import count, islice, takewhile

import numpy as np
from numpy.typing import NDArray

from hotzone.kernels.prefixes import common_length
from hotzone.kernels.prompt_lookup import BOUNDARY, LONGEST_MATCH, longest_match
from hotzone.server.cache.hashing import Scope

MAX_DRAFT = 15
# By the length of a match: how often its next token was right on recorded agent sessions.
_PRIOR = np.interp(range(LONGEST_MATCH + 1), [1, 2, 3, 4, 8, 16], [0.17, 0.36, 0.5, 0.62, 0.78, 0.93]).tolist()
_LEARNING_RATE = 0.06
_REPLIES, _REPLY_TOKENS = 32, 4096  # kept for each scope
_SCOPES = 256
_USUAL_HIT_RATE, _GOES_ON = 0.3, 0.6
"""How often a guess is right, whatever its match, and how often the next one is then right too."""


class EarlierReplies:
    """The latest replies of each scope, which a later reply in that scope may copy from."""

    def __init__(self) -> None:
        self._replies: OrderedDict[Scope, deque[tuple[float, bytes]]] = OrderedDict()  # each with its time

    def of(self, scope: Scope) -> "array[int]":
        return array("i", b"".join(reply for _, reply in self._replies.get(scope, ())))

    def add(self, scope: Scope, reply: "array[int]", now: float) -> None:
        own = self._replies[scope] = self._replies.pop(scope, deque(maxlen=_REPLIES))
        own.append((now, array("i", [*reply[-_REPLY_TOKENS:], BOUNDARY]).tobytes()))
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
        self._text = array("i", bytes(earlier) + bytes(array("I", prompt)))
        self._chances = list(_PRIOR)
        self._source: int | None = None  # where the guess for the next token stands
        self._matched, self._hit_rate = 0, _USUAL_HIT_RATE

    def accept(self, token: int) -> None:
        self._text.append(token)
        right = self._source is not None and self._text[self._source] == token
        self._hit_rate += _LEARNING_RATE * (right - self._hit_rate)
        if self._source is not None:
            self._chances[self._matched] += _LEARNING_RATE * (right - self._chances[self._matched])
            # A match that was the longest, and goes on, is still the longest.
            self._source, self._matched = (
                (self._source + 1, min(self._matched + 1, LONGEST_MATCH)) if right else (None, 0)
            )

    def draft(self, worthwhile: float, limit: int) -> list[int]:
        """The tokens whose chance of being reached and accepted is more than `worthwhile`."""
        likely = takewhile(lambda guess: guess[1] > worthwhile, self._guesses() if worthwhile < 1 else ())
        return [token for token, _ in islice(likely, max(0, min(limit, MAX_DRAFT)))]

    def length_after(self, pending: Sequence[int], worthwhile: float) -> int:
        """How long a draft should be that the device looks up, once it has tried `pending` and drawn a token more.

        If the present match holds, so many tokens are worthwhile. If it does not, a few of the next match's are.
        """
        guesses = list(islice(self._guesses() if worthwhile < 1 else (), len(pending) + 1 + MAX_DRAFT))
        passed = common_length([[token for token, _ in guesses], list(pending)]) + 1
        along = sum(chance > worthwhile for _, chance in guesses[passed : passed + MAX_DRAFT])
        return max(along, sum(self._hit_rate * _GOES_ON**depth > worthwhile for depth in range(MAX_DRAFT)))

    def latest(self, tokens: int) -> NDArray[np.int32]:
        """The end of what drafts are looked up in."""
        return np.frombuffer(self._text[-tokens:], np.int32)

    def _guesses(self) -> Iterator[tuple[int, float]]:
        """The tokens to come, each with its chance of being reached and accepted."""
        if self._source is None:
            source, self._matched = longest_match(np.frombuffer(self._text, np.int32))
            if not self._matched:
                return
            self._source = source
        chance, period = 1.0, len(self._text) - self._source
        for depth in count():
            chance *= self._chances[min(self._matched + depth, LONGEST_MATCH)]
            if (token := self._text[self._source + depth % period]) == BOUNDARY:
                return
            yield token, chance
