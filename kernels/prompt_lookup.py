"""Guesses how a text goes on from its longest earlier match. The host and the device must find the same one."""

import numpy as np
from numpy.typing import NDArray

LONGEST_MATCH = 16
"""A longer one is no likelier to go on."""
BOUNDARY = -1
"""Stands between two texts, so that no match spans both."""
MAX_TEXT = 2**19
"""The tokens that one step may search on the device, over all its sequences."""


def longest_match(text: NDArray[np.int32]) -> tuple[int, int]:
    """The place after the latest of the longest earlier matches of the text's end, and that match's length."""
    ends, length = np.flatnonzero(text[:-1] == text[-1]), 1
    if not len(ends):
        return len(text) - 1, 0
    while length < min(LONGEST_MATCH, len(text)):
        longer = ends[(ends >= length) & (text[ends - length] == text[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return int(ends[-1]) + 1, length


def look_up(text: NDArray[np.int32], count: int) -> list[int]:
    """Exactly `count` tokens, however poor the match. One that runs into the text's end starts over."""
    return np.resize(text[longest_match(text)[0] :][:count], count).clip(min=0).tolist() if count else []
