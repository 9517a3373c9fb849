"""Options that several commands share."""

import pkgutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hotzone.compression.modes import Mode
from hotzone.server.sizes import parse_size

if TYPE_CHECKING:
    from hotzone.compression.policy import OwnCompressor as Function
    from hotzone.compression.policy import Policy


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def size(about: str) -> Any:
    return typer.Option(parser=_size, metavar="SIZE", help=about)


def read_template(file: Path | None) -> str | None:
    """Raises ValueError for a template that could serve no request."""
    if file is None:
        return None
    from hotzone.server.chat.prompt.template import checked_template

    try:
        source = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"the chat template {file} is not UTF-8 text") from error
    if not source.strip():
        raise ValueError(f"the chat template {file} is empty")
    checked_template(source, f"the chat template {file}")
    return source


def policy(
    fold: list[str] | None, no_fold: list[str] | None, compressor: str | None, keep_tool: list[str] | None = None
) -> "Policy":
    from hotzone.compression.policy import Policy

    function = None if compressor is None else _imported(compressor)
    add, remove = ([name for names in flag or () for name in names.split(",")] for flag in (fold, no_fold))
    return Policy(added=add, removed=remove, compressor=function, kept_tools=keep_tool or ())


def _imported(name: str) -> "Function":
    """The working directory is searched last, so that a file in it cannot stand in for a library."""
    if not all(name.partition(":")):
        raise ValueError(f"--compressor takes MODULE:FUNCTION, such as my_compressor:shorten, and not {name!r}")
    sys.path.append(str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code, which can raise anything
        raise ValueError(f"cannot load the compressor {name}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise ValueError(f"the compressor {name} is not a function")
    return function


def check_plot(file: Path | None) -> None:
    """Before the slow part, so that its result is not lost."""
    if file and (file.suffix.lower() not in (".png", ".svg", ".pdf") or file.is_dir() or not file.parent.is_dir()):
        raise ValueError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {file}")


Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N. auto takes a GPU if there is one.")]
Dtype = Annotated[
    str, typer.Option(help="auto, bfloat16, float16 or float32. auto takes bfloat16 where the device computes in it.")
]
LoadFormat = Annotated[
    Literal["auto", "safetensors", "dummy"], typer.Option(help="dummy makes random weights from a config alone.")
]
MaxModelLen = Annotated[
    int | None,
    typer.Option(min=2, help="The context, in tokens. By default the smaller of the model's and the pool's."),
]
KvCacheMemory = Annotated[
    int | None, size("The KV pool. By default, what a GPU has left, or a quarter of a CPU's free memory up to 4GiB.")
]
ChatTemplateFile = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, metavar="FILE", help="A Jinja file, in place of the model's."),
]
Compression = Annotated[Mode, typer.Option(help="How tool results are compressed.")]
KeepTool = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A tool whose results stay exactly as sent; repeatable.")
]
Fold = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Switch a fold on; repeatable.")]
NoFold = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Switch a fold off; repeatable.")]
OwnCompressor = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your own compressor, in place of the default folds.")
]
ModelOrServedName = Annotated[str | None, typer.Option(help="A hub name or a folder; with --url, the served name.")]
PlotFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Save a plot as .png, .svg or .pdf.")]
Url = Annotated[str | None, typer.Option(help="An OpenAI-compatible server, in place of an engine in this process.")]
ClientKey = Annotated[str | None, typer.Option(help="The key that the server at --url asks for.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DEFAULT_URL = "http://127.0.0.1:8000"
ServerUrl = Annotated[str, typer.Option(help="The running server.")]
Quantization = Annotated[Literal["int8"] | None, typer.Option(help="Quantise the weights as they are loaded.")]
NoSpeculation = Annotated[bool, typer.Option("--no-speculation", help="Turn speculative decoding off.")]
