"""`hotzone replay`."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotzone.compression.modes import Mode
from hotzone.server.cli import options, terminal
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings
from hotzone.server.sizes import format_size

if TYPE_CHECKING:
    from hotzone.server.measure.players import Player
    from hotzone.server.measure.replay import Disturbances, Row
    from hotzone.server.measure.sessions import Session

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "original_tokens": ("Original", "{:,}".format),
    "prompt_tokens": ("Prompt", "{:,}".format),
    "reused_tokens": ("Reused", "{:,}".format),
    "computed_tokens": ("Computed", "{:,}".format),
    "preservation": ("Hot zone", "{:.1%}".format),
    "reused_bytes": ("KV reused", format_size),
    "prefill_seconds": ("Prefill s", "{:.2f}".format),
    "recall": ("Recall", "{:.1%}".format),
    "nll_per_token": ("NLL/token", "{:.4f}".format),
    "miss": ("Miss", lambda miss: miss["reason"]),
}


def replay(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Sessions, or folders of them; with none, a sample.", metavar="FILE...")
    ] = None,
    model: options.ModelOrServedName = None,
    mode: Annotated[list[Mode] | None, typer.Option(help="Repeatable. By default, all four.")] = None,
    change_at: Annotated[list[int] | None, typer.Option(min=1, help="Change the system prompt at this turn.")] = None,
    cold_at: Annotated[list[int] | None, typer.Option(min=1, help="Empty the cache before this turn.")] = None,
    cold_every: Annotated[int | None, typer.Option(min=1, help="Empty the cache before every Nth turn.")] = None,
    quality: Annotated[bool, typer.Option("--quality", help="Score the recorded replies under each mode.")] = False,
    url: options.Url = None,
    api_key: options.ClientKey = None,
    as_json: options.AsJson = False,
    plot: options.PlotFile = None,
    keep_tool: options.KeepTool = None,
    fold: options.Fold = None,
    no_fold: options.NoFold = None,
    compressor: options.OwnCompressor = None,
    chat_template: options.ChatTemplateFile = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    load_format: options.LoadFormat = "auto",
    max_model_len: options.MaxModelLen = None,
    kv_cache_memory: options.KvCacheMemory = None,
    quantization: options.Quantization = None,
) -> None:
    """Run recorded sessions once in each compression mode."""
    import asyncio

    from hotzone.server.client import Remote
    from hotzone.server.measure.players import LocalPlayer, RemotePlayer
    from hotzone.server.measure.replay import Disturbances, total
    from hotzone.server.measure.sessions import SAMPLE, read_sessions

    modes = list(dict.fromkeys([Mode.OFF] * quality + (mode or list(Mode))))
    with terminal.plain_errors(), ExitStack() as stack:
        sessions = [session for file in files or [SAMPLE] for session in read_sessions(file)]
        options.check_plot(plot)
        if url and (fold or no_fold or compressor):
            raise ValueError("with --url the server compresses, so give --fold, --no-fold and --compressor to it")
        policy = options.policy(fold, no_fold, compressor, keep_tool)
        if url and quality:
            raise ValueError("--quality needs the model in this process, so it does not go with --url")
        player: Player
        if url:
            player = RemotePlayer(Remote(url, model, api_key))
        else:
            from hotzone.server.chat.service import Chat
            from hotzone.server.engine.engine import Engine

            settings = EngineSettings(
                model or DEFAULT_MODEL,
                device,
                dtype,
                load_format,
                max_model_len,
                kv_cache_memory,
                quantization=quantization,
            )
            template = options.read_template(chat_template)
            chat = Chat(stack.enter_context(Engine(settings)), template, policy=policy)
            player = LocalPlayer(chat, quality=quality)
        results = asyncio.run(
            _replay(sessions, modes, player, Disturbances(change_at or (), cold_at or (), cold_every))
        )

    totals = {name: total([turn for result in results for turn in result["modes"][name]["turns"]]) for name in modes}
    if as_json:
        typer.echo(json.dumps({"sessions": results, "total": totals}, indent=2))
    else:
        _print(results, totals)
    if plot:
        from hotzone.server.measure import replay_plot

        replay_plot.plot(results, plot)


async def _replay(
    sessions: list["Session"], modes: list[Mode], player: "Player", disturbances: "Disturbances"
) -> list["Row"]:
    from hotzone.server.measure import replay

    with terminal.progress("Replaying", len(modes) * sum(len(session.turns()) for session in sessions)) as advance:
        results = [await replay.replay(session, modes, player, disturbances, advance) for session in sessions]
    for result in results:
        if result["replayed_turns"] < result["recorded_turns"]:
            cut = "{name} was cut after {replayed_turns} of {recorded_turns} turns".format(**result)
            terminal.say(f"Note: {cut}, because the next does not fit the model's context.", err=True)
    return results


def _print(results: list["Row"], totals: dict[Mode, "Row"]) -> None:
    tables = [
        (f"{result['name']}, {mode}", "Turn", {**{turn["number"]: turn for turn in run["turns"]}, "All": run["total"]})
        for result in results
        for mode, run in result["modes"].items()
    ]
    for title, heading, rows in [*tables, ("All sessions", "Mode", totals)]:
        shown = [key for key in _COLUMNS if any(row.get(key) is not None for row in rows.values())]
        cells = [
            [str(name), *("" if row.get(key) is None else _COLUMNS[key][1](row[key]) for key in shown)]
            for name, row in rows.items()
        ]
        terminal.print_table(title, [heading, *(_COLUMNS[key][0] for key in shown)], cells)
