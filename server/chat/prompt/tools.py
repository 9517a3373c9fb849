"""A request's tools: in the order that the model first saw, and as functions to parse and enforce calls by."""

import json
from collections.abc import Sequence

from hotzone.compression.conversation import Tool, digest
from hotzone.compression.records import Records
from hotzone.server.chat.reply.tool_formats.base import Function
from hotzone.server.chat.sessions.history import Outline


def as_first_seen(tools: Sequence[Tool], outline: Outline, records: Records) -> tuple[Tool, ...]:
    """Clients send the same tools, and the keys of their schemas, in varying order."""
    if not tools:
        return ()
    names = [outline.tools[tool["function"]["name"]] for tool in tools]
    together = digest(*sorted(names))
    if known := records.get("tools", together):
        return known
    result = tuple(records.get("tool", name) or tool for name, tool in zip(names, tools, strict=True))
    sizes = [8 * len(json.dumps(tool)) for tool in result]
    for name, tool, size in zip(names, result, sizes, strict=True):
        records.put("tool", name, value=tool, size=size)
    records.put("tools", together, value=result, size=sum(sizes))
    return result


def functions_of(tools: Sequence[Tool]) -> dict[str, Function]:
    definitions = (tool["function"] for tool in tools)
    return {
        fields["name"]: Function(
            fields["name"], (fields.get("parameters") or {}) | {"type": "object"}, bool(fields.get("strict"))
        )
        for fields in definitions
    }
