"""Which lines of a web page are for reading: not its scripts, styles and drawings."""

import re

_UNREAD = re.compile(r"<(/?)(?:script|style|svg)\b[^<>]*>", re.IGNORECASE)
_OPENING = re.compile(r"\s*(?:<!doctype html|<html[\s>])", re.IGNORECASE)


def is_page(lines: list[str]) -> bool:
    return any(map(_OPENING.match, lines[:50]))


def readable(lines: list[str]) -> list[bool]:
    kept, inside = [], False
    for line in lines:
        tags = _UNREAD.findall(line)
        kept.append(bool(tags) or not inside)
        inside = not tags[-1] if tags else inside
    return kept
