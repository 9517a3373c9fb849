"""The marker that stands where lines were dropped."""

import re
from collections.abc import Sequence
from itertools import groupby

OMITTED = re.compile(r"\[\d+ lines? omitted: [a-z ]{1,40}, id \d+\.\d+\]")
_FEWEST_CHARACTERS = 160  # less is not worth a marker


def omit(lines: list[str], kept: Sequence[bool], what: str, result: int) -> list[str]:
    """An id is the number of the tool result in its conversation, then that of the first line dropped."""
    output: list[str] = []
    start = 0
    for keep, group in groupby(kept):
        end = start + len(list(group))
        if keep or sum(map(len, lines[start:end])) < _FEWEST_CHARACTERS:
            output += lines[start:end]
        else:
            output.append(f"[{end - start} line{'s' * (end - start > 1)} omitted: {what}, id {result}.{start + 1}]")
        start = end
    return output


def omitted_range(text: str, identifier: str) -> slice | None:
    """The lines that the marker with this id stands for, if `text` holds it."""
    marker = next((found for found in OMITTED.findall(text) if found.endswith(f" id {identifier}]")), None)
    if marker is None:
        return None
    start = int(identifier.partition(".")[2]) - 1
    return slice(start, start + int(marker[1:].partition(" ")[0]))
