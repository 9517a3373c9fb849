"""Finds a conversation's previous turn. Requests carry no session id, so it goes by the messages themselves."""

import secrets
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from hotzone.server.chat.sessions.outline import Outline, PastTurn
from hotzone.server.chat.sessions.records import Records

_CANDIDATES = 4


def new_conversation() -> str:
    return secrets.token_hex(4)


def remember(turn: PastTurn, previous: PastTurn | None, records: Records) -> None:
    outline = turn.outline
    name = outline.prefixes[-1]
    records.put_turn(name, turn)
    if outline.dialogue:
        alike = records.links("dialogue", outline.dialogue_prefixes[-1])
        records.put_links("dialogue", outline.dialogue_prefixes[-1], list(dict.fromkeys((name, *alike)))[:_CANDIDATES])
    # An edit may touch any message, so the first ones, the last ones and the new ones all lead here.
    known = len(previous.outline.dialogue) if previous else 0
    for message in {
        *outline.dialogue[:3],
        *outline.dialogue[min(known, len(outline.dialogue) - 3) :],
        *outline.dialogue[-3:],
    }:
        records.put_links("seen in", message, [name])


def previous_turn(outline: Outline, records: Records) -> PastTurn | None:
    """The longest turn that this one continues; or one with more in common, whose messages were edited."""
    exact = next(filter(None, map(records.turn, records.known("turn", outline.prefixes))), None)
    if exact and outline.roles[len(exact.outline.roles) :].count("assistant") <= 1:
        return exact  # This is its next turn, or a branch that tries another one.
    # The same dialogue under another system prompt or other tools. A request for a title may be one too.
    alike = next((records.links("dialogue", name) for name in records.known("dialogue", outline.dialogue_prefixes)), [])
    ancestor = max(
        filter(None, [exact, *map(records.turn, alike)]),
        key=lambda turn: (len(turn.outline.dialogue), len(turn.outline.tools.items() & outline.tools.items())),
        default=None,
    )
    if "assistant" not in outline.roles:  # This is a first turn.
        return ancestor

    own = Counter(outline.dialogue)

    def shared(turn: PastTurn) -> int:
        return (own & Counter([*turn.outline.dialogue, *turn.replies])).total()

    known = len(ancestor.outline.dialogue) if ancestor else 0
    seen = records.known("seen in", outline.dialogue[known:])
    names = dict.fromkeys(name for message in seen for name in records.links("seen in", message))
    others = filter(None, map(records.turn, islice(names, _CANDIDATES)))
    edited = [turn for turn in others if 2 * shared(turn) >= len(turn.outline.dialogue) > known]
    return max([*filter(None, [ancestor]), *edited], key=shared, default=None)


def first_difference(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
