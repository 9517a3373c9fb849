"""A chat request, and what is known about it once it is ready for the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from hotzone.compression.conversation import Conversation
from hotzone.compression.modes import Mode
from hotzone.compression.session import Plan
from hotzone.server.cache.hashing import Scope
from hotzone.server.chat.prompt import limits
from hotzone.server.chat.prompt.abilities import Ending
from hotzone.server.chat.prompt.builder import Prompt, PromptBuilder
from hotzone.server.chat.sessions.outline import Outline, PastTurn
from hotzone.server.chat.sessions.records import Records
from hotzone.server.engine.request import Sampling


@dataclass(frozen=True)
class Constraints:
    """What the client requires of the reply."""

    calls: Literal["auto", "none", "required"] = "auto"
    only: tuple[str, ...] | None = None
    """The tools that may be called, if not all."""
    several_calls: bool = True
    schema: dict[str, Any] | None = None
    """Of an answer in JSON."""
    strict: bool = False
    pattern: str | None = None
    """A regular expression that the whole answer has to match, in place of a schema."""
    thinking_tokens: int | None = None
    """The most that reasoning may take."""

    @property
    def shapes_answer(self) -> bool:
        return self.schema is not None or self.pattern is not None

    @property
    def allow_retrieval(self) -> bool:
        return self.calls == "auto" and self.only is None and not self.shapes_answer


@dataclass(frozen=True)
class ChatRequest:
    """What every dialect's request becomes."""

    conversation: Conversation
    sampling: Sampling = field(default_factory=Sampling)
    scope: Scope = field(default_factory=Scope)
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    mode: Mode | None = None
    """By default, the server's."""
    constraints: Constraints = field(default_factory=Constraints)
    ending: Ending = "reply"
    lifetimes: Mapping[int, int] = field(default_factory=dict)
    """By seconds: how many of the leading messages the client marked to be kept for that long."""


@dataclass(frozen=True)
class Turn:
    """A request that has been prepared: compressed, rendered, tokenised, and matched with its previous turn."""

    request: ChatRequest
    records: Records
    plan: Plan
    builder: PromptBuilder
    prompt: Prompt
    plain: PromptBuilder
    """Without the retrieval tool."""
    outline: Outline
    previous: PastTurn | None
    conversation_id: str
    expired: bool
    """Whether the previous turn is longer ago than the cache keeps anything."""
    resume_points: tuple[int, ...]

    @property
    def retrieves(self) -> bool:
        return self.builder is not self.plain

    @cached_property
    def original_tokens(self) -> int:
        """What the prompt would have taken without compression. Only the report needs it, so it can wait."""
        try:
            return len(self.plain(self.request.conversation, limited=False).tokens)
        except limits.TooLargeError:
            return limits.MAX_TOKENS
