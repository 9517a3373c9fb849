"""The tool with which the model gets elided text back. The server answers it, from the originals in the request."""

from hotzone.compression.conversation import Tool, ToolCall
from hotzone.compression.forms import Compressed
from hotzone.compression.pipeline import TokenCounter

RETRIEVE = "hotzone_retrieve"
MAX_EXCHANGES = 3

DEFINITION: Tool = {
    "type": "function",
    "function": {
        "name": RETRIEVE,
        "description": "Show lines omitted from a tool result, by the id in their marker.",
        "parameters": {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]},
    },
}


def answer(call: ToolCall, compressed: Compressed, room: int, count: TokenCounter) -> str:
    """At most `room` tokens."""
    identifier = str(call.values.get("id")).removeprefix("id").strip()
    text = compressed.omitted_text(identifier)
    if text is None:
        return "No omitted lines have that id. An id is written like 3.21."
    note = "\n[the rest does not fit the context]"
    end = min(len(text), 32 * room)
    while end > 0 and (tokens := count(text[:end])) > room:
        end = end * room * 9 // (tokens * 10)
    return text if end == len(text) else text[:end] + note
