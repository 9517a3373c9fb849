"""The text of recent turns: in bounded memory, for the key that sent it, and each message only once."""

import json
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from hotzone.compression.conversation import Conversation, Message, digest
from hotzone.compression.memos import Memos
from hotzone.server.chat.service import Chat, Finished
from hotzone.server.dashboard.journal import Entry
from hotzone.server.inspect.breakdown import Contents, breakdown, preview
from hotzone.server.inspect.prompt_diff import PromptDiff

_TEXT_BYTES, _PROMPT_BYTES = 48 * 2**20, 16 * 2**20
_LONGEST_SHOWN = 100_000  # characters of one message
_NAME_BYTES = 60
_UNSALTED, _SALTED = "unsalted", "salted"


class Viewer(NamedTuple):
    api_key: str | None
    knows_secret: bool
    """Whether it came by the link that the server printed when it started."""

    @property
    def shelves(self) -> list[str]:
        """A key is a secret too. But a salt keeps one key's users apart, so the key alone does not show their text."""
        if self.knows_secret:
            return [_UNSALTED, _SALTED]
        return [_UNSALTED] if self.api_key else []


class _Names(NamedTuple):
    """A turn's `Contents`, with a name in place of each thing that other turns have too."""

    messages: list[bytes]
    sent: dict[int, bytes]
    setting: bytes
    """Of its tools and its template's variables."""
    prompt_tokens: int
    divergence: PromptDiff | None


class Texts:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._texts = chat.store.further_memos(_TEXT_BYTES)
        # Only to show where the next turn differs. These are large, and soon of no use.
        self._prompts = chat.store.further_memos(_PROMPT_BYTES)

    def add(self, entry: Entry, finished: Finished) -> None:
        turn, miss = finished.turn, finished.report.miss
        if turn.builder.memos.is_cleared:  # The key was cleared while the turn ran.
            return
        (api_key, salt), contents, tokens = turn.request.scope, Contents.of(turn), turn.prompt.tokens
        shelf = _UNSALTED if salt is None else _SALTED
        texts, prompts, divergence = self._texts.of(api_key, shelf), self._prompts.of(api_key, shelf), None
        if miss and turn.previous and (old := prompts.get("prompt", turn.previous.prompt_digest)):
            divergence = PromptDiff.between(old, tokens, self._chat.engine.token_bytes.spell)
        prompts.put("prompt", digest(tokens.tobytes()), value=tokens, size=tokens.__sizeof__())

        setting = contents.conversation.tools, contents.variables
        written = json.dumps(setting)
        texts.put("setting", digest(written), value=setting, size=8 * len(written))
        messages = [_keep(message, texts) for message in contents.conversation.messages]
        sent = {place: _keep(message, texts) for place, message in contents.sent.items()}
        names = _Names(messages, sent, digest(written), len(tokens), divergence)
        texts.put("turn", entry.id, value=names, size=_NAME_BYTES * (len(messages) + 2 * len(sent)) + 2000)

        asked = (message.content for message in turn.request.conversation.messages if message.role == "user")
        texts.put("title", entry.conversation, value=preview(next(asked, "")), size=500)
        if miss:
            texts.put("miss", entry.id, value=miss.detail, size=miss.detail.__sizeof__())

    def words(self, viewer: Viewer, entry: Entry) -> dict[str, str | None]:
        get = partial(self._get, viewer)
        return {"title": get("title", entry.conversation), "detail": get("miss", entry.id)}

    def turn(self, viewer: Viewer, number: int) -> dict[str, Any] | None:
        """None if its text is no longer kept."""
        get = partial(self._get, viewer)
        if not (names := get("turn", number)):
            return None
        messages = tuple(get("message", name) for name in names.messages)
        sent = {place: get("message", name) for place, name in names.sent.items()}
        if not ((setting := get("setting", names.setting)) and all((*messages, *sent.values()))):
            return None
        contents = Contents(Conversation(messages, setting[0]), sent, setting[1], names.prompt_tokens)
        parts = breakdown(contents, self._chat.template, self._chat.engine.context)
        return parts | {"divergence": names.divergence and asdict(names.divergence)}

    def message(self, viewer: Viewer, number: int, place: int) -> dict[str, str] | None:
        """As it was sent, and as the model got it."""
        get = partial(self._get, viewer)
        if not (names := get("turn", number)) or not 0 <= place < len(names.messages):
            return None
        sent, given = (
            get("message", name) for name in (names.sent.get(place, names.messages[place]), names.messages[place])
        )
        return {"sent": _shortened(sent.content), "given": _shortened(given.content)} if sent and given else None

    def _get(self, viewer: Viewer, *key: object) -> Any:
        """Looking at a text does not put off its expiry."""
        shelves = (self._texts.of(viewer.api_key, shelf, read_only=True) for shelf in viewer.shelves)
        return next(filter(None, (shelf.get(*key) for shelf in shelves)), None)


def _keep(message: Message, texts: Memos) -> bytes:
    name = digest(message.content_hash, message.tool_call_id or "", *(call.id for call in message.tool_calls))
    if texts.get("message", name) is None:
        # A call's arguments are held twice: as text, and parsed.
        size = message.content.__sizeof__() + 4 * (message.size - len(message.content)) + 500
        texts.put("message", name, value=message, size=size)
    return name


def _shortened(text: str) -> str:
    more = len(text) - _LONGEST_SHOWN
    return text if more <= 0 else f"{text[:_LONGEST_SHOWN]}\n… and {more:,} more characters"
