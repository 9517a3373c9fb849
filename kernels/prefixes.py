"""How far sequences agree."""

from collections.abc import Sequence


def common_length(sequences: Sequence[str] | Sequence[list[int]]) -> int:
    """The length of the prefix that all have, or 0 if there are none. They must be of one type."""
    if not sequences:
        return 0
    # Whatever the least and the greatest share, all between them do, and finding those two takes no loop in Python.
    least, greatest = min(sequences), max(sequences)
    for index, item in enumerate(least):
        if item != greatest[index]:
            return index
    return len(least)
