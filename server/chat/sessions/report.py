"""How a turn fared in the cache, and why."""

from dataclasses import dataclass
from typing import Literal

from hotzone.compression.conversation import Conversation, digest
from hotzone.server.chat.sessions.history import first_difference
from hotzone.server.chat.sessions.outline import Outline, PastTurn
from hotzone.server.chat.types import Turn

type Reason = Literal[
    "new", "tools_changed", "system_changed", "message_changed", "template_rewrote", "recompacted", "evicted", "expired"
]


@dataclass(frozen=True)
class Miss:
    reason: Reason
    message: int | None
    """The first changed message, as an index into the request's own array."""
    detail: str


@dataclass(frozen=True)
class Report:
    turn: Literal["warm", "changed", "cold"]
    original_tokens: int
    prompt_tokens: int
    hot_tokens: int
    reused_tokens: int
    reused_bytes: int
    computed_tokens: int
    prefill_ms: float
    miss: Miss | None


def report(turn: Turn, reused: int, reused_bytes: int = 0, prefill_seconds: float = 0) -> Report:
    """From the engine's counts for the turn's prompt."""
    previous, prompt_tokens = turn.previous, len(turn.prompt.tokens)
    continued = _continued(turn, previous) if previous else 0
    hot = min(_hot_tokens(turn, previous, continued), prompt_tokens - 1) if previous else 0
    computed = prompt_tokens - reused
    miss = None
    if cause := _cause(turn, reused, continued):
        reason, message, words = cause
        cost, again = (hot - reused, " again") if hot > reused else (computed, "")
        miss = Miss(reason, message, f"{words}: {cost:,} {'token was' if cost == 1 else 'tokens were'} computed{again}")
    return Report(
        "warm" if miss is None else "cold" if miss.reason in ("new", "evicted", "expired") else "changed",
        turn.original_tokens,
        prompt_tokens,
        hot,
        reused,
        reused_bytes,
        computed,
        round(1000 * prefill_seconds, 1),
        miss,
    )


def _continued(turn: Turn, previous: PastTurn) -> int:
    """The length of the previous prompt as the start of this one. 0 if this one does not start with it."""
    tokens, length = turn.prompt.tokens, previous.prompt_tokens
    if digest(tokens[:length].tobytes()) == previous.prompt_digest:
        return length
    goes_on = turn.outline.messages[: len(previous.outline.messages)] == previous.outline.messages
    return length - 1 if goes_on and digest(tokens[: length - 1].tobytes()) == previous.stem_digest else 0


def _hot_tokens(turn: Turn, previous: PastTurn, continued: int) -> int:
    if 0 < continued < previous.prompt_tokens:
        return continued
    following = turn.outline.dialogue[len(previous.outline.dialogue) :]
    return previous.prompt_tokens + (previous.replies.get(following[0], 0) if following else 0)


def _cause(turn: Turn, reused: int, continued: int) -> tuple[Reason, int | None, str] | None:
    previous, tokens = turn.previous, turn.prompt.tokens
    if previous is None:
        return "new", None, "this is a conversation's first turn here"
    if turn.expired and reused < min(previous.prompt_tokens, len(tokens) - 1):
        return "expired", None, "the previous turn's states had expired"
    evicted: tuple[Reason, None, str] = "evicted", None, "the previous turn's states were evicted"
    if continued:
        return None if reused >= min(continued, len(tokens) - 1) else evicted
    if change := describe_change(previous.outline, turn.outline, turn.request.conversation):
        return change
    if previous.retrieves != turn.retrieves:
        return "recompacted", None, f"the retrieval tool was {'added' if turn.retrieves else 'removed'}"
    if (rewritten := first_difference(previous.levels, turn.plan.compressed.levels)) < len(previous.levels):
        if turn.plan.resident is not None and turn.plan.resident < previous.prompt_tokens:
            return evicted  # `auto` rewrote history because it was cold, and not the other way round
        index = turn.request.conversation.messages[rewritten].index
        return "recompacted", index, f"history was compressed anew from message {index}"
    if any(previous.levels) and previous.forms_digest != turn.plan.compressed.forms_digest(len(previous.levels)):
        return "recompacted", None, "the server's folds or compressor changed"
    return "template_rewrote", None, "the chat template wrote earlier turns differently this time"


def describe_change(old: Outline, new: Outline, conversation: Conversation) -> tuple[Reason, int | None, str] | None:
    """How the client's request differs from the start of its previous one, if it does."""
    if old.tools != new.tools:
        changes = [
            f"tool {name} was {'added' if name not in old.tools else 'changed' if name in new.tools else 'removed'}"
            for name in old.tools | new.tools
            if old.tools.get(name) != new.tools.get(name)
        ]
        return "tools_changed", None, changes[0] + (f", with {len(changes) - 1} other changes" if changes[1:] else "")
    place = first_difference(old.messages, new.messages)
    if place == len(old.messages):
        return None
    if place == len(new.messages):
        return "message_changed", None, "the last messages were removed"
    index = conversation.messages[place].index
    if "system" in (old.roles[place], new.roles[place]):
        return "system_changed", index, "the system prompt changed"
    return "message_changed", index, f"message {index} ({conversation.messages[place].role}) changed"
