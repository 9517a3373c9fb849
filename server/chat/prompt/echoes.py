"""Reply replay: when a client echoes a reply of ours, the prompt gets the tokens that were generated.

A fresh tokenisation of the echo would differ from them, and everything after it would be computed again.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from hotzone.compression.conversation import Conversation, Message
from hotzone.models.control_tokens import ControlTokens, unescape
from hotzone.server.chat.prompt.retrieval import RETRIEVE
from hotzone.server.chat.sessions.outline import Generated
from hotzone.server.chat.sessions.records import Records


class Splice(NamedTuple):
    start: int
    stop: int
    generated: Generated


def text_digest(rendered: str) -> bytes:
    return hashlib.sha256(unescape(rendered).encode()).digest()


def find_echoes(
    conversation: Conversation, prefixes: Sequence[bytes], records: Records
) -> dict[int, tuple[Generated, ...]]:
    """By message index, the replies that are ours. A reply is named by the prefix that ends with it."""
    replies = {prefixes[n + 1]: n for n, message in enumerate(conversation.messages) if message.role == "assistant"}
    found = records.replies(replies)
    return {index: found[name] for name, index in replies.items() if name in found}


def restore(conversation: Conversation, ours: dict[int, tuple[Generated, ...]]) -> Conversation:
    """Each echo in the form that we wrote it, with the exchanges that the client never saw."""
    messages: list[Message] = []
    for index, echo in enumerate(conversation.messages):
        if index not in ours:
            messages.append(echo)
            continue
        ids = (call.id for call in echo.tool_calls)  # the client's results go by these
        for one in ours[index]:
            calls = tuple(
                call if call.name == RETRIEVE else replace(call, id=next(ids, call.id))
                for call in one.message.tool_calls
            )
            messages += [replace(one.message, tool_calls=calls), *one.results]
    return replace(conversation, messages=tuple(messages))


class Splicer:
    """Finds the places in a rendered prompt where the tokens that were generated can stand."""

    def __init__(self, control_tokens: ControlTokens, end_tokens: Collection[int]) -> None:
        self._control_tokens = control_tokens
        self._names = {token: marker for marker, token in control_tokens.ids.items()}
        self._end_markers = {self._names[token] for token in end_tokens if token in self._names}

    def find(self, rendered: str, history: Sequence[Generated]) -> Iterator[Splice]:
        """Where the template wrote each reply, if it follows the same prompt as when it was generated."""
        hasher, hashed, free = hashlib.sha256(), 0, 0
        for generated in sorted(history, key=lambda one: one.offset):
            hasher.update(unescape(rendered[hashed : generated.offset]).encode())
            hashed = generated.offset
            if (
                hashed >= free
                and hasher.digest() == generated.prompt_digest
                and (stop := self._end(rendered, generated))
            ):
                yield Splice(generated.offset, stop, generated)
                free = stop

    def _end(self, rendered: str, generated: Generated) -> int | None:
        """None if the template wrote other control tokens than the model did, or left something out."""
        start, message = generated.offset, generated.message
        own = [self._names[token] for token in generated.tokens if token in self._names]
        written = list(islice(self._control_tokens.pattern.finditer(rendered, start), len(own) + 1))
        if [match[0] for match in written[: len(own)]] != own:
            return None
        if len(written) > len(own) and written[-1][0] in self._end_markers:
            stop = written[-1].start()
            span = unescape(rendered[start:stop])
            return stop if all(part.strip() in span for part in (message.content, message.reasoning or "")) else None
        # With no end token to show where the reply stops, only its very text will do.
        text = generated.text
        stop = start + len(text)
        same = rendered.startswith(text, start) and not any(match.start() < stop for match in written[len(own) :])
        return stop if same else None
