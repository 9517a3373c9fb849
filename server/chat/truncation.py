"""Drops the oldest messages of a conversation that does not fit the context, for clients that ask for that."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from hotzone.compression.conversation import Message
from hotzone.server.chat.prompt.limits import TooLargeError
from hotzone.server.chat.service import Chat
from hotzone.server.chat.types import ChatRequest, Turn
from hotzone.server.engine.request import ContextOverflowError

_REPLY_SHARE = 8
"""A conversation that has to be cut leaves one part in this many of the context for the reply."""


def prepare_truncated(chat: Chat, request: ChatRequest, *, read_only: bool = False) -> Turn:
    """System messages stay, and so does the last message. If those alone do not fit, the turn overflows as usual."""
    context, messages = chat.engine.context, request.conversation.messages

    @cache
    def turn_from(cut: int) -> Turn:
        kept = (*(message for message in messages[:cut] if message.role == "system"), *messages[cut:])
        shorter = replace(request, conversation=replace(request.conversation, messages=kept), lifetimes={})
        return chat.prepare(shorter if cut else request, read_only=read_only)

    def fits(cut: int, room: int) -> bool:
        try:
            return len(turn_from(cut).prompt.tokens) + room <= context
        except (ContextOverflowError, TooLargeError):
            return False

    if fits(0, room=1):
        return turn_from(0)
    cuts, room = _cuts(messages, step=context), min(context // _REPLY_SHARE, request.sampling.max_tokens or context)
    return turn_from(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(cut, max(1, room)))])


def _cuts(messages: Sequence[Message], step: int) -> list[int]:
    """Where the kept messages may start: never at a result, whose call would be missing.

    The places are `step` characters apart, counted from the start, so that many turns in a row are cut at the same one
    and share their cached prefix. The last possible place is among them too.
    """
    cuts, passed, last = [], 0, 0
    for place, message in enumerate(messages):
        if message.role in ("user", "assistant"):
            last = place
            if passed >= step:
                cuts.append(place)
                passed = 0
        passed += message.size if message.role != "system" else 0
    return sorted({*cuts, last})
