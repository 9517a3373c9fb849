"""Finds a conversation's previous turn. Requests carry no session id, so it goes by the messages themselves."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hotzone.compression.conversation import Conversation, Role, digest, prefix_digests
from hotzone.compression.records import Records

HASH_ONLY_KINDS = frozenset({"turn", "dialogue", "seen in"})
"""The records of this module, which hold no text but the names of tools."""
_CANDIDATES = 4


@dataclass(frozen=True)
class Outline:
    """A request as hashes."""

    tools: dict[str, bytes]
    messages: list[bytes]
    roles: list[Role]

    @classmethod
    def of(cls, conversation: Conversation) -> "Outline":
        return cls(
            {tool["function"]["name"]: digest(json.dumps(tool, sort_keys=True)) for tool in conversation.tools},
            [message.content_hash for message in conversation.messages],
            [message.role for message in conversation.messages],
        )

    @cached_property
    def dialogue(self) -> list[bytes]:
        """Many conversations share a system prompt, so that says nothing about which one this is."""
        return [message for message, role in zip(self.messages, self.roles, strict=True) if role != "system"]

    @cached_property
    def prefixes(self) -> list[bytes]:
        return prefix_digests(self.messages, digest(*sorted(self.tools.values())))

    @cached_property
    def dialogue_prefixes(self) -> list[bytes]:
        return prefix_digests(self.dialogue)[1:]


@dataclass(frozen=True)
class PastTurn:
    outline: Outline
    levels: bytes
    retrieves: bool
    prompt_tokens: int
    prompt_digest: bytes
    conversation: str
    """Shared by the turns that continue one another."""
    replies: dict[bytes, int] = field(default_factory=dict)
    """By a reply's meaning, how many of its tokens were computed."""
    ended_at: float = field(default_factory=time.time)
    stem_digest: bytes = b""
    """Of the prompt without its last token, which may merge with the start of a reply that is not ours."""
    forms_digest: bytes = b""
    """Of its tool results as the model got them. It is empty in a record from a release that had other folds."""


def new_conversation() -> str:
    return secrets.token_hex(4)


def remember(turn: PastTurn, previous: PastTurn | None, records: Records) -> None:
    outline = turn.outline
    name = outline.prefixes[-1]
    # Without the cached lists of prefixes, which are as long again.
    slim = replace(turn, outline=replace(outline))
    records.put("turn", name, value=slim, size=130 * len(outline.messages) + 200 * len(outline.tools))
    if outline.dialogue:
        alike = records.get("dialogue", outline.dialogue_prefixes[-1]) or ()
        records.put("dialogue", outline.dialogue_prefixes[-1], value=tuple(dict.fromkeys((name, *alike)))[:_CANDIDATES])
    # An edit may touch any message, so the first ones, the last ones and the new ones all lead here.
    known = len(previous.outline.dialogue) if previous else 0
    for message in {
        *outline.dialogue[:3],
        *outline.dialogue[min(known, len(outline.dialogue) - 3) :],
        *outline.dialogue[-3:],
    }:
        records.put("seen in", message, value=name)


def previous_turn(outline: Outline, records: Records) -> PastTurn | None:
    """The longest turn that this one continues; or one with more in common, whose messages were edited."""
    exact = next((turn for prefix in reversed(outline.prefixes) if (turn := records.get("turn", prefix))), None)
    if exact and outline.roles[len(exact.outline.roles) :].count("assistant") <= 1:
        return exact  # the next turn, or a branch that tries another one
    # The same dialogue under another system prompt or other tools. A request for a title may be one too.
    alike = next(
        (found for prefix in outline.dialogue_prefixes[::-1] if (found := records.get("dialogue", prefix))), ()
    )
    ancestor = max(
        filter(None, [exact, *(records.get("turn", name) for name in alike)]),
        key=lambda turn: (len(turn.outline.dialogue), len(turn.outline.tools.items() & outline.tools.items())),
        default=None,
    )
    if "assistant" not in outline.roles:  # a first turn
        return ancestor

    own = Counter(outline.dialogue)

    def shared(turn: PastTurn) -> int:
        return (own & Counter([*turn.outline.dialogue, *turn.replies])).total()

    known = len(ancestor.outline.dialogue) if ancestor else 0
    names = dict.fromkeys(
        name for message in reversed(outline.dialogue[known:]) if (name := records.get("seen in", message))
    )
    others = [turn for name in list(names)[:_CANDIDATES] if (turn := records.get("turn", name))]
    edited = [turn for turn in others if 2 * shared(turn) >= len(turn.outline.dialogue) > known]
    return max([*filter(None, [ancestor]), *edited], key=shared, default=None)


def first_difference(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
