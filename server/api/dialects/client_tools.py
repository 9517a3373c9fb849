"""Tools that a client runs but only names, because the provider's own models know them. Ours need them spelt out."""

from typing import Annotated

from pydantic import AfterValidator

from hotzone.compression.openai_format import Json

SCREEN_TOOLS = ("computer", "computer_use_preview", "computer_toolset", "browser_toolset")
"""These work by screenshots, so they are refused."""


def _direct(callers: list[str] | None) -> list[str] | None:
    if callers and "direct" not in callers:
        raise ValueError('must include "direct": this server runs no code that could call the tool')
    return callers


Callers = Annotated[list[str] | None, AfterValidator(_direct)]


def described(function: Json, text: str) -> Json:
    """With more in its description, which is the one place for it that every template shows."""
    return function | {"description": f"{function.get('description') or ''}\n{text}"}


def _function(description: str, required: Json, optional: Json | None = None) -> Json:
    parameters = {"type": "object", "properties": required | (optional or {}), "required": list(required)}
    return {"description": description, "parameters": parameters | {"additionalProperties": False}}


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _one_of(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


_WORDS = {"type": "array", "items": {"type": "string"}}
_TIMEOUT = {"timeout_ms": {"type": "integer"}}
_EDITS = ("view", "create", "str_replace", "insert")
_EDIT_ARGUMENTS = {
    "view_range": {"type": "array", "items": {"type": "integer"}, "description": "For view: the first and last line."},
    "file_text": _text("For create: all of the file."),
    "old_str": _text("For str_replace: text that occurs exactly once in the file."),
    "new_str": _text("For str_replace: what to put in its place."),
    "insert_line": {"type": "integer", "description": "For insert: the line to insert after, or 0 for the start."},
    "insert_text": _text("For insert: the new lines."),
}

ANTHROPIC_TOOLS = {
    "bash": _function(
        "Runs a command in a bash shell, which keeps its state between calls.",
        required={},
        optional={
            "command": _text("The command."),
            "restart": {"type": "boolean", "description": "Start a new shell."},
        },
    ),
    "text_editor": _function(
        "Views, creates and edits files. Viewing a directory lists it.",
        required={"command": _one_of(*_EDITS), "path": _text("The file or directory.")},
        optional=_EDIT_ARGUMENTS,
    ),
    "memory": _function(
        "Keeps notes between conversations, in files under /memories. View that directory before you start a task.",
        required={"command": _one_of(*_EDITS, "delete", "rename")},
        optional={"path": _text("The file or directory."), **_EDIT_ARGUMENTS}
        | {"old_path": _text("For rename: the present path."), "new_path": _text("For rename: the new path.")},
    ),
    "wait": _function("Waits until a tool call that is still running has a result.", required={}),
}
"""By their type, less its date."""

OPENAI_TOOLS = {
    "local_shell": _function(
        'Runs a program. For a shell command, give ["bash", "-lc", COMMAND].',
        required={"command": _WORDS},
        optional={"working_directory": {"type": "string"}, **_TIMEOUT},
    ),
    "shell": _function("Runs shell commands, one after another.", required={"commands": _WORDS}, optional=_TIMEOUT),
    "apply_patch": _function(
        "Creates, updates or deletes one file.",
        required={"type": _one_of("create_file", "update_file", "delete_file"), "path": {"type": "string"}},
        optional={
            "diff": _text(
                "To create: every line of the file, each after a +. To update: hunks that each start with a line @@, "
                "and go on with lines to keep after a space, to remove after a -, and to add after a +."
            )
        },
    ),
}
"""By their type, which is also the name that the model sees."""
