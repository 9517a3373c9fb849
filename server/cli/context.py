"""`hotzone context`."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotzone.compression.modes import Mode
from hotzone.server.cli import options, terminal
from hotzone.server.engine.settings import DEFAULT_MODEL

if TYPE_CHECKING:
    from hotzone.server.chat.types import ChatRequest


def context(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="A saved request or session; or several, in order.")
    ],
    model: Annotated[str, typer.Option(help="A hub name or a folder. Only its tokenizer is loaded.")] = DEFAULT_MODEL,
    chat_template: options.ChatTemplateFile = None,
    compression: options.Compression = Mode.CACHE,
    keep_tool: options.KeepTool = None,
    fold: options.Fold = None,
    no_fold: options.NoFold = None,
    compressor: options.OwnCompressor = None,
    max_model_len: Annotated[int | None, typer.Option(min=1, help="The window. By default the model's.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show what fills a context, or why a request misses the cache."""
    with terminal.plain_errors():
        policy = options.policy(fold, no_fold, compressor, keep_tool)
        names, requests = zip(*_read(files), strict=True)

        from hotzone.models.errors import ModelError
        from hotzone.models.families.parsing import read_config
        from hotzone.models.footprint import Footprint
        from hotzone.models.loading.hub import locate
        from hotzone.models.tokenizer import TokenBytes, load_tokenizer
        from hotzone.server.chat.preparation import Preparer, for_model
        from hotzone.server.chat.prompt.template import ChatTemplate
        from hotzone.server.chat.sessions.store import SessionStore
        from hotzone.server.inspect.breakdown import Contents, breakdown
        from hotzone.server.inspect.comparison import in_turn

        folder = locate(model, weights=False)
        tokenizer, window = load_tokenizer(folder), max_model_len
        # With the window given, the tokenizer of a model that cannot be served is enough.
        with suppress(ModelError) if window else nullcontext():
            config = read_config(folder)
            policy = for_model(policy, config.family.name, Footprint.of(config).parameters)
            window = window or config.context
        assert window
        template = ChatTemplate(tokenizer, options.read_template(chat_template))
        preparer, comparisons = Preparer(template, SessionStore(), mode=compression, policy=policy), []
        for number, (turn, comparison) in enumerate(in_turn(requests, preparer, TokenBytes(tokenizer))):
            if comparison:
                comparisons.append({"first": names[number - 1], "second": names[number], **comparison})
            if number == len(requests) - 1:
                parts = breakdown(Contents.of(turn), template, window)

    if as_json:
        typer.echo(json.dumps(parts | {"comparisons": comparisons}, indent=2))
        return
    terminal.print_breakdown(names[-1], parts)
    for comparison in comparisons:
        terminal.say("\n" + _describe(comparison))


def _read(files: list[Path]) -> list[tuple[str, "ChatRequest"]]:
    from hotzone.server.measure.sessions import read_documents

    documents = [document for file in files for document in read_documents(file)]  # before the slow imports

    from hotzone.server.api.dialects.saved import read_request

    return [(document.name, document.read(read_request)) for document in documents]


def _describe(comparison: dict[str, Any]) -> str:
    miss, parting = comparison["miss"], comparison["divergence"]
    lines = [
        "After {first}, {second} can reuse {reused_tokens:,} of its {prompt_tokens:,} tokens.".format(**comparison)
    ]
    lines.append(
        f"It misses ({miss['reason']}): {miss['detail']}." if miss else "It is warm: only what is new is computed."
    )
    if miss and parting:
        lines.append(f"The prompts part at token {parting['token']:,}:")
        lines += [
            f"  {label:6}{parting[key]!r}" for label, key in (("after", "common"), ("was", "was"), ("now", "now"))
        ]
    return "\n".join(lines)
