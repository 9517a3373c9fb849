"""Holds the date in a prompt at the one that its conversation began with, so that midnight breaks no prefix."""

import re
from datetime import datetime

from hotzone.server.chat.sessions.outline import Outline
from hotzone.server.chat.sessions.records import Records

VARIABLE = "hotzone_dates"
_CLOCK = re.compile(r"""\bstrftime_now\(\s*(?:format\s*=\s*)?(["'])([^"'\\]*)\1\s*\)""")


def now() -> datetime:
    return datetime.now()


def without_clock(program: str) -> tuple[str, set[str]]:
    """A template that looks its dates up in `VARIABLE`, and the formats that it looks for there."""
    return _CLOCK.sub(rf"{VARIABLE}[\1\2\1]", program), {match[2] for match in _CLOCK.finditer(program)}


def beginning(outline: Outline, records: Records) -> datetime:
    """Only a reply shows that a request goes on from an earlier one, so a question asked anew gets today's date."""
    roles = [role for role in outline.roles if role != "system"]
    answered = [name for name, role in zip(_names(outline), roles, strict=False) if role == "assistant"]
    return next(filter(None, map(records.date, records.known("date", answered))), None) or now()


def remember(outline: Outline, began: datetime, records: Records) -> None:
    records.put_date(_names(outline)[-1], began)


def _names(outline: Outline) -> list[bytes]:
    """Entry n names the first n messages of the dialogue, so a change of tools or system prompt keeps the date."""
    return [b"", *outline.dialogue_prefixes]
