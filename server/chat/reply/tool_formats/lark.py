"""Builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from hotzone.server.engine.request import RequestError

type Schema = dict[str, Any]

# Exactly one space after each comma and colon, and no other white space, so that none can go on for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_MAX_REFERENCES = 8  # In a row, which also ends a circle of them.
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_CHARACTERS = 10_000_000
"""Of one grammar. References can make it far longer than its schemas."""
_DEFINITIONS = ("$defs", "definitions")
ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"


class Lark:
    """Each method returns an expression, and adds whatever rules that needs."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._rules: list[str] = []
        self._characters = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def name(self) -> str:
        self._rules.append("")
        return f"r{len(self._rules)}"

    def rule(self, body: str, name: str | None = None) -> str:
        """Raises RequestError if the grammar grows too long."""
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise RequestError(f"the schemas to enforce take more than {_MAX_CHARACTERS:,} characters as a grammar")
        name = name or self.name()
        self._rules.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        """One lexeme, made of literals, patterns and other terminals."""
        return self.rule(body, self.name().upper())

    def any_of(self, texts: Iterable[str]) -> str:
        return self.terminal(" | ".join(json.dumps(text, ensure_ascii=False) for text in texts))

    def marker(self, text: str) -> str:
        """As its token or in letters."""
        return one_of(sorted({self.exactly(text), json.dumps(text)}))

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_ids

    def exactly(self, *texts: str) -> str:
        """One after another. A marker is its token, where the vocabulary has one."""
        ids = self._marker_ids
        return " ".join(f"<[{ids[text]}]>" if text in ids else json.dumps(text, ensure_ascii=False) for text in texts)

    def text_until(self, end: str) -> str:
        """Any text, up to and with the first `end`."""
        if end in self._marker_ids:
            return f"{ANY_TEXT} {self.exactly(end)}"
        return self.shortest(f"{ANY_TEXT} {self.exactly(end)}")

    def shortest(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        name = self.name()
        self.rule(body, f"{name}[lazy]")
        return name

    def regex(self, pattern: str) -> str:
        """Characters that would end the literal are written by their codes, whether or not they were escaped."""

        def coded(match: re.Match[str]) -> str:
            return f"\\x{ord(match[1]):02x}" if match[1] else match[0]

        return "/(?:" + re.sub(r"\\?([/\n\r])|\\.", coded, pattern) + ")/"

    def json(self, schema: Schema | bool, *, strict: bool) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        fields = _without_unused_definitions(schema) if isinstance(schema, dict) else {}
        return self.rule("%json " + json.dumps(fields | {"x-guidance": _JSON_OPTIONS | {"lenient": not strict}}))


def _without_unused_definitions(schema: Schema) -> Schema:
    """Each property's rule has its own copy of the definitions, so all of them in each would grow with the square."""
    kept = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
    waiting: list[object] = list(kept.items())
    while waiting:
        match waiting.pop():
            case ("$ref", str(reference)):
                match unquote(reference).split("/"):
                    case ["#", group, name, *_] if group in _DEFINITIONS and name in _object_at(schema, group):
                        if name not in kept.setdefault(group, {}):
                            kept[group][name] = schema[group][name]
                            waiting.append(schema[group][name])
                    case _:  # An anchor or the like may need any of them.
                        return schema
            case dict(fields):
                waiting += fields.items()
            case [*items]:
                waiting += items
    return kept


def _object_at(schema: Schema, key: str) -> Schema:
    found = schema.get(key)
    return found if isinstance(found, dict) else {}


def one_of(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


def in_order(lark: Lark, members: Sequence[tuple[str, bool]], comma: str) -> str:
    """The members of an object, each with whether it is required.

    It is built by halves, because llguidance overflows its stack on a chain of a few thousand rules.
    """

    def of(part: Sequence[tuple[str, bool]]) -> tuple[str, str, bool]:
        """At least one of them with no comma before it; what may follow an earlier one; whether any is required."""
        if len(part) == 1:
            member, required = part[0]
            return member, f'("{comma}" {member}){"" if required else "?"}', required
        first, later, required = of(part[: len(part) // 2])
        next_first, next_later, next_required = of(part[len(part) // 2 :])
        first = f"{first} {next_later}" if required else f"{first} {next_later} | {next_first}"
        return lark.rule(first), lark.rule(f"{later} {next_later}"), required or next_required

    if not members:
        return ""
    first, _, required = of(members)
    return first if required else f"({first})?"


def resolved(schema: Any, root: Schema) -> Schema:
    """Follows references to any place in the root, and carries the root's definitions along."""
    fields = schema if isinstance(schema, dict) else {}
    for _ in range(_MAX_REFERENCES):
        if not (isinstance(reference := fields.get("$ref"), str) and (target := _pointed_at(reference, root))):
            break
        fields = target
    return fields | {key: root[key] for key in _DEFINITIONS if isinstance(root.get(key), dict)}


def _pointed_at(reference: str, root: Schema) -> Schema | None:
    document, *steps = unquote(reference).split("/")
    place: Any = root if document == "#" else None
    for step in steps:
        children = {str(n): child for n, child in enumerate(place)} if isinstance(place, list) else place
        place = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
    return place if isinstance(place, dict) else None


def properties_of(schema: Schema) -> Schema:
    return _object_at(schema, "properties")


def is_required(key: str, schema: Schema) -> bool:
    return isinstance(schema.get("required"), list) and key in schema["required"]


def alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """Schemas of one type each."""
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            return [resolved(choice, root) for choice in schema[keyword]]
    kinds = schema.get("type")
    return [schema | {"type": kind} for kind in kinds] if isinstance(kinds, list) else [schema]


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def types_of(key: str, root: Schema) -> set[str]:
    """The types that a property may have. Empty if anything goes."""
    kinds, waiting, seen = set[str](), [properties_of(root).get(key)], set[int]()
    while waiting:  # Choices may be nested, as zod writes a value that is optional and nullable.
        choice = resolved(waiting.pop(), root)
        kinds |= {_TYPES.get(type(value), "string") for value in listed_values(choice) or ()}
        stated = choice.get("type")
        kinds |= {kind for kind in (stated if isinstance(stated, list) else [stated]) if isinstance(kind, str)}
        for inner in map(choice.get, ("anyOf", "oneOf", "allOf")):
            if isinstance(inner, list) and id(inner) not in seen:
                seen.add(id(inner))
                waiting += inner
    return kinds | ({"integer"} if "number" in kinds else set())
