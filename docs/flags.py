"""Writes docs/flags.md from the command line's own definitions: python docs/flags.py"""

from enum import EnumType
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

from hotzone.server.cli.main import app

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Flags

`python docs/flags.py` writes this table from the command line's own definitions.

Every flag is also an environment variable: `--max-model-len` is `HOTZONE_MAX_MODEL_LEN`.
A `SIZE` is written like `512MB` or `4GiB`.

| Flag | Commands | Default | Meaning |
|---|---|---|---|
"""


def choices_of(annotation: object) -> list[str]:
    if isinstance(annotation, EnumType):
        return [member.value for member in annotation]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def page() -> str:
    commands: dict[tuple[str, str, str], list[str]] = {}
    for name, command in get_command(app).commands.items():
        annotations = get_type_hints(command.callback)
        for parameter in command.params:
            flag, choices = parameter.opts[0], choices_of(annotations[parameter.name])
            if not flag.startswith("--"):
                flag = parameter.metavar or flag.upper()
            elif value := "\\|".join(choices) if choices else parameter.metavar:
                flag += f" {value}"
            defaults = parameter.default if isinstance(parameter.default, list) else [parameter.default]
            shown = ", ".join(f"`{one}`" for one in defaults if one is not None and one is not False)
            commands.setdefault((flag, shown, parameter.help), []).append(name)
    rows = (
        f"| `{flag}` | {', '.join(names)} | {default} | {about} |\n"
        for (flag, default, about), names in commands.items()
    )
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
