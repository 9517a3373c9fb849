"""How each model family writes tool calls: to be read as they stream, and to be enforced by a grammar."""

from hotzone.server.chat.reply.tool_formats.base import CallFormat
from hotzone.server.chat.reply.tool_formats.gemma import GemmaCalls
from hotzone.server.chat.reply.tool_formats.json_calls import (
    BareJsonCalls,
    MistralCalls,
    MistralListCalls,
    TaggedJsonCalls,
)
from hotzone.server.chat.reply.tool_formats.xml import XmlCalls

# What shows each format in a rendered call. The first that matches is taken.
_SIGNS: list[tuple[str, CallFormat]] = [
    ("<function=", XmlCalls()),
    ("<|tool_call>call:", GemmaCalls()),
    ("[ARGS]", MistralCalls()),
    ("[TOOL_CALLS]", MistralListCalls()),
    ('<tool_call>\n{"', TaggedJsonCalls()),
    ('"parameters": {', BareJsonCalls()),
]
GENERIC = TaggedJsonCalls()


def format_of(rendered_call: str) -> CallFormat | None:
    return next((found for sign, found in _SIGNS if sign in rendered_call), None)
