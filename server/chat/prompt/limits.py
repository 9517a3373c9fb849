"""Keeps the work on a prompt bounded: what cannot be served is refused as soon as that is certain."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from hotzone.compression.conversation import Conversation, with_calls
from hotzone.compression.folds.floor import surviving_words, words_in
from hotzone.compression.modes import Mode
from hotzone.compression.pacing import checkpoint
from hotzone.compression.pipeline import open_result
from hotzone.compression.policy import Policy
from hotzone.models.control_tokens import ControlTokens
from hotzone.server.engine.request import ContextOverflowError, RequestError

MAX_CHARACTERS = 20_000_000
"""In a request's text together, before compression."""
MAX_MESSAGES = 50_000
MAX_LINES = 1_000_000
MAX_TOKENS = 8_000_000
"""In a prompt that is only counted or shown, and so need not fit the context."""
_WORDS_IN_A_TOKEN = 2
"""A token seldom spans two words, so this is more than any real text reaches."""
_CHARACTERS_IN_A_TOKEN = 8
"""Text with fewer than this for each token of the context is quick to compress, whether or not it then fits."""


class TooLargeError(RequestError):
    def __init__(self, what: str) -> None:
        # Agents look for the first words before they compact their history.
        super().__init__(f"prompt is too long: it has more than {what}")


def refuse_too_much_text(texts: Sequence[str], control_tokens: ControlTokens) -> None:
    size = sum(map(len, texts))
    # Escaping makes text that spells control tokens several times as long, which matters only near the limit.
    if MAX_CHARACTERS // 8 < size <= MAX_CHARACTERS:
        size += sum(map(control_tokens.growth, texts))
    if size > MAX_CHARACTERS:
        raise TooLargeError(f"{MAX_CHARACTERS:,} characters, which is the limit even before compression")


def refuse_too_large(conversation: Conversation, variables: object, control_tokens: ControlTokens) -> None:
    """Messages and lines each take far more memory than their characters do, so they have limits of their own."""
    messages = conversation.messages
    if len(messages) > MAX_MESSAGES:
        raise TooLargeError(f"{MAX_MESSAGES:,} messages")
    texts = [json.dumps([conversation.tools, variables], ensure_ascii=False)]
    for message in messages:
        texts += filter(None, (message.content, message.reasoning, message.name, message.tool_call_id))
        texts += (text for call in message.tool_calls for text in (call.id, call.name, call.arguments))
    refuse_too_much_text(texts, control_tokens)
    results = [message.content for message in messages if message.role == "tool"]
    # Output that a client has wrapped in JSON has its line breaks escaped.
    if sum(map(len, results)) > MAX_LINES < sum(text.count("\n") + text.count("\\n") for text in results):
        raise TooLargeError(f"{MAX_LINES:,} lines of tool results")


def refuse_if_it_cannot_fit(conversation: Conversation, mode: Mode, policy: Policy, context: int) -> None:
    """Counts words that the prompt is sure to keep. Elisions and a user's compressor could drop any of a result."""
    if sum(message.size for message in conversation.messages) < _CHARACTERS_IN_A_TOKEN * context:
        return
    whole, folded = [], []
    for message, call in with_calls(conversation.messages):
        is_kept = mode is Mode.OFF or (call.name if call else message.name) in policy.kept_tools
        if message.role in ("system", "user") or (message.role == "tool" and is_kept):
            whole.append(message.content)
        elif message.role == "tool" and not (mode.elides or policy.compressor):
            folded.append((message.content, call))
    outputs = (open_result(text, call)[0] for text, call in folded)
    words = chain(chain.from_iterable(map(words_in, whole)), surviving_words(outputs))
    if next(islice(words, _WORDS_IN_A_TOKEN * context, None), None):
        raise ContextOverflowError(context, context - 1, exact=False)


class TokenLimit:
    """Collects a prompt's tokens as they are made, and stops the work once there are far too many."""

    def __init__(self, context: int | None) -> None:
        """A prompt that is somewhat too long is counted to its end, because agents compact by that number."""
        self._context, self._count = context, 0
        self._limit = MAX_TOKENS if context is None else 2 * context + 2**14

    def add(self, tokens: int) -> None:
        checkpoint()
        self._count += tokens
        if self._count <= self._limit:
            return
        if self._context is None:
            raise TooLargeError(f"{MAX_TOKENS:,} tokens")
        raise ContextOverflowError(self._count, self._context - 1, exact=False)

    def collect(self, pieces: Iterable[Sequence[int]]) -> "array[int]":
        return array("I", chain.from_iterable(self._counted(pieces)))

    def _counted(self, pieces: Iterable[Sequence[int]]) -> Iterator[Sequence[int]]:
        for piece in pieces:
            self.add(len(piece))
            yield piece
