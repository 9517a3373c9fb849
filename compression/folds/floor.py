"""How short the folds could at best make some text, so that a hopeless request need not be compressed."""

import re
from collections.abc import Iterable, Iterator

from hotzone.compression.pacing import checkpoint
from hotzone.compression.text.lines import without_gutter

_WORD = re.compile(r"[^\W_]+")
_ESCAPE_CODE = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]")


def words_in(text: str) -> Iterator[object]:
    """Runs of letters and digits. No tokenizer takes fewer tokens than about half their number."""
    return _WORD.finditer(text)


def surviving_words(outputs: Iterable[str]) -> Iterator[object]:
    """Words of these tool outputs that no fold drops, found as they are asked for.

    Folds drop only repeated lines, line numbers, directories, escape codes, overdrawn states and white space.
    """
    seen: set[str] = set()
    for output in outputs:
        checkpoint()
        for line in dict.fromkeys(output.split("\n")):
            last_state = _ESCAPE_CODE.sub("", line).rstrip().rpartition("\r")[2]
            body = without_gutter(last_state).strip()
            if body not in seen:
                seen.add(body)
                yield from words_in(body if '"' in body else body.rpartition("/")[2])
