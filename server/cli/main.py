"""The `hotzone` command. Each subcommand imports torch only once it runs, so that help is quick."""

from typing import Annotated

import typer

from hotzone.server.cli.bench import bench
from hotzone.server.cli.chat import chat
from hotzone.server.cli.connect import connect
from hotzone.server.cli.context import context
from hotzone.server.cli.evaluate import evaluate
from hotzone.server.cli.replay import replay
from hotzone.server.cli.serve import serve

app = typer.Typer(
    help="An LLM server for agents, with its own KV cache and cache-aware context compression.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # importing it would take as long as all the rest of --help
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"hotzone {version('hotzone')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for command in (serve, chat, connect, context, replay, evaluate, bench):
    name = "eval" if command is evaluate else None
    app.command(name, context_settings={"auto_envvar_prefix": "HOTZONE"})(command)
