"""`hotzone chat`."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotzone.server.cli import options, terminal

if TYPE_CHECKING:
    from hotzone.server.client import Remote

_HELP = "/context shows what fills the context, /new starts again, and /quit or Ctrl-D leaves."


def chat(
    url: options.ServerUrl = options.DEFAULT_URL,
    api_key: options.ClientKey = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="At 1, small models ramble.")] = 0.6,
) -> None:
    """Chat with a running server, and see what each turn reused."""
    import asyncio

    from hotzone.server.client import Remote

    if sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` editing and history)

    remote, opening = Remote(url, api_key=api_key), [{"role": "system", "content": system}] if system else []
    messages, sampling = list(opening), {"max_tokens": max_tokens, "temperature": temperature}
    with asyncio.Runner() as runner:
        with terminal.plain_errors():
            terminal.say(f"{runner.run(remote.model())} at {remote.url}. {_HELP}")
        while (line := _next_line()) not in ("/quit", "/exit"):
            try:
                if line == "/new":
                    messages = list(opening)
                    terminal.say("A new conversation.")
                elif line == "/context":
                    runner.run(_show_context(remote, messages))
                elif line.startswith("/") and line[1:].isalpha():
                    terminal.say(_HELP)
                elif line:
                    asked = [*messages, {"role": "user", "content": line}]
                    messages = [*asked, runner.run(_reply(remote, asked, sampling))]
            except KeyboardInterrupt:
                terminal.say("\nStopped. That exchange is not kept.")
            except ConnectionError as error:
                terminal.say(f"hotzone: {error}", err=True)


def _next_line() -> str:
    with suppress(EOFError, KeyboardInterrupt):
        return input("\n> ").strip()
    terminal.say("")
    return "/quit"


async def _show_context(remote: "Remote", messages: list[dict[str, str]]) -> None:
    if messages:
        terminal.print_breakdown("This conversation", await remote.post("/context", {"messages": messages}))
    else:
        terminal.say("The context is empty.")


async def _reply(remote: "Remote", messages: list[dict[str, str]], sampling: dict[str, Any]) -> dict[str, str]:
    reply = {"role": "assistant", "content": "", "reasoning_content": ""}
    body = {"model": await remote.model(), "messages": messages, "stream": True, **sampling}
    async for event in remote.events("/v1/chat/completions", body):
        if "error" in event:
            raise ConnectionError(event["error"]["message"])
        for choice in event["choices"]:
            for field in ("reasoning_content", "content"):
                if text := choice["delta"].get(field):
                    after_thought = field == "content" and reply["reasoning_content"] and not reply[field]
                    terminal.say("\n\n" + text if after_thought else text, nl=False, dim=field != "content")
                    reply[field] += text
        if "hotzone" in event:
            terminal.say("\n" + _cache_line(event["hotzone"]), dim=True)
    return reply


def _cache_line(report: dict[str, Any]) -> str:
    figures = (
        "{reused_tokens:,} of {prompt_tokens:,} tokens reused, {computed_tokens:,} computed in {prefill_ms:,.0f} ms"
    )
    why = f"; {report['miss']['detail'].rpartition(': ')[0]}" if report["miss"] else ""
    return f"[cache {report['turn']}: {figures.format(**report)}{why}]"
