"""Structured output: a grammar for a whole reply, enforced by llguidance."""

import json
import threading
from collections.abc import Collection, Sequence
from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from hotzone.models.control_tokens import ControlTokens
from hotzone.server.chat.reply.parsing import Syntax
from hotzone.server.chat.reply.tool_formats.base import Function
from hotzone.server.chat.reply.tool_formats.lark import ANY_TEXT, GAP, Lark, one_of
from hotzone.server.chat.types import Constraints
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import EngineError, RequestError

MAX_SCHEMA_CHARACTERS = 500_000


class Matcher:
    """The engine's `Grammar`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def fork(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise EngineError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    def __init__(self, engine: Engine, control_tokens: ControlTokens, end_tokens: Collection[int]) -> None:
        self._engine, self._control_tokens, self._end_tokens = engine, control_tokens, end_tokens
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def for_reply(self, syntax: Syntax, functions: Sequence[Function], constraints: Constraints) -> Matcher:
        """Reasoning, then calls to `functions` or else an answer: JSON if there is a schema, or any text."""
        if (
            len(json.dumps([constraints.schema, *(function.parameters for function in functions)]))
            > MAX_SCHEMA_CHARACTERS
        ):
            raise RequestError(f"schemas to enforce may take {MAX_SCHEMA_CHARACTERS:,} characters together")
        lark, endings = Lark(self._control_tokens.ids), []
        must_call, answer = constraints.calls == "required", constraints.schema
        free_text = not must_call and answer is None
        if answer is not None and not must_call:
            endings.append(lark.json(answer, strict=constraints.strict))
        if (form := syntax.calls) and functions:
            call = lark.rule(one_of([form.call(lark, function) for function in functions]))
            lead = "" if form.bare else lark.text_until(form.opening) if free_text else lark.exactly(form.opening)
            endings.append(f"{lead} {form.calls(lark, call, several=constraints.several_calls)}")
        if free_text:
            endings.append(self._plain_text(lark, syntax))
        start = lark.rule(one_of(endings))
        if thinking := syntax.thinking:
            thought = f"{lark.text_until(thinking.closing)} {'' if free_text else GAP}"
            if syntax.starts_in_thought:
                start = f"{thought} {start}"
            elif not free_text or thinking.opening in self._control_tokens.ids:  # else it passes as text
                start = f"({lark.exactly(thinking.opening)} {thought})? {start}"
        matcher = LLMatcher(self._vocabulary(), LLMatcher.grammar_from_lark(lark.source(start)), log_level=0)
        if matcher.is_error():
            raise RequestError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
        return Matcher(matcher)

    def _plain_text(self, lark: Lark, syntax: Syntax) -> str:
        """Text that holds no call."""
        if syntax.calls and syntax.calls.bare:
            return r"/\s{0,2}([^{\s](?s:.*))?/"
        if not syntax.calls or syntax.calls.opening in self._control_tokens.ids:
            return ANY_TEXT
        return lark.rule(f"~({ANY_TEXT} {lark.exactly(syntax.calls.opening)} {ANY_TEXT})", "PLAIN")

    def _vocabulary(self) -> LLTokenizer:
        """It takes a moment to build, and most servers never need it."""
        with self._lock:
            if self._tokenizer is None:
                if not self._end_tokens:
                    raise RequestError("structured output needs a model that has an end token")
                controls = {*self._control_tokens.ids.values(), *self._end_tokens}
                spellings = self._engine.token_bytes
                # llguidance keeps tokens that start with this byte out of all text.
                tokens = [b"\xff" * (token in controls) + spellings[token] for token in range(self._engine.vocabulary)]
                wrapper = TokenizerWrapper(_Vocabulary(tokens, min(self._end_tokens), self._control_tokens))
                self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(self._end_tokens))
            return self._tokenizer


class _Vocabulary(SimpleNamespace):
    """In the shape that llguidance asks for."""

    def __init__(self, tokens: list[bytes], end_token: int, control_tokens: ControlTokens) -> None:
        super().__init__(tokens=tokens, eos_token_id=end_token, bos_token_id=None, control_tokens=control_tokens)

    def __call__(self, text: str) -> list[int]:
        # Bytes must fail here: that is how llguidance learns to pass text.
        return self.control_tokens.encode_text(text + "")
