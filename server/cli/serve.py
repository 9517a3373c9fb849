"""`hotzone serve`."""

import ipaddress
import socket
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from hotzone.compression.modes import Mode
from hotzone.server.cli import options, terminal
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings
from hotzone.server.logs import log_to_stderr


def serve(
    model: Annotated[str, typer.Argument(envvar="HOTZONE_MODEL", help="A hub name or a folder.")] = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[str | None, typer.Option(help="The name that the API gives the model.")] = None,
    chat_template: options.ChatTemplateFile = None,
    override_generation_config: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help='Sampling defaults in place of the model\'s, such as {"temperature": 0.5}. '
            "max_new_tokens limits every reply.",
        ),
    ] = None,
    compression: options.Compression = Mode.CACHE,
    keep_tool: options.KeepTool = None,
    fold: options.Fold = None,
    no_fold: options.NoFold = None,
    compressor: options.OwnCompressor = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    load_format: options.LoadFormat = "auto",
    max_model_len: options.MaxModelLen = None,
    kv_cache_memory: options.KvCacheMemory = None,
    gpu_memory_utilization: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="The share of the card's memory to use, such as 0.9. By default, what is free. "
            "--kv-cache-memory overrides it.",
        ),
    ] = None,
    max_num_seqs: Annotated[
        int | None, typer.Option(min=1, help="The most sequences in one step. By default, what suits the device.")
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in one step. By default, what suits the device.")
    ] = None,
    enforce_eager: Annotated[
        bool, typer.Option("--enforce-eager", help="Use no CUDA graphs: a quicker start, and slower steps.")
    ] = False,
    quantization: options.Quantization = None,
    no_speculation: options.NoSpeculation = False,
    host_cache_memory: Annotated[
        int | None,
        options.size("Host memory for evicted blocks. By default a quarter of it up to 32GiB with a GPU, else none."),
    ] = None,
    cache_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the cache on disk too, across restarts.")
    ] = None,
    disk_cache_size: Annotated[int | None, options.size("The most that --cache-dir holds. By default 16GiB.")] = None,
    cache_ttl: Annotated[
        float | None, typer.Option(min=0.001, metavar="SECONDS", help="Forget whatever goes unused for this long.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save conversations there, for `hotzone replay`.")
    ] = None,
    api_key: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Repeatable. Each key has its own cache.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Listen beyond loopback without a key.")
    ] = False,
    allowed_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name under which a server with no key is reached.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGINS",
            help="Origins whose web pages may call the server: repeatable, or a JSON list. By default, none.",
        ),
    ] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="In progress at once. More get HTTP 429.")] = 256,
) -> None:
    """Serve a model over HTTP."""
    from hotzone.server.cli.json_flags import read_generation_config, read_origins

    name = served_model_name or model
    log_to_stderr()

    with terminal.plain_errors(), ExitStack() as stack:
        # All that can be checked quickly is checked before the model is loaded.
        settings = EngineSettings(
            model,
            device,
            dtype,
            load_format,
            max_model_len,
            kv_cache_memory,
            quantization=quantization,
            speculation=not no_speculation,
            host_cache_memory=host_cache_memory,
            cache_dir=cache_dir,
            disk_cache_size=EngineSettings.disk_cache_size if disk_cache_size is None else disk_cache_size,
            cache_ttl=cache_ttl,
            token_budget=max_num_batched_tokens,
            max_running=max_num_seqs,
            graphs=not enforce_eager,
            progress=True,
            gpu_memory_utilization=gpu_memory_utilization,
        )
        origins, overrides = read_origins(allowed_origins or ()), read_generation_config(override_generation_config)
        listener = stack.enter_context(_bind(host, port))
        if not all(key.strip() for key in api_key or ()):
            raise ValueError("an --api-key is empty")
        if not (api_key or allow_unauthenticated or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            raise ValueError(
                f"anyone who can reach {host} could use the server: give --api-key, or --allow-unauthenticated"
            )
        if disk_cache_size is not None and not cache_dir:
            raise ValueError("--disk-cache-size needs --cache-dir")
        if max_num_seqs and max_num_batched_tokens and max_num_seqs > max_num_batched_tokens:
            raise ValueError("--max-num-seqs cannot exceed --max-num-batched-tokens: a step gives each one a token")

        from hotzone.server.engine.hosts import CoreProcess

        core = stack.enter_context(CoreProcess(settings))  # It loads while this process does its own imports.

        from hotzone.server.api.access import Access
        from hotzone.server.api.app import create_app, run
        from hotzone.server.chat.service import Chat
        from hotzone.server.cli.welcome import welcome
        from hotzone.server.engine.engine import Engine
        from hotzone.server.inspect.recording import SessionRecorder

        template, policy = options.read_template(chat_template), options.policy(fold, no_fold, compressor, keep_tool)
        recorders = [SessionRecorder(record)] if record else []
        engine = stack.enter_context(Engine(core))
        engine.defaults = replace(engine.defaults, **overrides)
        chat = Chat(engine, template, compression, policy)
        chat.observers += recorders
        access = Access(api_key or (), [host, *(allowed_host or ())], max_requests=max_requests, origins=origins)
        app = create_app(chat, name, access)
        listener.listen()
        terminal.say(welcome(engine, name, host, listener.getsockname()[1], access), err=True)
        run(app, engine, listener)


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
