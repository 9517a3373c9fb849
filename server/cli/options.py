"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hotzone.compression.modes import Mode
from hotzone.server.sizes import parse_size


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def size(about: str) -> Any:
    return typer.Option(parser=_size, metavar="SIZE", help=about)


def read_template(file: Path | None) -> str | None:
    return file.read_text(encoding="utf-8-sig") if file else None


Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, typer.Option(help="auto, bfloat16, float16 or float32.")]
LoadFormat = Annotated[
    Literal["auto", "safetensors", "dummy"], typer.Option(help="dummy makes random weights from a config alone.")
]
MaxModelLen = Annotated[
    int | None,
    typer.Option(min=2, help="The context, in tokens. By default the smaller of the model's and the pool's."),
]
KvCacheMemory = Annotated[int | None, size("The KV pool, such as 4GiB. By default from free memory.")]
ChatTemplateFile = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, metavar="FILE", help="A Jinja file, in place of the model's."),
]
Compression = Annotated[Mode, typer.Option(help="How tool results are compressed.")]
KeepTool = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A tool whose results stay exactly as sent; repeatable.")
]
Url = Annotated[str | None, typer.Option(help="An OpenAI-compatible server, in place of an engine in this process.")]
ClientKey = Annotated[str | None, typer.Option(help="The key that the server at --url asks for.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DEFAULT_URL = "http://127.0.0.1:8000"
ServerUrl = Annotated[str, typer.Option(help="The running server.")]
Quantization = Annotated[Literal["int8"] | None, typer.Option(help="Quantise the weights as they are loaded.")]
NoSpeculation = Annotated[bool, typer.Option("--no-speculation", help="Draft no tokens from the context.")]
