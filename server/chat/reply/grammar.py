"""Structured output: the grammar for a whole reply. The engine enforces it."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher

from hotzone.models.control_tokens import ControlTokens
from hotzone.server.chat.reply.parsing import Syntax
from hotzone.server.chat.reply.tool_formats.base import Function
from hotzone.server.chat.reply.tool_formats.lark import ANY_TEXT, GAP, Lark, one_of
from hotzone.server.chat.types import Constraints
from hotzone.server.engine.output.grammar import unenforceable
from hotzone.server.engine.request import Grammar, RequestError

MAX_SCHEMA_CHARACTERS = 500_000


class Grammars:
    def __init__(self, control_tokens: ControlTokens, end_tokens: frozenset[int]) -> None:
        self._control_tokens, self._end_tokens = control_tokens, end_tokens

    def for_reply(self, syntax: Syntax, functions: Sequence[Function], constraints: Constraints) -> Grammar:
        """Reasoning, then calls to `functions` or else an answer: JSON if there is a schema, or any text."""
        if (
            len(json.dumps([constraints.schema, *(function.parameters for function in functions)]))
            > MAX_SCHEMA_CHARACTERS
        ):
            raise RequestError(f"schemas to enforce may take {MAX_SCHEMA_CHARACTERS:,} characters together")
        lark, endings = Lark(self._control_tokens.ids), []
        must_call, answer = constraints.calls == "required", constraints.schema
        free_text = not must_call and not constraints.shapes_answer
        if answer is not None and not must_call:
            endings.append(lark.json(answer, strict=constraints.strict))
        if constraints.pattern is not None and not must_call:
            endings.append(lark.regex(constraints.pattern))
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
        if not self._end_tokens:
            raise RequestError("structured output needs a model that has an end token")
        source = lark.source(start)
        is_error, problems = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(source))
        if is_error:
            raise unenforceable(problems[0])
        return Grammar(source, self._end_tokens)

    def _plain_text(self, lark: Lark, syntax: Syntax) -> str:
        """Text that holds no call."""
        if syntax.calls and syntax.calls.bare:
            return r"/\s{0,2}([^{\s](?s:.*))?/"
        if not syntax.calls or syntax.calls.opening in self._control_tokens.ids:
            return ANY_TEXT
        return lark.rule(f"~({ANY_TEXT} {lark.exactly(syntax.calls.opening)} {ANY_TEXT})", "PLAIN")
