"""Takes a shell command apart, far enough to tell which programs it runs and on which files."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

_OPERATOR = re.compile(r"[();&|\n]+")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)
_SCRIPT_FLAG = re.compile(r"-[a-z]*c")
_SHELLS = frozenset({"sh", "bash", "zsh", "dash"})
_KEYWORDS = frozenset({"if", "then", "else", "while", "do", "done", "fi", "{", "}", "!", "time", "sudo"})
_LONGEST_COMMAND = 4000  # characters; shlex is slow, and a longer command is a script


class Pipeline(NamedTuple):
    directory: str
    """Where the `cd` commands before it have led. It is empty if there were none."""
    stages: list[list[str]]
    """The words of each program that the pipes join."""


def program_of(words: list[str]) -> str:
    """The program's name, followed by its subcommand if it is git."""
    name = posixpath.basename(words[0]).lower()
    if name != "git":
        return name
    pairs = pairwise(words)
    return "git " + next((word for before, word in pairs if word[:1] != "-" and before not in ("-C", "-c")), "")


def pipelines(command: str, directory: str = "") -> list[Pipeline]:
    """Raises ValueError for a command that is too long or whose quotes do not close."""
    if len(command) > _LONGEST_COMMAND:
        raise ValueError("the command is too long to take apart")
    lexer = shlex.shlex(command.replace("\\\n", " "), posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    found: list[Pipeline] = []
    for stages in _split(lexer):
        program, *arguments = stages[0]
        if program == "cd":
            directory = posixpath.join(directory, *arguments[:1])
        elif len(stages) == 1 and program_of([program]) in _SHELLS and _runs_script(arguments):
            found += pipelines(arguments[-1], directory)
        else:
            found.append(Pipeline(directory, stages))
    return found


def _runs_script(arguments: list[str]) -> bool:
    return len(arguments) > 1 and bool(_SCRIPT_FLAG.fullmatch(arguments[-2]))


def _split(words: Iterable[str]) -> Iterator[list[list[str]]]:
    """The stages of each pipeline, without the keywords and assignments that stand before a program."""
    stages: list[list[str]] = [[]]
    for word in [*words, ";"]:
        if word in ("|", "|&"):
            stages.append([])
        elif _OPERATOR.fullmatch(word):
            if any(stages):
                yield [stage for stage in stages if stage]
            stages = [[]]
        elif stages[-1] or not (word in _KEYWORDS or _ASSIGNMENT.fullmatch(word)):
            stages[-1].append(word)
