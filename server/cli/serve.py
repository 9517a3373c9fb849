"""`hotzone serve`."""

import logging
import socket
from typing import Annotated

import typer

from hotzone.compression.session import Mode
from hotzone.server.cli import options
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings


def serve(
    model: Annotated[str, typer.Argument(envvar="HOTZONE_MODEL", help="A hub name or a folder.")] = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[str | None, typer.Option(help="The name that the API gives the model.")] = None,
    chat_template: options.ChatTemplateFile = None,
    compression: Annotated[Mode, typer.Option(help="How tool results are compressed.")] = Mode.CACHE,
    keep_tool: options.KeepTool = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    load_format: options.LoadFormat = "auto",
    max_model_len: options.MaxModelLen = None,
    kv_cache_memory: options.KvCacheMemory = None,
    quantization: options.Quantization = None,
    no_speculation: options.NoSpeculation = False,
) -> None:
    """Serve a model over HTTP."""
    settings = EngineSettings(
        model,
        device,
        dtype,
        load_format,
        max_model_len,
        kv_cache_memory,
        quantization=quantization,
        speculation=not no_speculation,
        progress=True,
    )
    name = served_model_name or model
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("hotzone").setLevel(logging.INFO)

    with options.plain_errors():
        listener = _bind(host, port)  # before the slow part, so that a busy port is reported at once
        template = options.read_template(chat_template)

        from hotzone.server.api.app import create_app, run
        from hotzone.server.chat.service import Chat
        from hotzone.server.engine.engine import Engine

        engine = Engine(settings)
        app = create_app(Chat(engine, template, compression, keep_tool or ()), name)

    listener.listen()
    blocks = engine.stats().total_blocks
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    typer.echo(
        f"Model     {name}, on {engine.device} in {str(engine.dtype).removeprefix('torch.')}\n"
        f"Context   {engine.context:,} tokens\n"
        f"KV pool   {blocks * engine.block_size:,} tokens in {options.format_size(blocks * engine.block_bytes)}\n"
        f"API       {url}/v1",
        err=True,
    )
    with engine:
        run(app, listener)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}:{port}: {error.strerror}. Choose another with --host or --port"
        ) from error
    return listener
