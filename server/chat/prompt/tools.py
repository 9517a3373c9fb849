"""A request's tools: in the order that the model first saw, and as functions to parse and enforce calls by."""

from collections.abc import Sequence

from hotzone.compression.conversation import Tool, digest
from hotzone.server.chat.reply.tool_formats.base import Function
from hotzone.server.chat.sessions.outline import Outline
from hotzone.server.chat.sessions.records import Records


def as_first_seen(tools: Sequence[Tool], outline: Outline, records: Records) -> tuple[Tool, ...]:
    """Clients send the same tools, and the keys of their schemas, in varying order."""
    if not tools:
        return ()
    names = [outline.tools[tool["function"]["name"]] for tool in tools]
    together = digest(*sorted(names))
    if known := records.tools("tools", together):
        return known
    seen = set(records.known("tool", names))
    result = tuple(
        (*records.tools("tool", name), tool)[0] if name in seen else tool
        for name, tool in zip(names, tools, strict=True)
    )
    with records.writing():
        for name, tool in zip(names, result, strict=True):
            records.put_tools("tool", name, [tool])
        records.put_tools("tools", together, result)
    return result


def functions_of(tools: Sequence[Tool]) -> dict[str, Function]:
    definitions = (tool["function"] for tool in tools)
    return {
        fields["name"]: Function(
            fields["name"], (fields.get("parameters") or {}) | {"type": "object"}, bool(fields.get("strict"))
        )
        for fields in definitions
    }
