"""The marker that stands where lines were dropped."""

import re
from collections.abc import Sequence
from itertools import groupby

OMITTED = re.compile(r"\[\d+ lines? omitted: [a-z ]{1,40}, id \d+\.\d+\]")
_FEWEST_CHARACTERS = 160  # less is not worth a marker


def omit(lines: list[str], kept: Sequence[bool], what: str, result: int) -> tuple[list[str], dict[str, str]]:
    """The lines that stay, with markers among them, and the dropped text by its id.

    An id is the number of the tool result in its conversation, then that of the first line dropped.
    """
    output: list[str] = []
    omitted, start = {}, 0
    for keep, group in groupby(kept):
        end = start + len(list(group))
        if keep or sum(map(len, lines[start:end])) < _FEWEST_CHARACTERS:
            output += lines[start:end]
        else:
            identifier = f"{result}.{start + 1}"
            omitted[identifier] = "\n".join(lines[start:end])
            output.append(f"[{end - start} line{'s' * (end - start > 1)} omitted: {what}, id {identifier}]")
        start = end
    return output, omitted
