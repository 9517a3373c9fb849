"""Headroom's compressor in place of the default folds. It needs `pip install headroom-ai`.

hotzone eval --compressor examples.headroom_compressor:shorten
"""

from headroom import compress

from hotzone.compression.conversation import ToolCall
from hotzone.compression.openai_format import write_call


def shorten(text: str, call: ToolCall | None) -> str:
    """Headroom takes a conversation, and treats a result according to the tool that gave it."""
    asked = [{"role": "assistant", "content": None, "tool_calls": [write_call(call)]}] if call else []
    messages = [*asked, {"role": "tool", "tool_call_id": call.id if call else "", "content": text}]
    # Every result is the newest when it is compressed, and Headroom's model for prose would be a large download.
    result = compress(messages, protect_recent=0, kompress_model="disabled")
    return result.messages[-1]["content"]
