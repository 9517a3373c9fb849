"""Structured output: holds a reply to a grammar, with llguidance."""

import copy
import pickle
import re
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from hotzone.models.control_tokens import ControlTokens
from hotzone.models.tokenizer import TokenBytes
from hotzone.server.engine.request import CALL_END, REPLY_START, EngineError, Grammar, RequestError, Trigger

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 8
_LIMITS: dict[str, Any] = {"max_items_in_row": 100_000, "step_max_items": 1_000_000, "step_lexer_fuel": 5_000_000}
"""With llguidance's own, an object of a few thousand optional properties compiles, and then fails in mid-reply."""
_STACK_BYTES = 512 * 2**20
"""Enough for the longest schema that a request may have. Only the part that is used takes memory."""
_stack_size_lock = threading.Lock()
_TAIL_BYTES = 256
"""A trigger's pattern may span this many."""
_CONTROL = b"\xff"
"""llguidance keeps tokens that start with this byte out of all text."""


def permits(mask: bytes, token: int) -> bool:
    """`mask` is as `Matcher.allowed` returns it."""
    return not mask or bool(mask[token // 8] >> token % 8 & 1)


class Matcher:
    """A grammar, and how far one reply has got in it."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def fork(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A bit for each token that may come next, lowest first. It is empty where any token may."""
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise EngineError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def undo(self, tokens: int) -> None:
        self._matcher.rollback(tokens)


class _Place(NamedTuple):
    """Where a reply stands after some of its tokens."""

    tail: bytes = b""
    """The latest text outside the grammar."""
    aside: int | None = None
    held_by: "LLMatcher | None" = None


class TriggeredMatcher(Matcher):
    """Holds the parts of a reply that follow a trigger. Elsewhere it has no mask, and so draws are plain."""

    def __init__(self, matcher: "LLMatcher", trigger: Trigger, vocabulary: "_TextVocabulary") -> None:
        self._fresh, self._vocabulary, self._spellings = matcher, vocabulary, dict(trigger.spellings)
        starts = [f"(?P<aside{n}>{start})" for n, (start, _) in enumerate(trigger.asides)]
        self._next = re.compile("|".join([*starts, trigger.pattern]).encode())
        self._ends = [re.compile(end.encode()) for _, end in trigger.asides]
        self._places = [_Place(REPLY_START.encode(), 0 if trigger.starts_in_aside else None)]

    def fork(self) -> Matcher:
        forked = copy.copy(self)
        forked._places = self._places[:1]
        return forked

    def allowed(self) -> bytes:
        held_by = self._places[-1].held_by
        return Matcher(held_by).allowed() if held_by else b""

    def forbids(self, token: int) -> bool:
        held_by = self._places[-1].held_by
        return bool(held_by and not held_by.validate_tokens([token]))

    def accept(self, token: int) -> None:
        place = self._places[-1]
        if place.held_by:
            place.held_by.consume_token(token)
            self._places.append(_Place(CALL_END.encode()) if place.held_by.is_accepting() else place)
        else:
            spelling = self._spellings.get(token) or self._vocabulary.spellings[token]
            self._places.append(self._after(place.tail + spelling, place.aside))

    def undo(self, tokens: int) -> None:
        for _ in range(tokens):
            self._places.pop()
            if held_by := self._places[-1].held_by:
                held_by.rollback(1)

    def _after(self, text: bytes, aside: int | None) -> _Place:
        while match := (self._next if aside is None else self._ends[aside]).search(text):
            text = text[match.end() :]
            if aside is not None:
                text, aside = REPLY_START.encode() + text, None
            elif match.lastgroup:
                aside = int(match.lastgroup.removeprefix("aside"))
            else:
                matcher, tokens = self._fresh.deep_copy(), self._vocabulary.bytewise(text)
                if matcher.try_consume_tokens(tokens) == len(text) and not matcher.is_accepting():
                    return _Place(held_by=matcher)
        return _Place(text[-_TAIL_BYTES:], aside)


class _TextVocabulary:
    """The tokens as they are spelt in a reply. It never has to tokenise text, and so is quick to build."""

    def __init__(self, spellings: Sequence[bytes], end_token: int) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.spellings = spellings
        self._bytes = {spelling[0]: token for token, spelling in enumerate(spellings) if len(spelling) == 1}
        tokens = [spelling or _CONTROL + b"<%d>" % token for token, spelling in enumerate(spellings)]
        tokens[end_token] = _CONTROL + b"<end>"
        wrapper = TokenizerWrapper(_Vocabulary(tokens, end_token, lambda text: self.bytewise(text.encode())))
        self.tokenizer = LLTokenizer(wrapper)

    def bytewise(self, text: bytes) -> list[int]:
        return [self._bytes[byte] for byte in text if byte in self._bytes]


class GrammarCompiler:
    def __init__(self, pickled_tokenizer: bytes, spellings: Sequence[bytes], end_tokens: Collection[int]) -> None:
        """Every request with tools has a triggered grammar, so what those need is built now. The rest can wait."""
        self._pickled_tokenizer, self._size = pickled_tokenizer, len(spellings)
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}
        end_token = min((token for token in end_tokens if token < len(spellings)), default=0)
        self._text_vocabulary = cache(partial(_TextVocabulary, spellings, end_token))
        with suppress(ImportError):  # An engine serves plain requests without llguidance.
            self._text_vocabulary()
        self.compile: Callable[[Grammar], Matcher] = lru_cache(_KEPT_GRAMMARS)(self._compile)
        """The result is shared, so fork it. Raises RequestError for a grammar that cannot be enforced."""

    def _compile(self, grammar: Grammar) -> Matcher:
        if grammar.trigger:
            # Where only one text can follow, llguidance would also choose its tokens, in place of the model.
            source, vocabulary = '%llguidance {"no_forcing": true}\n' + grammar.lark, self._text_vocabulary()
            return TriggeredMatcher(_compiled(source, vocabulary.tokenizer), grammar.trigger, vocabulary)
        if grammar.end_tokens not in self._vocabularies:
            self._vocabularies[grammar.end_tokens] = self._vocabulary(grammar.end_tokens)
        return Matcher(_on_deep_stack(partial(_compiled, grammar.lark, self._vocabularies[grammar.end_tokens])))

    def _vocabulary(self, end_tokens: frozenset[int]) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        tokenizer = pickle.loads(self._pickled_tokenizer)
        control_tokens, spellings = ControlTokens(tokenizer), TokenBytes(tokenizer)
        controls = {*control_tokens.ids.values(), *end_tokens}
        tokens = [_CONTROL * (token in controls) + spellings[token] for token in range(self._size)]
        wrapper = TokenizerWrapper(_Vocabulary(tokens, min(end_tokens), control_tokens.encode_text))
        return LLTokenizer(wrapper, eos_token=sorted(end_tokens))


def _compiled(lark: str, tokenizer: "LLTokenizer") -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(**_LIMITS)
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    if matcher.is_error():
        raise unenforceable(matcher.get_error())
    return matcher


def problem_of(lark: str) -> str | None:
    """Why a grammar cannot be compiled, if it cannot. This needs no vocabulary."""
    from llguidance import LLMatcher

    validate = partial(LLMatcher.validate_grammar_with_warnings, LLMatcher.grammar_from_lark(lark))
    is_error, problems = _on_deep_stack(validate)
    return problems[0] if is_error else None


def _on_deep_stack[T](work: Callable[[], T]) -> T:
    """llguidance recurses along a schema's references and properties, and an overflow would end the process."""
    with ThreadPoolExecutor(1, "hotzone-compiler") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def unenforceable(problem: str) -> RequestError:
    return RequestError(f"the schema cannot be enforced: {problem.splitlines()[0][:300]}")


class _Vocabulary(SimpleNamespace):
    """A tokenizer in the shape that llguidance asks for."""

    def __init__(self, tokens: list[bytes], end_token: int, encode: Callable[[str], Iterable[int]]) -> None:
        super().__init__(tokens=tokens, eos_token_id=end_token, bos_token_id=None, encode=encode)

    def __call__(self, text: str) -> list[int]:
        # Bytes must fail here: that is how llguidance learns to pass text.
        return list(self.encode(text + ""))
