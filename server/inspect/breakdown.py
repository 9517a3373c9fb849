"""What fills a prompt."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from hotzone.compression.conversation import Conversation, Message, ToolCall, with_calls
from hotzone.models.control_tokens import unescape
from hotzone.server.chat.prompt import echoes
from hotzone.server.chat.prompt.abilities import PROBE_TOOL
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.types import Turn

CROWDED = 0.7
"""The share of the window past which people are warned."""
_TITLES = {
    "system": "System prompt",
    "definition": "Tool definitions",
    "user": "User",
    "assistant": "Assistant",
    "tool": "Tool results",
    "template": "Template",
}
_PREVIEW = 120  # characters


class Contents(NamedTuple):
    """What a turn's prompt was made of."""

    conversation: Conversation
    """As the model got it."""
    sent: Mapping[int, Message]
    """By their place in that, the tool results that the client sent in a longer form."""
    variables: Mapping[str, Any]
    prompt_tokens: int

    @classmethod
    def of(cls, turn: Turn) -> "Contents":
        compressed, builder = turn.plan.compressed.conversation, turn.builder
        pairs = zip(compressed.messages, turn.request.conversation.messages, strict=True)
        originals = {id(given): sent for given, sent in pairs if given is not sent}
        messages = echoes.restore(compressed, builder.ours).messages
        sent = {place: originals[id(given)] for place, given in enumerate(messages) if id(given) in originals}
        return cls(Conversation(messages, builder.tools), sent, builder.variables, len(turn.prompt.tokens))


@dataclass(frozen=True)
class Part:
    kind: str
    name: str
    """Of the tool, if there is one."""
    place: int | None
    """Among the messages that the model got."""
    tokens: int
    original_tokens: int
    preview: str


def breakdown(contents: Contents, template: ChatTemplate, window: int) -> dict[str, Any]:
    """As JSON. Each part is counted by itself, and what is left of the prompt is the template's own."""
    parts = [*_definitions(contents, template), *_messages(contents, template)]
    totals = Counter(dict.fromkeys(_TITLES, 0))
    for part in parts:
        totals[part.kind] += part.tokens
    # A template may write calls in fewer tokens than JSON takes.
    rest = contents.prompt_tokens - totals.total()
    totals["template" if rest >= 0 else "assistant"] += rest
    return {
        "prompt_tokens": contents.prompt_tokens,
        "window": window,
        "crowded": contents.prompt_tokens > CROWDED * window,
        "kinds": [{"kind": kind, "title": _TITLES[kind], "tokens": tokens} for kind, tokens in totals.items()],
        "parts": [asdict(part) for part in parts],
    }


def _definitions(contents: Contents, template: ChatTemplate) -> Iterator[Part]:
    """Each takes what it adds beside another tool, in the template's own way of writing them."""
    alone = Conversation((Message.of("user", "?"),), (PROBE_TOOL,))

    def size(conversation: Conversation) -> int:
        return len(template.control_tokens.encode(template.render(conversation, contents.variables)))

    base = size(alone) if contents.conversation.tools else 0
    for tool in contents.conversation.tools:
        function, tokens = tool["function"], size(replace(alone, tools=(PROBE_TOOL, tool))) - base
        yield Part("definition", function["name"], None, tokens, tokens, preview(str(function.get("description", ""))))


def _messages(contents: Contents, template: ChatTemplate) -> Iterator[Part]:
    messages, rendered, count = contents.conversation.messages, "", template.control_tokens.count
    if any(message.reasoning for message in messages):  # the template may drop it
        rendered = unescape(template.render(contents.conversation, contents.variables, "closed"))
    unread = len(rendered)
    kept = {}
    for place, message in reversed(list(enumerate(messages))):
        if message.reasoning and (found := rendered.rfind(message.reasoning.strip(), 0, unread)) >= 0:
            kept[place], unread = message.reasoning, found
    for place, (message, call) in enumerate(with_calls(messages)):
        texts = [text for text in (message.content, *map(_spelt, message.tool_calls), kept.get(place)) if text]
        tokens, sent = sum(map(count, texts)), contents.sent.get(place)
        name = call.name if call else (message.name or "") if message.role == "tool" else ""
        shown = preview(_spelt(call) if call else " ".join(text[:_PREVIEW] for text in texts))
        yield Part(message.role, name, place, tokens, count(sent.content) if sent else tokens, shown)


def _spelt(call: ToolCall) -> str:
    return f"{call.name} {json.dumps(call.values, ensure_ascii=False)}"


def preview(text: str) -> str:
    line = " ".join(text[: 4 * _PREVIEW].split())
    return line if len(line) <= _PREVIEW else line[: _PREVIEW - 1] + "…"
