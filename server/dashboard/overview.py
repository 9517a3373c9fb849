"""All that the page polls for."""

import secrets
from collections import Counter
from typing import Any

from hotzone.server.cache.occupancy import Holding
from hotzone.server.chat.service import Chat, Finished
from hotzone.server.dashboard.journal import KEPT_TURNS, Journal
from hotzone.server.dashboard.texts import Texts, Viewer

_NAMED_CONVERSATIONS = 12  # in the map of a pool; more colours could not be told apart
_OTHERS = ""


class Dashboard:
    def __init__(self, chat: Chat) -> None:
        self._engine, self._journal, self.texts = chat.engine, Journal(), Texts(chat)
        self._run = secrets.token_hex(4)
        chat.observers.append(self._observe)

    def _observe(self, finished: Finished) -> None:
        self._journal.add(finished, self.texts.add)

    def overview(self, viewer: Viewer, after: int) -> dict[str, Any]:
        entries, totals = self._journal.since(viewer.api_key, after)
        return {
            "run": self._run,  # ids start again when the server does
            "kept_turns": KEPT_TURNS,
            "totals": totals,
            "turns": [entry._asdict() | self.texts.words(viewer, entry) for entry in entries],
            "holdings": {kind: _largest(own) for kind, own in self._engine.holdings(viewer.api_key).items()},
        }


def _largest(holdings: dict[str, Holding]) -> list[dict[str, Any]]:
    sizes = Counter({label: sum(holding) for label, holding in holdings.items() if label != _OTHERS})
    named = dict(sizes.most_common(_NAMED_CONVERSATIONS))
    rest = [holding for label, holding in holdings.items() if label not in named]
    shown = {label: holdings[label] for label in sorted(named)}
    shown |= {_OTHERS: Holding(*map(sum, zip(*rest, strict=True)))} if rest else {}
    return [{"conversation": label, **holding._asdict()} for label, holding in shown.items()]
