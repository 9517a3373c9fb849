"""A chat request, and what is known about it once it is ready for the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hotzone.compression.conversation import Conversation
from hotzone.compression.session import Mode, Plan
from hotzone.server.cache.chain import Scope
from hotzone.server.chat.history import Outline, PastTurn
from hotzone.server.chat.prompts import Prompt
from hotzone.server.engine.request import Sampling


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    sampling: Sampling = field(default_factory=Sampling)
    scope: Scope = field(default_factory=Scope)
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    mode: Mode | None = None
    """By default, the server's."""


@dataclass(frozen=True)
class Turn:
    request: ChatRequest
    plan: Plan
    prompt: Prompt
    original_tokens: int
    """What the prompt would have taken without compression."""
    outline: Outline
    previous: PastTurn | None
