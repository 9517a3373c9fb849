"""A client's limit on reasoning, in the terms that the engine enforces it by."""

from hotzone.models.control_tokens import ControlTokens
from hotzone.server.chat.reply.parsing import Syntax
from hotzone.server.chat.reply.tool_formats.source import TOKEN_SIGN
from hotzone.server.engine.request import ThoughtBudget


def thought_budget(
    tokens: int | None, syntax: Syntax, control_tokens: ControlTokens, vocabulary: int
) -> ThoughtBudget | None:
    if tokens is None or not (thinking := syntax.thinking):
        return None
    opening, closing = (
        (TOKEN_SIGN * (marker in control_tokens.ids) + marker).encode()
        for marker in (thinking.opening, thinking.closing)
    )
    return ThoughtBudget(
        tokens=tokens,
        opening=opening,
        closing=closing,
        closing_tokens=tuple(control_tokens.encode(thinking.closing, lambda text, _: control_tokens.encode_text(text))),
        starts_in_thought=syntax.starts_in_thought,
        vocabulary=vocabulary,
    )
