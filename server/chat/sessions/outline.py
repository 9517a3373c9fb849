"""What is remembered of a turn: its request as hashes, its prompt's size, and the tokens of its reply."""

import json
import time
from array import array
from dataclasses import dataclass, field
from functools import cached_property

from hotzone.compression.conversation import Conversation, Message, Role, digest, prefix_digests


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
    """What the next turn is compared with."""

    outline: Outline
    levels: bytes
    retrieves: bool
    prompt_tokens: int
    prompt_digest: bytes
    conversation: str
    """Shared by the turns that continue one another."""
    replies: dict[bytes, int] = field(default_factory=dict)
    """By a reply's content hash, how many of its tokens were computed."""
    ended_at: float = field(default_factory=time.time)
    stem_digest: bytes = b""
    """Of the prompt without its last token, which may merge with the start of a reply that is not ours."""
    forms_digest: bytes = b""
    """Of its tool results as the model got them. It is empty in a record from a release that had other folds."""


@dataclass(frozen=True)
class Generated:
    """One run of the model. A reply has several if the server answered tool calls within it."""

    message: Message
    offset: int
    """The length of the rendered prompt that it continued."""
    prompt_digest: bytes
    tokens: "array[int]"
    """Those that were delivered whole, without the end token."""
    tail: str
    """The delivered part of a token that a stop string cut."""
    text: str
    """Of the tokens and the tail."""
    results: tuple[Message, ...] = ()
    """The server's answers."""
