"""Structured output: holds a reply to a grammar, with llguidance."""

import pickle
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING

from hotzone.models.control_tokens import ControlTokens
from hotzone.models.tokenizer import TokenBytes
from hotzone.server.engine.request import EngineError, Grammar, RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 8


class Matcher:
    """A grammar, and how far one reply has got in it."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def fork(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A bit for each token that may come next, lowest first."""
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise EngineError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def undo(self, tokens: int) -> None:
        self._matcher.rollback(tokens)


class GrammarCompiler:
    """Nothing is imported or built until the first grammar, because many engines never see one."""

    def __init__(self, pickled_tokenizer: bytes, vocabulary: int) -> None:
        self._pickled_tokenizer, self._size = pickled_tokenizer, vocabulary
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}
        self.compile: Callable[[Grammar], Matcher] = lru_cache(_KEPT_GRAMMARS)(self._compile)
        """The result is shared, so fork it. Raises RequestError for a grammar that cannot be enforced."""

    def _compile(self, grammar: Grammar) -> Matcher:
        from llguidance import LLMatcher

        if grammar.end_tokens not in self._vocabularies:
            self._vocabularies[grammar.end_tokens] = self._vocabulary(grammar.end_tokens)
        source = LLMatcher.grammar_from_lark(grammar.lark)
        matcher = LLMatcher(self._vocabularies[grammar.end_tokens], source, log_level=0)
        if matcher.is_error():
            raise unenforceable(matcher.get_error())
        return Matcher(matcher)

    def _vocabulary(self, end_tokens: frozenset[int]) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        tokenizer = pickle.loads(self._pickled_tokenizer)
        control_tokens, spellings = ControlTokens(tokenizer), TokenBytes(tokenizer)
        controls = {*control_tokens.ids.values(), *end_tokens}
        # llguidance keeps tokens that start with this byte out of all text.
        tokens = [b"\xff" * (token in controls) + spellings[token] for token in range(self._size)]
        wrapper = TokenizerWrapper(_Vocabulary(tokens, min(end_tokens), control_tokens))
        return LLTokenizer(wrapper, eos_token=sorted(end_tokens))


def unenforceable(problem: str) -> RequestError:
    return RequestError(f"the schema cannot be enforced: {problem.splitlines()[0][:300]}")


class _Vocabulary(SimpleNamespace):
    """A tokenizer in the shape that llguidance asks for."""

    def __init__(self, tokens: list[bytes], end_token: int, control_tokens: ControlTokens) -> None:
        super().__init__(tokens=tokens, eos_token_id=end_token, bos_token_id=None, control_tokens=control_tokens)

    def __call__(self, text: str) -> list[int]:
        # Bytes must fail here: that is how llguidance learns to pass text.
        return list(self.control_tokens.encode_text(text + ""))
