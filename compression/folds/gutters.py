"""Line numbers of a long numbered read, where they can be counted from a number close by.

They take a third of such a read. The lines that an agent names by number, such as definitions, keep theirs.
"""

import re
from itertools import pairwise

from hotzone.compression.folds import Fold, Pays, cheaper
from hotzone.compression.lines import GUTTER, numbered_runs

_NOTE = "[some line numbers are left out; the text is complete]"
_EVERY = 10
_SHORTEST_RUN = 12
_LANDMARK = re.compile(
    r"\s*(?:(?:export|default|pub\S*|async|static|public|private|protected)\s+)*"
    r"(?:def|class|fn|func|function|impl|struct|enum|trait|interface|type|module)\b"
)


def _apply(lines: list[str], pays: Pays) -> list[str]:
    result, first = list(lines), None
    for start, run in numbered_runs(lines):
        if len(run) < _SHORTEST_RUN or run[0][0][0] in " 0":
            continue
        first = start if first is None else first
        for index, gutter in enumerate(run[1:-1], start + 1):
            text = lines[index][gutter.end() :]
            # Text that itself starts like a line number would be taken for one.
            if int(gutter[1]) % _EVERY and not _LANDMARK.match(text) and not GUTTER.match(text):
                result[index] = text
    return lines if first is None else cheaper(lines, [*result[:first], _NOTE, *result[first:]], pays)


def _invert(lines: list[str]) -> list[str]:
    result = list(lines)
    result.remove(_NOTE)
    numbered = [(index, gutter) for index, line in enumerate(result) if (gutter := GUTTER.match(line))]
    for (start, gutter), (end, following) in pairwise(numbered):
        if int(following[1]) - int(gutter[1]) == end - start:
            for offset in range(1, end - start):
                result[start + offset] = f"{int(gutter[1]) + offset}{gutter[2]}{result[start + offset]}"
    return result


GUTTERS = Fold("line numbers", re.compile(re.escape(_NOTE)), _apply, _invert)
