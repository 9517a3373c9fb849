"""Replays recorded sessions, turn by turn, in each mode."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from hotzone.compression.modes import Mode
from hotzone.server.measure.players import Played, Player
from hotzone.server.measure.recall import recall
from hotzone.server.measure.sessions import Session

type Row = dict[str, Any]

_SUMMED = (
    "original_tokens",
    "prompt_tokens",
    "hot_tokens",
    "preserved_tokens",
    "reused_tokens",
    "computed_tokens",
    "reused_bytes",
    "prefill_seconds",
    "facts",
    "facts_kept",
    "reply_tokens",
    "reply_nll",
)


@dataclass(frozen=True)
class Disturbances:
    """Turns count from 1."""

    change_at: Collection[int] = ()
    cold_at: Collection[int] = ()
    cold_every: int | None = None

    def is_cold(self, turn: int) -> bool:
        return turn in self.cold_at or (self.cold_every is not None and turn % self.cold_every == 0)

    def messages(self, messages: list[dict[str, Any]], turn: int) -> list[dict[str, Any]]:
        """From each change on, the system prompt starts with another date."""
        changes = sum(turn >= at for at in self.change_at)
        if not changes:
            return messages
        note, first = f"Today is day {changes + 1}.", messages[0]
        if first["role"] not in ("system", "developer"):
            return [{"role": "system", "content": note}, *messages]
        content = first.get("content") or ""
        return [
            {**first, "content": f"{note}\n{content}" if isinstance(content, str) else [note, *content]},
            *messages[1:],
        ]


async def replay(
    session: Session, modes: Sequence[Mode], player: Player, disturbances: Disturbances, advance: Callable[[int], None]
) -> Row:
    """Every mode is cut at the first turn that does not fit in some mode, so that totals can be compared."""
    recorded, ends = session.conversation.messages, session.turns()
    runs: dict[Mode, list[Row]] = {}
    fitting = len(ends)
    for mode in modes:
        rows = runs[mode] = []
        salt = secrets.token_hex(8)  # no run may reuse another's states
        for number, end in enumerate(ends[:fitting], 1):
            if disturbances.is_cold(number) and not player.chill():
                salt = secrets.token_hex(8)
            body = {"messages": disturbances.messages(session.messages[:end], number), "cache_salt": salt}
            reply = recorded[end] if end < len(recorded) else None
            played = await player.play(body | ({"tools": session.tools} if session.tools else {}), mode, reply)
            if played is None:
                break
            row = _row(number, played)
            if reply and played.prompt is not None:
                row["facts_kept"], row["facts"] = recall(recorded[:end], reply, played.prompt)
            rows.append(_with_shares(row))
            advance(1)
        fitting = len(rows)
        advance(len(ends) - fitting)
    return {
        "name": session.name,
        "recorded_turns": len(ends),
        "replayed_turns": fitting,
        "modes": {mode: {"turns": rows[:fitting], "total": total(rows[:fitting])} for mode, rows in runs.items()},
    }


def _row(number: int, played: Played) -> Row:
    row = {"number": number, **played.report}
    row["prefill_seconds"] = row.pop("prefill_ms") / 1000
    row["preserved_tokens"] = min(row["reused_tokens"], row["hot_tokens"])
    return row | ({"reply_tokens": played.reply_tokens, "reply_nll": played.reply_nll} if played.reply_tokens else {})


def total(rows: Sequence[Row]) -> Row:
    return _with_shares(
        {key: sum(row.get(key, 0) for row in rows) for key in _SUMMED if any(key in row for row in rows)}
    )


def _with_shares(row: Row) -> Row:
    shares = {
        "preservation": ("preserved_tokens", "hot_tokens"),
        "recall": ("facts_kept", "facts"),
        "nll_per_token": ("reply_nll", "reply_tokens"),
    }
    return row | {name: row[part] / row[whole] if row.get(whole) else None for name, (part, whole) in shares.items()}
