"""What several folds and elisions need to know about a line."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby

GUTTER = re.compile(r" *(\d{1,8})(\t|→|\||:|-| )")
"""A line number, as `cat -n`, `grep -n` and the agents' own read tools write it."""
SPACED_GUTTER = re.compile(r"(\d{1,8})(: |\| )")
"""As opencode writes it, with a space that is not the file's."""

DEFINITION = re.compile(
    r"\s*(?:(?:export|default|pub\S*|async|static|public|private|protected)\s+)*"
    r"(?:def|class|fn|func|function|impl|struct|enum|trait|interface|type|module)\b"
)

TROUBLE = re.compile(
    r"(?i:(?<![a-z_/-])(?:errors?|fail(?:s|ed|ures?|ing)?|fatal|panic(?:ked)?|exception|traceback|critical|denied"
    r"|refused|timed out|timeout|abort(?:ed)?|killed|segmentation fault|not found|no such file"
    r"|undefined reference|conflict|cannot|warn(?:ing)?s?)(?![a-z_]))"
    r"|[a-z](?:Error|Exception|Warning)\b|^E  |^\s*File \"|^not ok|ERR!|[✗✘✖❌]"
)


def runs[K: Hashable](lines: Sequence[str], key: Callable[[str], K]) -> Iterator[tuple[K, list[str]]]:
    """Each run of consecutive lines with the same key."""
    return ((value, list(group)) for value, group in groupby(lines, key))


def without_gutter(line: str) -> str:
    return line[gutter.end() :] if (gutter := GUTTER.match(line)) else line
