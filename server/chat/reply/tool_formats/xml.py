"""Calls of Qwen3.5 and Qwen3-Coder. A value is bare text, so only its schema says whether it is a string."""

import json
from collections.abc import Callable, Collection, Sequence

from hotzone.server.chat.reply.tool_formats.base import LINE_START, CallFormat, Calls, Function, after_tag
from hotzone.server.chat.reply.tool_formats.json_grammar import BLANK
from hotzone.server.chat.reply.tool_formats.lark import (
    ANY_TEXT,
    Lark,
    Schema,
    alternatives,
    is_required,
    listed_values,
    one_of,
    properties_of,
    resolved,
    types_of,
)
from hotzone.server.chat.reply.tool_formats.source import END, TOKEN_SIGN, Reading, Sink, Source, either_way
from hotzone.server.chat.reply.tool_formats.values import escaped, literal, repaired

_END = "\n</parameter>"
_FUNCTION, _CLOSING = "<function=", "</tool_call>"


def _as_json(text: str, kinds: set[str]) -> str | None:
    """None for an empty value of a type that has none: the model means to leave it out."""
    word = text.strip()
    if not word and kinds and "string" not in kinds:
        return "null" if "null" in kinds else None
    spelt = literal(word.lower() if "boolean" in kinds and word.lower() in ("true", "false") else word) or repaired(
        word
    )
    # Without a type to go by, text that only resembles JSON stays text.
    if spelt and (kinds or spelt == word or word.isalpha()):
        kind = {"{": "object", "[": "array", "n": "null", "t": "boolean", "f": "boolean"}.get(spelt[0], "number")
        if "string" not in kinds or kind in kinds or ("integer" in kinds and spelt.lstrip("-").isdigit()):
            return spelt
    return f'"{escaped(text)}"'


def _opens_one_of(source: Source, keys: Collection[str]) -> Reading[bool]:
    """Whether a line starts that opens one of these parameters."""
    return bool(keys) and (yield from source.next_match(r"\n<parameter=([^>\n]*+)[>\n]")) in keys


class XmlCalls(CallFormat):
    opening, closing = "<tool_call>", _CLOSING
    markers = (_CLOSING,)
    untagged = _FUNCTION

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        yield from source.skip()
        if not (yield from source.accept(_FUNCTION)):
            return
        name, end = yield from source.read_until(">", "\n")
        if not (end and (name := name.strip())):
            return
        calls.start(name)
        function = calls.functions.get(name, Function(name, {}, strict=False))
        root, separator = function.parameters, ""
        # A strict grammar leaves no tag out, so whatever looks like one inside a value is part of the value.
        awaited = set() if function.strict else set(properties_of(root))
        calls.arguments("{")
        while True:
            yield from source.skip()
            if not (yield from source.accept("<parameter=")):
                break
            key, end = yield from source.read_until(">", "\n")
            if end == ">":
                yield from source.accept("\n")
            awaited.discard(key := key.strip())
            lead, kinds = f'{separator}"{escaped(key)}": ', types_of(key, root)
            if kinds == {"string"}:
                calls.arguments(lead + '"')
                if not (yield from self._read_value(source, lambda text: calls.arguments(escaped(text)), awaited)):
                    return
                calls.arguments('"')
            else:
                parts: list[str] = []
                if not (yield from self._read_value(source, parts.append, awaited)):
                    return
                if (value := _as_json("".join(parts), kinds)) is None:
                    continue
                calls.arguments(lead + value)
            separator = ", "
        if (yield from source.ahead(rf"</function|{either_way(_CLOSING)}|{END}")):
            calls.arguments("}")
            calls.finish()
            if (yield from source.accept("</function")):
                yield from source.accept(">")
            yield from source.skip()

    def _read_value(self, source: Source, sink: Sink, awaited: Collection[str]) -> Reading[bool]:
        """Returns whether it was whole. A tag ends the value only if what follows could follow a value."""
        closed = rf"\n?</parameter>?+\s*+(?:<parameter=|</function|{either_way(_CLOSING)}|{END})"
        ended = rf"</function>\s*+(?:{either_way(self.opening)}|{_FUNCTION}|{self.end_of_call})"
        over = rf"\n?(?:{ended}|(?!{END})(?:{self.end_of_call}))"
        while (yield from source.stream_before(sink, "\n", "<", TOKEN_SIGN)):
            if (yield from source.ahead(closed)):
                yield from source.read_until("</parameter")
                yield from source.accept(">")
                return True
            if (yield from source.ahead(over)) or (yield from _opens_one_of(source, awaited)):
                return True
            sink(source.take(1))
        return False

    def strict_call(self, lark: Lark, function: Function) -> str:
        root, parts = function.parameters, [lark.exactly(f"{function.name}>\n")]
        for key, schema in properties_of(root).items():
            choices = alternatives(resolved(schema, root), root)
            value = one_of([self._value(lark, choice) for choice in choices])
            parameter = lark.exactly(f"<parameter={key}>\n") + f" {value} " + lark.exactly("\n")
            parts.append(parameter if is_required(key, root) else f"({parameter})?")
        return " ".join([*parts, lark.exactly("</function>\n", "</tool_call>")])

    def loose_call(self, lark: Lark, names: Sequence[str]) -> str:
        """A value may hold anything, so after the first parameter's tag only the call's end is held to."""
        head = lark.terminal(rf"{lark.any_of(names)} /[>\n]/")
        body = lark.terminal(rf'/{BLANK}/ ("<parameter=" {ANY_TEXT})? ("</function>" /{BLANK}/ | "{_CLOSING}")')
        return f"{head} {body} {lark.marker(_CLOSING)}?"

    def preamble(self, lark: Lark) -> str:
        return lark.terminal(f'/{BLANK}/ "{_FUNCTION}"')

    def text_before_call(self, lark: Lark) -> str:
        """A call that lacks its opening is read too, so it has to be held like any other."""
        untagged = lark.shortest(rf'/((?s:.*)\n)?[ \t]*/ "{_FUNCTION}"')
        return one_of([super().text_before_call(lark), untagged])

    def trigger(self, spelt: Callable[[str], str]) -> str:
        return after_tag(spelt(self.opening), _FUNCTION) + rf"|{LINE_START}(?={_FUNCTION}[^>\n]*>)"

    def _value(self, lark: Lark, schema: Schema) -> str:
        if values := listed_values(schema):
            return one_of(
                [lark.exactly((value if isinstance(value, str) else json.dumps(value)) + _END) for value in values]
            )
        if schema.get("type", "string") == "string":
            return lark.text_until(_END)
        return f"{lark.json(schema, strict=True)} {lark.exactly(_END)}"
