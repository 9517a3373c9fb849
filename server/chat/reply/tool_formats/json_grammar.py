r"""Grammars for a call's arguments in JSON.

To forbid a token inside a string is to choose another value for the model: with `\d` ruled out, it writes `\n` or
ends the string. So strings are left as the model writes them, and `values.ValueReader` turns them into valid JSON.
"""

import json

from hotzone.server.chat.reply.tool_formats.lark import (
    Lark,
    Schema,
    in_order,
    is_required,
    one_of,
    properties_of,
    resolved,
)

BLANK = r"[ \t\r\n]{0,64}"
"""White space is bounded, so that none can go on for ever."""
_OPEN_STRING = r'"([^"\\]|\\(?s:.))*'
_STRING = f'/{_OPEN_STRING}"/'
_SCALAR = r"/[-+.0-9][-+*\/^().0-9A-Za-z_]{0,400}|true|false|null|True|False|None/"
_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
"""The keywords that rule no value out."""


class LooseJson:
    """The rules for any object. What is outside its strings is held to JSON."""

    def __init__(self, lark: Lark, closing: str | None) -> None:
        # Each lexeme takes the white space before it, so the first other character settles which one it is.
        def spaced(pattern: str) -> str:
            return lark.terminal(f"/{BLANK}/ {pattern}")

        def rest_unless(expected: str) -> str:
            return spaced(rf"/[^ \t\r\n{expected}](?s:.*)\}}[\]\s]*/")

        string, comma, colon = spaced(_STRING), spaced('","'), spaced('":"')
        brace, bracket, value, slipped_value = spaced('"{"'), spaced('"["'), lark.name(), lark.name()
        members = lark.rule(f"{brace} ({string} {colon} {value} {comma})*")
        items = lark.rule(f"{bracket} ({value} {comma})*")
        self.object = lark.rule(f"""{members} ({string} {colon} {value})? {spaced('"}"')}""")
        lark.rule(one_of([string, spaced(_SCALAR), self.object, f"""{items} {value}? {spaced('"]"')}"""]), value)

        self.arguments = one_of([self.object, spaced(r'/"\{([^"\\]|\\.)*"|null/')])
        """Some models write the object inside a string."""
        after_value = f"{string} {colon} ({slipped_value} | {string} {rest_unless(',}')})"
        self.slipped = lark.rule(f"{members} ({string} {rest_unless(':')} | {after_value})")
        """An object up to a quote that was meant as text, and then anything: the grammar has lost its place."""
        choices = [self.slipped, f"""{items} ({slipped_value} | {string} {rest_unless(r",\]")})"""]
        # A string may also run on to the end of the call, because its quote is missing or follows a backslash.
        ending = rf"/\}}\s*/ {json.dumps(closing)}" if closing else r'/\\"\}+\]?/'
        choices.append(spaced(f"/{_OPEN_STRING}/ {ending}"))
        lark.rule(one_of(choices), slipped_value)


def strict_arguments(lark: Lark, schema: Schema) -> str:
    """An object that follows the schema. An argument that may be any string is as free as in `LooseJson`."""
    properties = {key: resolved(value, schema) for key, value in properties_of(schema).items()}
    free = {key for key, value in properties.items() if _is_any_string(value)}
    if not free or not _is_only_properties(schema):
        return lark.json(schema, strict=True)
    members = [
        (
            lark.exactly(json.dumps(key, ensure_ascii=False) + ": ")
            + f" {_STRING if key in free else lark.json(value, strict=True)}",
            is_required(key, schema),
        )
        for key, value in properties.items()
    ]
    return f'"{{" {in_order(lark, members, ", ")} "}}"'


def _is_any_string(schema: Schema) -> bool:
    return schema.keys() - _NOTES == {"type"} and schema["type"] == "string"


def _is_only_properties(schema: Schema) -> bool:
    """Whether each property can be enforced by itself. A reference to anything but a definition needs the whole."""
    properties, text = properties_of(schema), json.dumps(schema)
    required = schema.get("required", [])
    return (
        schema.keys() - _NOTES <= {"type", "properties", "required", "additionalProperties"}
        and not schema.get("additionalProperties")
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(isinstance(value, dict) and ("$ref" not in value or len(value) == 1) for value in properties.values())
        and text.count('"$ref": ') == text.count('"$ref": "#/$defs/') + text.count('"$ref": "#/definitions/')
    )
