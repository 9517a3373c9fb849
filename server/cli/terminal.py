"""How commands talk to the user. Text from a file or a server must not be able to drive the terminal."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from textwrap import shorten
from typing import Any

import typer

_LARGEST_PARTS = 5
_BAR = 30  # characters


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str, **style: Any) -> None:
    typer.secho(printable(text), **style)


@contextmanager
def plain_errors() -> Iterator[None]:
    """What the user can put right gets one line, and no traceback."""
    from hotzone.server.engine.request import EngineError

    try:
        yield
    except (ValueError, OSError, EngineError) as error:
        say(f"hotzone: {' '.join(str(error).splitlines())}", err=True)
        raise typer.Exit(1) from error


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, and the function that advances it."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))


def print_table(title: str, headings: list[str], rows: list[list[str]], texts: Collection[int] = (0,)) -> None:
    """The columns whose numbers are not in `texts` hold figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(heading, justify="left" if n in texts else "right") for n, heading in enumerate(headings)]
    table = Table(*columns, title=printable(title), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(printable(cell).replace("\n", " ") for cell in row))
    Console(markup=False, emoji=False, width=200).print(table)  # wide enough that no figure is cut short


def print_breakdown(name: str, breakdown: dict[str, Any]) -> None:
    total, window, parts = breakdown["prompt_tokens"], breakdown["window"], breakdown["parts"]

    def row(label: str, tokens: int) -> list[str]:
        return [label, f"{tokens:,}", f"{tokens / total:.0%}", "█" * round(_BAR * tokens / total)]

    rows = []
    for kind in breakdown["kinds"]:
        rows.append(row(kind["title"], kind["tokens"]))
        if kind["kind"] == "definition":
            rows += [row(f"  {part['name']}", part["tokens"]) for part in parts if part["kind"] == "definition"]
    title = f"{name}: {total:,} tokens, {total / window:.0%} of the window of {window:,}"
    say(title, bold=True)
    print_table("", ["Part", "Tokens", "Share", ""], rows, texts=(0, 3))

    messages = sorted((part for part in parts if part["place"] is not None), key=lambda part: -part["tokens"])
    rows = [
        [
            f"{part['place']} {part['kind']}",
            f"{part['tokens']:,}",
            f"{part['original_tokens']:,}",
            shorten(part["preview"], 56, placeholder=" …"),
        ]
        for part in messages[:_LARGEST_PARTS]
    ]
    print_table("", ["Largest messages", "Tokens", "As sent", ""], rows, texts=(0, 3))
    if saved := sum(part["original_tokens"] - part["tokens"] for part in parts):
        say(f"Compression took {saved:,} tokens out of the tool results.")
    if breakdown["crowded"]:
        state = "does not fit" if total >= window else "fills more than 70% of"
        say(f"Warning: the prompt {state} the window.", fg="yellow")
