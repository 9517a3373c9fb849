"""`hotzone eval`."""

import json
import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from hotzone.compression.modes import Mode
from hotzone.server.cli import options, terminal
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings

if TYPE_CHECKING:
    from hotzone.server.measure.evaluation.respondents import Respondent
    from hotzone.server.measure.evaluation.summary import Comparison, Summary

_HEADINGS = [
    "Items",
    "Right in off",
    "Right",
    "Difference",
    "95% interval",
    "Tokens saved",
    "Prefill s in off",
    "Prefill s",
]


def evaluate(
    model: options.ModelOrServedName = None,
    url: options.Url = None,
    api_key: options.ClientKey = None,
    items: Annotated[int, typer.Option(min=1, help="How many questions and actions to ask.")] = 440,
    seed: Annotated[int, typer.Option(help="The same seed gives the same items.")] = 0,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A mode or fold to compare; repeatable. By default, all.")
    ] = None,
    kind: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A kind of output; repeatable. By default, all.")
    ] = None,
    think: Annotated[bool, typer.Option("--think", help="Let the model reason before it answers.")] = False,
    as_json: options.AsJson = False,
    plot: options.PlotFile = None,
    fold: options.Fold = None,
    no_fold: options.NoFold = None,
    compressor: options.OwnCompressor = None,
    chat_template: options.ChatTemplateFile = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_cache_memory: options.KvCacheMemory = None,
    quantization: options.Quantization = None,
) -> None:
    """Measure whether compression makes a model answer or act worse."""
    import asyncio

    from hotzone.compression.folds.catalogue import FOLDS
    from hotzone.server.client import Remote
    from hotzone.server.measure.evaluation.respondents import LocalRespondent, RemoteRespondent
    from hotzone.server.measure.evaluation.scenes import KINDS, scenes
    from hotzone.server.measure.evaluation.summary import Summary, details
    from hotzone.server.measure.evaluation.trial import Trial

    # A user's compressor may print, and that must not get into the JSON.
    with terminal.plain_errors(), redirect_stdout(sys.stderr), ExitStack() as stack:
        policy = options.policy(fold, no_fold, compressor)
        options.check_plot(plot)
        modes = [mode for mode in Mode if mode is not Mode.OFF]
        _check_choice("--only", only, [*modes, *FOLDS])
        _check_choice("--kind", kind, list(KINDS))
        respondent: Respondent
        if url:
            # A client belongs to one event loop, so this first request gets one of its own.
            served = asyncio.run(Remote(url, model, api_key).describe())
            name, respondent = model or served["id"], RemoteRespondent(Remote(url, model or served["id"], api_key))
            policy = replace(policy, model_folds=frozenset(served.get("default_folds", policy.model_folds)))
        else:
            from hotzone.server.chat.service import Chat
            from hotzone.server.engine.engine import Engine

            settings = EngineSettings(
                model or DEFAULT_MODEL, device, dtype, kv_cache_memory=kv_cache_memory, quantization=quantization
            )
            template = options.read_template(chat_template)
            chat = Chat(stack.enter_context(Engine(settings)), template, policy=policy)
            name, respondent, policy = settings.model, LocalRespondent(chat), chat.policy
        names = only or [*modes, *(policy.folds if compressor else FOLDS.keys() - set(policy.removed))]
        trial = Trial(
            respondent,
            policy,
            modes=[mode for mode in modes if mode in names],
            folds=[one for one in FOLDS if one in names],
            thinking=think,
        )
        with terminal.progress("Asking", items) as advance:
            outcomes = asyncio.run(trial.run(scenes(seed, items, dict.fromkeys(kind or KINDS)), advance))

    summary = Summary.of(outcomes, policy)
    flags = summary.flags
    if compressor and "--compression" not in flags:
        flags = ["--compressor", compressor, *flags]
    if missing := [mode for mode in trial.modes if mode not in summary.modes]:
        terminal.say(f"Note: {url} is no hotzone server, so {' and '.join(missing)} could not be asked.", err=True)
    elif url and any(mode.elides for mode in trial.modes):
        terminal.say("Note: token and auto use the server's own folds or compressor, and not this command's.", err=True)
    if as_json:
        fields = {"model": name, "seed": seed, **asdict(summary), "flags": flags, "items": details(outcomes)}
        typer.echo(json.dumps(fields, indent=2))
    else:
        _print(summary, name, flags)
    if plot:
        from hotzone.server.measure.evaluation.plot import plot as draw

        draw(summary, name, plot)


def _check_choice(flag: str, given: list[str] | None, known: list[str]) -> None:
    if unknown := set(given or ()) - set(known):
        raise ValueError(f"{flag} does not take {min(unknown)!r}; choose from {', '.join(known)}")


def _print(summary: "Summary", model: str, flags: list[str]) -> None:
    tables = [
        (f"{model}: each mode against off", "Mode", summary.modes),
        ("The mode cache, by kind of output", "Kind", summary.kinds),
        ("Each fold alone, on the output that it changes", "Fold", summary.folds),
    ]
    for title, heading, rows in tables:
        if rows:
            terminal.print_table(title, [heading, *_HEADINGS], [[name, *_cells(row)] for name, row in rows.items()])
    if not any(row.has_evidence for _, _, rows in tables for row in rows.values()):
        terminal.say("Too few of the compared items were right in off for this run to recommend any flags.", bold=True)
        return
    if summary.unsettled:
        terminal.say(f"These items do not settle {', '.join(summary.unsettled)}. More --items would narrow that.")
    if hurting := [name for name, row in summary.modes.items() if row.hurts]:
        terminal.say(f"This model does measurably worse in: {', '.join(hurting)}.", fg="yellow")
    terminal.say(f"Flags for this model: {shlex.join(flags) or 'none, keep the defaults'}", bold=True)


def _cells(row: "Comparison") -> list[str]:
    return [
        *(f"{count:,}" for count in (row.items, row.right_off, row.right)),
        f"{row.difference:+.1f}",
        "{:+.1f} to {:+.1f}".format(*row.interval),
        f"{row.saved:.1%}",
        *(f"{seconds:.1f}" for seconds in (row.prefill_seconds_off, row.prefill_seconds)),
    ]
