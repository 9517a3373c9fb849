"""What kind of thing a tool result is, judged by the call and by the content."""

import re
from enum import Enum, auto
from typing import NamedTuple

from hotzone.compression.conversation import ToolCall


class Kind(Enum):
    FILE = auto()
    """A file's text, which an agent may quote in an edit."""
    EXCERPT = auto()
    """Lines picked from files by a search or a diff: quotable too, but they may come coloured."""
    LISTING = auto()
    OUTPUT = auto()
    """Anything else: logs, test runs, JSON, tables, web pages."""


class Origin(NamedTuple):
    kind: Kind
    reads: bool
    """Whether the call only shows one file, so that the same call later makes its result obsolete."""
    label: str
    """How a reference names the result."""


_COMMAND_KEYS = ("cmd", "command", "script", "commands")
_PATH_KEYS = ("path", "file_path", "filePath", "file", "filename", "file_name", "target_file", "absolute_path")
_SHELL_TOOL = re.compile(r"bash|shell|exec|terminal|command|\brun", re.IGNORECASE)
_TOOL_KINDS = (
    (re.compile(r"grep|diff|search_?(?:file|dir|code)|(?:file|code\w*)_?search", re.IGNORECASE), Kind.EXCERPT),
    (re.compile(r"glob|^ls$|^list$|list_?(?:dir|file)|find_?file|tree", re.IGNORECASE), Kind.LISTING),
    (
        re.compile(r"(?<![a-z])(?:read|view|open|cat|goto|scroll)|edit|write|patch|file|replace", re.IGNORECASE),
        Kind.FILE,
    ),
)
_PROGRAM_KINDS = {
    **dict.fromkeys(["cat", "sed", "nl", "head", "tail", "bat", "less", "more", "awk", "tac", "type"], Kind.FILE),
    **dict.fromkeys(["get-content", "apply_patch", "git show", "git cat-file"], Kind.FILE),
    **dict.fromkeys(["grep", "egrep", "rg", "ag", "ack", "diff", "git grep", "git diff", "git blame"], Kind.EXCERPT),
    **dict.fromkeys(["ls", "find", "fd", "tree", "git ls-files"], Kind.LISTING),
}
_PROGRAM = re.compile(
    r"""[\s("']*(?:\w+=\S*\s+|(?:sudo|time|do|then|-exec|(?:ba|z)?sh\s+-l?c)\s+["']?|xargs\s+(?:-\S+\s+)*)*"""
    r"(?:\S*/)?(git\s+(?:-C\s+\S+\s+|-\S+\s+)*)?([\w.+-]+)"
)
_QUOTED = re.compile(r"""(?<!c )(?:"[^"\n]*"|'[^'\n]*')""")
_CODE_LINE = re.compile(
    r"\s*(?:(?:def|class|import|from|return|const|let|fn|func|pub|#include|export|if|for)\s.*|.*[{};])\r?"
)
_CHANGE = re.compile(r"edit\b|write|patch|create|insert|replace\b|undo| -i\b|>", re.IGNORECASE)
_DIFF = re.compile(r"^(?:\x1b\[[\d;]*m)?@@ -\d", re.MULTILINE)


def classify(call: ToolCall | None, text: str) -> Kind:
    kind = origin_of(call).kind
    if kind in (Kind.OUTPUT, Kind.LISTING) and _DIFF.search(text):
        return Kind.EXCERPT
    if kind is Kind.FILE and call and _lists_directory(_argument(call, _PATH_KEYS), text):
        return Kind.LISTING  # an editor's view of a directory
    return Kind.FILE if kind is Kind.OUTPUT and _looks_like_code(text) else kind


def origin_of(call: ToolCall | None) -> Origin:
    if call is None:
        return Origin(Kind.OUTPUT, False, "the output")
    command = _argument(call, _COMMAND_KEYS) if _SHELL_TOOL.search(call.name) else None
    if command is not None:
        kind, path, name = _classify_command(command[:2000])
    else:
        path, name = _argument(call, _PATH_KEYS), call.name
        kind = next((kind for pattern, kind in _TOOL_KINDS if pattern.search(name)), Kind.FILE if path else Kind.OUTPUT)
    if kind is not Kind.FILE:
        path = None
    label = path.rstrip("/").rpartition("/")[2] if path else f"the {name} output"
    reads = bool(path) and not _CHANGE.search(
        f"{name} {call.values.get('command', '') if command is None else command}"
    )
    return Origin(kind, reads, re.sub(r"[^\w .+-]", "", label)[:60].strip() or "the output")


def _argument(call: ToolCall, keys: tuple[str, ...]) -> str | None:
    value = next((call.values[key] for key in keys if key in call.values), None)
    if isinstance(value, list):
        return " ".join(map(str, value))
    return value if isinstance(value, str) else None


def _classify_command(command: str) -> tuple[Kind, str | None, str]:
    """The most careful kind among the command's parts, the one file that it reads, and its main program."""
    parts = []
    for pipeline in re.split(r"&&|\|\||[;\n]|(?=-exec )|\|(?=\s*xargs)", _QUOTED.sub(_without_operators, command)):
        # What follows a pipe only filters: `pytest | tail` is still a log.
        first = pipeline.partition("|")[0]
        if (match := _PROGRAM.match(first)) and match[2] not in ("cd", "export", "source", "echo", "done"):
            program = f"git {match[2]}" if match[1] else match[2]
            last = re.sub(r"\d?>.*", "", first).split()[-1:] or [""]
            parts.append((_PROGRAM_KINDS.get(program.lower(), Kind.OUTPUT), last[0].strip("\"'"), program))
    if not parts:
        return Kind.OUTPUT, None, "shell"
    kind, last_word, program = min(reversed(parts), key=lambda part: part[0].value)
    return kind, last_word if len(parts) == 1 and re.search(r"[./]\w", last_word) else None, program


def _without_operators(quoted: re.Match[str]) -> str:
    return re.sub(r"[|&;>]", " ", quoted[0])


def _looks_like_code(text: str) -> bool:
    """For files printed by a program that we do not know as a reader."""
    sample = [line[:300] for line in text[:20000].split("\n") if line.strip()]
    code = [line for line in sample if _CODE_LINE.fullmatch(line) and not re.match(r'\s*(?:["{}\[\]]|<)', line)]
    return len(code) >= 3 and len(code) * 4 >= len(sample)


def _lists_directory(path: str | None, text: str) -> bool:
    return bool(path) and text.count(f"\n{str(path).rstrip('/')}/") > text.count("\n") / 2
