"""Closes a reply's thought once it has used its budget of tokens, so that the model goes on to its answer."""

import codecs
from collections.abc import Callable
from typing import NamedTuple

from hotzone.server.engine.output.grammar import Matcher, permits
from hotzone.server.engine.request import ThoughtBudget

_LONGEST_CHARACTER = 4  # bytes


class _Place(NamedTuple):
    """Where a reply stands after some of its tokens."""

    in_thought: bool
    spent: int = 0
    tail: bytes = b""
    """The last bytes, in which a marker that takes several tokens may have begun."""
    closed: int = 0
    """How many of the closing tokens have come since the budget ran out."""


class BudgetMatcher(Matcher):
    """It allows what the reply's grammar does, if there is one, until only the closing tokens may come."""

    def __init__(self, budget: ThoughtBudget, grammar: Matcher | None, spell: Callable[[int], bytes]) -> None:
        self._budget, self._grammar, self._spell = budget, grammar, spell
        self._places = [_Place(budget.starts_in_thought)]
        self._kept = max(len(budget.opening), len(budget.closing), _LONGEST_CHARACTER)

    def allowed(self) -> bytes:
        mask, token = self._grammar.allowed() if self._grammar else b"", self._due()
        # The grammar has the last word: the model may be in the middle of a call that it began within the thought.
        if token is None or not permits(mask, token):
            return mask
        return (1 << token).to_bytes(-(-self._budget.vocabulary // 32) * 4, "little")

    def accept(self, token: int) -> None:
        if self._grammar:
            self._grammar.accept(token)
        place, budget = self._places[-1], self._budget
        tail = place.tail + self._spell(token)
        if (budget.closing if place.in_thought else budget.opening) in tail:
            self._places.append(_Place(not place.in_thought, place.spent))
            return
        closed = (place.closed + 1) % len(budget.closing_tokens) if token == self._due() else 0
        self._places.append(_Place(place.in_thought, place.spent + place.in_thought, tail[-self._kept :], closed))

    def undo(self, tokens: int) -> None:
        if self._grammar:
            self._grammar.undo(tokens)
        del self._places[len(self._places) - tokens :]

    def _due(self) -> int | None:
        """The closing token that has to come next, if any. A character that has been begun is finished first."""
        place = self._places[-1]
        if not place.in_thought or place.spent < self._budget.tokens:
            return None
        _, whole = codecs.utf_8_decode(place.tail, "ignore", False)
        return self._budget.closing_tokens[place.closed] if whole == len(place.tail) else None
