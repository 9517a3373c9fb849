"""The grammars that the engine holds a reply to: for its calls alone, or for the whole of it."""

import json
import re
from collections.abc import Mapping, Sequence

from hotzone.models.control_tokens import ControlTokens
from hotzone.models.tokenizer import TokenBytes
from hotzone.server.chat.reply.parsing import Syntax, thought_start
from hotzone.server.chat.reply.prose import FENCES
from hotzone.server.chat.reply.tool_formats.base import LINE_START, CallFormat, Function
from hotzone.server.chat.reply.tool_formats.lark import ANY_TEXT, GAP, Lark, one_of, properties_of
from hotzone.server.chat.reply.tool_formats.source import TOKEN_SIGN
from hotzone.server.chat.types import Constraints
from hotzone.server.engine.output.grammar import problem_of, unenforceable
from hotzone.server.engine.request import Grammar, RequestError, Trigger

MAX_SCHEMA_CHARACTERS = 500_000
MAX_PROPERTIES = 5000
"""The time to compile an object grows with the square of this."""
_INDENT = rf"{LINE_START}[ \t]*"
_CODE = [(rf"{_INDENT}{fence}(?=`*[^`\n]*\n)", _INDENT + fence) for fence in FENCES]


class Grammars:
    def __init__(self, control_tokens: ControlTokens, token_bytes: TokenBytes, end_tokens: frozenset[int]) -> None:
        self._control_tokens, self._end_tokens = control_tokens, end_tokens
        self._special = {
            marker: token for marker, token in control_tokens.ids.items() if not token_bytes.as_text(token)
        }

    def for_calls(self, syntax: Syntax, form: CallFormat, spellings: Mapping[int, bytes]) -> Grammar:
        """It holds each call that the model opens, and leaves alone text, reasoning and calls that are shown as code.

        No schema goes into it, so it is quick to compile, and no schema can fail it.
        """

        def spelt(marker: str) -> str:
            return TOKEN_SIGN * (marker in syntax.token_markers) + marker

        asides = list(_CODE)
        if thinking := syntax.thinking:
            opening = f"(?<!`){re.escape(spelt(thinking.opening))}(?={thought_start(thinking)})"
            asides.insert(0, (opening, re.escape(spelt(thinking.closing))))
        pattern = f"(?<!`)(?:{form.trigger(spelt)})"
        trigger = Trigger(pattern, tuple(asides), syntax.starts_in_thought, tuple(spellings.items()))
        # The token that ends a call may go on into the text after it.
        lark = Lark(self._special)
        start = f"{form.preamble(lark)} {form.loose_call(lark, list(syntax.functions))} {ANY_TEXT}"
        return Grammar(lark.source(start), frozenset(), trigger)

    def for_reply(self, syntax: Syntax, constraints: Constraints, *, may_think: bool) -> Grammar:
        """Reasoning, then calls or else an answer: JSON if there is a schema, or any text."""
        functions = list(syntax.functions.values())
        strict = [function for function in functions if function.strict]
        if len(json.dumps([constraints.schema, *(function.parameters for function in strict)])) > MAX_SCHEMA_CHARACTERS:
            raise RequestError(f"schemas to enforce may take {MAX_SCHEMA_CHARACTERS:,} characters together")
        owners = [(f"the strict tool {function.name!r}", function.parameters) for function in strict]
        for owner, schema in [("the answer", constraints.schema), *owners]:
            if _most_properties(schema) > MAX_PROPERTIES:
                raise RequestError(f"the schema of {owner} has an object of more than {MAX_PROPERTIES:,} properties")
        lark, endings = Lark(self._control_tokens.ids), []
        must_call, answer = constraints.calls == "required", constraints.schema
        free_text = not must_call and not constraints.shapes_answer
        if answer is not None and not must_call:
            endings.append(lark.json(answer, strict=constraints.strict))
        if constraints.pattern is not None and not must_call:
            endings.append(lark.regex(constraints.pattern))
        if (form := syntax.calls) and functions:
            choices = [form.strict_call(lark, function) for function in strict]
            if names := [function.name for function in functions if not function.strict]:
                choices.append(form.loose_call(lark, names))
            opened = f"{lark.exactly(form.opening)} {form.preamble(lark)}"
            lead = "" if form.bare else form.text_before_call(lark) if free_text else opened
            endings.append(f"{lead} {form.calls(lark, lark.rule(one_of(choices)), several=constraints.several_calls)}")
        if free_text:
            endings.append(self._plain_text(lark, syntax))
        start = lark.rule(one_of(endings))
        if may_think and (thinking := syntax.thinking):
            thought = f"{lark.text_until(thinking.closing)} {'' if free_text else GAP}"
            if syntax.starts_in_thought:
                start = f"{thought} {start}"
            elif not free_text or thinking.opening in self._control_tokens.ids:  # else it passes as text
                start = f"({lark.exactly(thinking.opening)} {thought})? {start}"
        if not self._end_tokens:
            raise RequestError("structured output needs a model that has an end token")
        if problem := problem_of(source := lark.source(start)):
            self._refuse_by_name(syntax.calls, strict)
            raise unenforceable(problem)
        return Grammar(source, self._end_tokens)

    def _refuse_by_name(self, form: CallFormat | None, functions: Sequence[Function]) -> None:
        for function in functions:
            lark = Lark(self._control_tokens.ids)
            if form and (problem := problem_of(lark.source(form.strict_call(lark, function)))):
                raise RequestError(f"the tool {function.name!r} is strict, but {unenforceable(problem)}")

    def _plain_text(self, lark: Lark, syntax: Syntax) -> str:
        """Text that holds no call."""
        if syntax.calls and syntax.calls.bare:
            return r"/\s{0,2}([^{\s](?s:.*))?/"
        if not syntax.calls or syntax.calls.opening in self._control_tokens.ids:
            return ANY_TEXT
        return lark.rule(f"~({ANY_TEXT} {lark.exactly(syntax.calls.opening)} {ANY_TEXT})", "PLAIN")


def _most_properties(schema: object) -> int:
    if isinstance(schema, dict):
        return max(len(properties_of(schema)), _most_properties(list(schema.values())))
    return max(map(_most_properties, schema), default=0) if isinstance(schema, list) else 0
