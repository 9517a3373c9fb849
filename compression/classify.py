"""What a call shows about its result.

An agent quotes a file's text in its edits, so that text must never be respelt. A result counts as a
listing or as data only where its call says so. Whatever is unknown may be a file.
"""

import posixpath
import re
import shlex
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from hotzone.compression.conversation import ToolCall, leaves
from hotzone.compression.text.lines import GUTTER, SPACED_GUTTER
from hotzone.compression.text.shell import Pipeline, pipelines, program_of


class ContentKind(Enum):
    FILE = auto()
    """A file's text."""
    EXCERPT = auto()
    """Lines that a search or a diff picked from files. They are quoted too, but they may come coloured."""
    LISTING = auto()
    """Names of files."""
    DATA = auto()
    """The answer of an API."""
    UNKNOWN = auto()
    """Most often a log, but any program can print a file."""


class Origin(NamedTuple):
    kind: ContentKind
    file: str | None = None
    """The one file that the call reads, searches or writes."""
    changes: bool = False
    """Whether the call may write to a file."""
    gutter: re.Pattern[str] | None = None
    """The line numbers that the tool is known to add. Any other number before a line may be the file's own."""
    command: str | None = None
    uses_open_file: bool = False
    """Whether the call works on the file that an editor last opened, and so names none."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMAND_KEYS = ("cmd", "command", "script", "commands")
_PATH_KEYS = ("path", "file_path", "filePath", "file", "filename", "file_name", "target_file", "absolute_path")

# The words in a tool's name.
_SHELL_WORDS = _words("bash shell sh exec execute terminal command run powershell")
_SEARCH_WORDS = _words("grep rg ripgrep diff")
_LISTING_WORDS = _words("glob ls tree dir dirs directory directories")
_CHANGE_WORDS = _words("edit write patch create insert replace undo append")
_FILE_WORDS = _CHANGE_WORDS - {"create"} | _words(
    "file files read view open cat goto scroll editor content contents source code blob raw text resource config"
    " configuration settings manifest template notebook script snippet document artifact gist cell symbol"
)
_API_WORDS = _words("get list search query find lookup create update delete cancel book describe")

# Whole names.
_NUMBERING_TOOLS = _words("Read Edit MultiEdit open str_replace_editor str_replace_based_edit_tool file_editor")
_OPEN_FILE_TOOLS = _words("edit insert goto scroll_up scroll_down")

# Programs.
_READERS = _words("cat sed nl head tail bat less more awk tac type get-content apply_patch")
_READERS |= {"git show", "git cat-file"}
_SEARCHERS = _words("grep egrep fgrep rg ag ack diff") | {"git grep", "git diff", "git blame"}
_REFORMATTERS = _words("cut paste column sort uniq jq yq")
_TAKE_A_PATTERN = _words("sed awk grep egrep fgrep rg ag ack")
_LISTERS = _words("ls find fd tree") | {"git ls-files"}
_API_CLIENTS = _words("curl gh aws az gcloud")
_FILTERS = _words("sort uniq head tail grep egrep jq")
_RUNS_OTHERS = _words("-exec -execdir -x -X --exec")  # options of find and fd
_SILENT = _words("export source . set")

_FILE_KEY = re.compile(r"[pP]ath|(?<![a-z])file|File")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILE_NAME = re.compile(r"[\w@+~./-]+")
_DOWNLOAD = re.compile(r"\braw\b|/contents/|\b(?:s3|gs)://|://[^/\s]++/[^\s?]*\.[A-Za-z]\w*(?![\w/.])")
_PRINTS_A_FILE = re.compile(r"\bopen\(|\bread_?(?:text|file)|\bcat |\.[ct]sv\b", re.IGNORECASE)
_JSON_FILE = re.compile(r"\.(?:json[lc5]?|ipynb|lock)\b|\bfile:", re.IGNORECASE)
_WRITES = re.compile(r"(?<![\d&])>(?!&| ?/dev/null)| -[a-z]*i\b|--in-place|\b(?:tee|patch|apply_patch)\b")
_WRITTEN_FILE = re.compile(r"""\bcat\s*>\s*["']?([^\s"'<>;&|]+)["']?\s*<<""")
_CODE_LINE = re.compile(
    r"\s*(?:(?:def|class|import|from|return|const|let|fn|func|pub|#include|export|if|for)\s.*|.*[{};])\r?"
)
HUNK = re.compile(r"^(?:\x1b\[[\d;]*m)?@@ -\d", re.MULTILINE)


def classify(call: ToolCall | None, text: str) -> Origin:
    """The content can only make the judgement more careful, except that an editor may show a directory."""
    origin = origin_of(call)
    if origin.kind is not ContentKind.FILE and HUNK.search(text):
        return origin._replace(kind=ContentKind.EXCERPT)
    if origin.kind is ContentKind.UNKNOWN and (_looks_like_code(text) or _mentions(call, _PRINTS_A_FILE)):
        return origin._replace(kind=ContentKind.FILE)
    if origin.command is None and origin.file and text.count(f"\n{origin.file}/") > text.count("\n") / 2:
        return origin if origin.kind is ContentKind.EXCERPT else Origin(ContentKind.LISTING)
    return origin


def origin_of(call: ToolCall | None) -> Origin:
    if call is None:
        return Origin(ContentKind.UNKNOWN)
    words = {word.lower() for word in _NAME_WORD.findall(call.name)}
    if words & _SHELL_WORDS:
        command = _argument(call, _COMMAND_KEYS)
        directory = _argument(call, ("workdir", "cwd")) or ""
        return Origin(ContentKind.UNKNOWN) if command is None else _of_command(command, directory)
    path = _argument(call, _PATH_KEYS)
    file = posixpath.normpath(path) if path else None
    if words & _SEARCH_WORDS or ("search" in words and words & (_FILE_WORDS | _LISTING_WORDS)):
        return Origin(ContentKind.EXCERPT, file if file and "." in posixpath.basename(file)[1:] else None)
    if words & _LISTING_WORDS or words == {"list"} or (words & {"list", "find"} and words & {"file", "files"}):
        return Origin(ContentKind.LISTING)
    if call.name in _OPEN_FILE_TOOLS and not any(map(_FILE_KEY.search, call.values)):
        return Origin(ContentKind.FILE, None, call.name in _CHANGE_WORDS, GUTTER, uses_open_file=True)
    if words & _FILE_WORDS or any(map(_FILE_KEY.search, call.values)):
        is_opencode = call.name == "read" and "filePath" in call.values
        gutter = SPACED_GUTTER if is_opencode else GUTTER if call.name in _NUMBERING_TOOLS else None
        # An editor with several functions names the one that is meant in its `command` argument.
        action = set(_NAME_WORD.findall(_argument(call, _COMMAND_KEYS) or "")) or words
        return Origin(ContentKind.FILE, file, bool(action & _CHANGE_WORDS), gutter)
    return Origin(ContentKind.DATA if words & _API_WORDS and not names_json_file(call) else ContentKind.UNKNOWN)


def names_json_file(call: ToolCall | None) -> bool:
    return _mentions(call, _JSON_FILE)


def _mentions(call: ToolCall | None, pattern: re.Pattern[str]) -> bool:
    return bool(call and any(pattern.search(str(leaf)) for leaf in leaves(call.values)))


def _argument(call: ToolCall, keys: tuple[str, ...]) -> str | None:
    value = next((call.values[key] for key in keys if key in call.values), None)
    if isinstance(value, list):
        return "\n".join(map(str, value)) if "commands" in call.values else shlex.join(map(str, value))
    return value if isinstance(value, str) else None


def _of_command(command: str, directory: str) -> Origin:
    changes = bool(_WRITES.search(command))
    if written := _WRITTEN_FILE.search(command.partition("\n")[0]):
        path = posixpath.normpath(posixpath.join(directory, written[1]))
        return Origin(ContentKind.FILE, path, changes=True, command=command)
    try:
        parts = [part for part in pipelines(command, directory) if program_of(part.stages[0]) not in _SILENT]
    except ValueError:
        return Origin(ContentKind.FILE, changes=changes, command=command)
    kinds = {_kind_of(part) for part in parts}
    if careful := next((kind for kind in (ContentKind.FILE, ContentKind.EXCERPT) if kind in kinds), None):
        file = _file_of(parts[0]) if len(parts) == 1 else None
        return Origin(careful, file, changes, GUTTER if all(map(_numbers_lines, parts)) else None, command)
    is_sure = len(parts) == 1 and not (
        ContentKind.DATA in kinds and (_JSON_FILE.search(command) or _DOWNLOAD.search(command))
    )
    return Origin(kinds.pop() if is_sure else ContentKind.UNKNOWN, changes=changes, command=command)


def _kind_of(pipeline: Pipeline) -> ContentKind:
    first, *later = pipeline.stages
    program = program_of(first)
    if program in _SEARCHERS and not any(program_of(stage) == "xargs" for stage in later):
        return ContentKind.EXCERPT
    # Another program may run the reader, as in `docker exec web cat x` or `ssh host 'cat x'`. A reader
    # after a pipe only filters, so `pytest | tail` is still a log, unless xargs hands it files.
    sources = [first, *(stage for stage in later if program_of(stage) == "xargs")]
    mentioned = {program} | {posixpath.basename(word) for stage in sources for word in " ".join(stage).split()}
    if mentioned & _READERS or program in _REFORMATTERS:
        return ContentKind.FILE
    if mentioned & _SEARCHERS:
        return ContentKind.EXCERPT
    if not all(program_of(stage) in _FILTERS for stage in later):
        return ContentKind.UNKNOWN
    if program in _LISTERS and _RUNS_OTHERS.isdisjoint(first):
        return ContentKind.LISTING
    return ContentKind.DATA if program in _API_CLIENTS else ContentKind.UNKNOWN


def _file_of(pipeline: Pipeline) -> str | None:
    """The file that a reader or a search is given, if that is its only operand apart from a pattern."""
    name = program_of(pipeline.stages[0][:1])
    arguments = takewhile(lambda word: not word.startswith(">"), pipeline.stages[0][1:])
    operands = [word for word in arguments if not (word.startswith("-") or word.isdigit() or word == "<")]
    if name not in _READERS | _TAKE_A_PATTERN or len(operands) != 1 + (name in _TAKE_A_PATTERN):
        return None
    is_file = _FILE_NAME.fullmatch(operands[-1]) and (name in _READERS or "." in posixpath.basename(operands[-1])[1:])
    return posixpath.normpath(posixpath.join(pipeline.directory, operands[-1])) if is_file else None


def _numbers_lines(pipeline: Pipeline) -> bool:
    return any(
        program_of(stage) == "nl"
        or (program_of(stage) in ("cat", "grep", "rg") and any(re.fullmatch(r"-[a-zA-Z]*n", word) for word in stage))
        for stage in pipeline.stages
    )


def _looks_like_code(text: str) -> bool:
    """For files printed by a program that we do not know as a reader."""
    sample = [line[:300] for line in text[:20000].split("\n") if line.strip()]
    code = [line for line in sample if _CODE_LINE.fullmatch(line) and not re.match(r'\s*(?:["{}\[\]]|<)', line)]
    return len(code) >= 3 and len(code) * 4 >= len(sample)
