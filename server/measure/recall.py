"""Did compression keep what a recorded agent went on to use?"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hotzone.compression.conversation import Message, leaves

_WORD = re.compile(r"[A-Za-z_]\w{3,}|\d{2,}", re.ASCII)
_SHORTEST_QUOTE = 20


class Recall(NamedTuple):
    kept: int
    facts: int


def _arguments(message: Message) -> list[str]:
    return [str(leaf) for call in message.tool_calls for leaf in leaves(call.values)]


def _said(messages: Sequence[Message]) -> str:
    return "\n".join(text for message in messages for text in (message.content, *_arguments(message)))


def recall(history: Sequence[Message], reply: Message, prompt: str) -> Recall:
    """A fact is a word, a number or a line quoted in a call that the reply can only have taken from tool output."""
    from_tools = _said([message for message in history if message.role == "tool"])
    from_others = _said([message for message in history if message.role != "tool"])
    words = (
        set(_WORD.findall(_said([reply])))
        .intersection(_WORD.findall(from_tools))
        .difference(_WORD.findall(from_others))
    )
    quotes = {
        line
        for line in map(str.rstrip, "\n".join(_arguments(reply)).splitlines())
        if len(core := line.lstrip()) >= _SHORTEST_QUOTE
        and " " in core
        and line in from_tools
        and core not in from_others
    }
    kept = len(words.intersection(_WORD.findall(prompt))) + sum(quote in prompt for quote in quotes)
    return Recall(kept, len(words) + len(quotes))
