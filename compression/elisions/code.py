"""Which lines of a file are its outline: code without the bodies of its functions, a document's headings."""

import re
from itertools import pairwise

from hotzone.compression.text.lines import GUTTER, without_gutter

_HEADING = re.compile(r"#{1,6} \S")
_FUNCTION = re.compile(
    r"(?:[\w()]+ ){0,4}(?:def|fn|func|function\*?|fun|sub)[ (]"  # by keyword
    r"|(?!(?:if|for|while|switch|catch|else|return|class|with|try|do)\b)"
    r"[\w<>\[\]*&:,.?= ]{1,120}\(.{0,200}\{$"  # by braces
)


def is_document(lines: list[str]) -> bool:
    """Markdown, and not code with comments: its headings stand between empty lines."""
    texts = [without_gutter(line).rstrip() for line in lines]
    return sum(not before and bool(_HEADING.match(text)) for before, text in pairwise(texts) if text[:2] == "##") >= 3


def headings(lines: list[str]) -> list[bool]:
    """With the start of each section."""
    kept, since = [], 0
    for line in lines:
        since = 0 if _HEADING.match(without_gutter(line)) else since + 1
        kept.append(since < 3)
    return kept


def outline(lines: list[str]) -> list[bool]:
    """It goes by indentation, so that it works in any language and on a part of a file."""
    numbered = [bool(GUTTER.match(line)) for line in lines]
    has_gutter = sum(numbered) > len(lines) / 2
    kept = []
    function_indent: int | None = None
    for line, has_number in zip(lines, numbered, strict=True):
        code = (without_gutter(line) if has_gutter else line).rstrip()
        statement = code.lstrip()
        indent = len(code) - len(statement)
        is_wrapper = has_gutter and not has_number
        if function_indent is not None and not is_wrapper and (not statement or indent > function_indent):
            kept.append(False)
            continue
        kept.append(True)
        closes_parameters = function_indent == indent and statement.startswith(")") and statement[-1] in ":{"
        function_indent = indent if closes_parameters or _FUNCTION.match(statement) else None
    return kept
