"""Builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

type Schema = dict[str, Any]

# Exactly one space after each comma and colon, and no other white space, so that none can go on for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"


class Lark:
    """Each method returns an expression, and adds whatever rules that needs."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._rules: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def name(self) -> str:
        self._rules.append("")
        return f"r{len(self._rules)}"

    def rule(self, body: str, name: str | None = None) -> str:
        name = name or self.name()
        self._rules.append(f"{name}: {body}")
        return name

    def exactly(self, *texts: str) -> str:
        """One after another. A marker is its token, where the vocabulary has one."""
        ids = self._marker_ids
        return " ".join(f"<[{ids[text]}]>" if text in ids else json.dumps(text, ensure_ascii=False) for text in texts)

    def text_until(self, end: str) -> str:
        """Any text, up to and with the first `end`."""
        if end in self._marker_ids:
            return f"{ANY_TEXT} {self.exactly(end)}"
        name = self.name()
        self.rule(f"{ANY_TEXT} {self.exactly(end)}", f"{name}[lazy]")
        return name

    def regex(self, pattern: str) -> str:
        """Characters that would end the literal are written by their codes, whether or not they were escaped."""

        def coded(match: re.Match[str]) -> str:
            return f"\\x{ord(match[1]):02x}" if match[1] else match[0]

        return "/(?:" + re.sub(r"\\?([/\n\r])|\\.", coded, pattern) + ")/"

    def json(self, schema: Schema | bool, *, strict: bool) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        fields = schema if isinstance(schema, dict) else {}
        return self.rule("%json " + json.dumps(fields | {"x-guidance": _JSON_OPTIONS | {"lenient": not strict}}))


def one_of(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


def resolved(schema: Any, root: Schema) -> Schema:
    """Follows a reference into the root's definitions, and carries those along."""
    definitions = {key: root[key] for key in ("$defs", "definitions") if isinstance(root.get(key), dict)}
    fields = schema if isinstance(schema, dict) else {}
    _, section, name = ["", "", "", *str(fields.get("$ref", "")).split("/")][-3:]
    target = definitions.get(section, {}).get(name)
    return (target if isinstance(target, dict) else fields) | definitions


def properties_of(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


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
