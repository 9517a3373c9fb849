"""`hotzone bench`."""

import json
from contextlib import ExitStack
from dataclasses import asdict, astuple, replace
from typing import TYPE_CHECKING, Annotated

import typer

from hotzone.server.cli import options, terminal
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings

if TYPE_CHECKING:
    from hotzone.server.measure.speed import Speed
    from hotzone.server.measure.targets import Target


def bench(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder; with --url, the served name.")] = None,
    url: options.Url = None,
    api_key: options.ClientKey = None,
    context: Annotated[list[int], typer.Option(min=1, help="A prompt length; repeatable.")] = [512, 4096],  # noqa: B006
    tokens: Annotated[int, typer.Option(min=1, help="Tokens to generate.")] = 64,
    streams: Annotated[int, typer.Option(min=1, help="Concurrent requests that share the prompt.")] = 8,
    runs: Annotated[int, typer.Option(min=1, help="The median of this many is reported.")] = 3,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    load_format: options.LoadFormat = "auto",
    kv_cache_memory: options.KvCacheMemory = None,
    quantization: options.Quantization = None,
) -> None:
    """Measure prefill, decode and concurrent speed."""
    import asyncio

    from hotzone.server.client import Remote
    from hotzone.server.measure.targets import InProcess

    with terminal.plain_errors(), ExitStack() as stack:
        target: Target
        if url:
            target = Remote(url, model, api_key)
        else:
            from hotzone.server.engine.engine import Engine

            settings = EngineSettings(model or DEFAULT_MODEL, device, dtype, load_format, None, kv_cache_memory)
            # A reply to random tokens soon repeats itself, and drafts would make that look fast.
            settings = replace(settings, quantization=quantization, speculation=False)
            target = InProcess(stack.enter_context(Engine(settings)))
        speeds = asyncio.run(_measure(target, context, tokens, streams, runs))

    if as_json:
        typer.echo(json.dumps([asdict(speed) for speed in speeds], indent=2))
        return
    headings = ["Context", "Prefill, tokens/s", "Decode, tokens/s", "Cached, ms", f"{streams} streams, tokens/s"]
    rows = [[f"{speed.context:,}", *(f"{value:,.1f}" for value in astuple(speed)[1:])] for speed in speeds]
    terminal.print_table(f"Medians of {runs} runs", headings, rows)


async def _measure(target: "Target", contexts: list[int], tokens: int, streams: int, runs: int) -> list["Speed"]:
    from hotzone.server.measure.speed import Speed, measure, warm_up

    await warm_up(target)
    speeds = []
    for context in contexts:
        typer.echo(f"Measuring at {context:,} tokens", err=True)
        speeds.append(Speed.median([await measure(target, context, tokens, streams) for _ in range(runs)]))
    return speeds
