"""Runs the workloads of `make bench` on this checkout and on another in turn, to show what a change has cost."""

import argparse
import asyncio
import json
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import servers
import workloads
from peers import POOL, recorded_replies
from steering import widened
from workloads import Figure

from hotzone.models.loading.hub import locate
from hotzone.models.tokenizer import load_tokenizer
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.measure.sessions import SAMPLE, read_sessions

PARTS = ["speeds", "start", "sessions", "drafting", "int8"]


async def run(options: argparse.Namespace, scratch: Path) -> AsyncIterator[Figure]:
    model = widened(locate(servers.SMOLLM2, weights=True), scratch / "model", 32768)

    def pair(stack: ExitStack, *flags: str, scripts: Path | None = None) -> list[servers.Server]:
        started = (
            servers.hotzone(model, *POOL, *flags, scripts=scripts, checkout=one) for one in (None, options.other)
        )
        return [stack.enter_context(server) for server in started]

    with ExitStack() as stack:
        plain = pair(stack, "--no-speculation")
        for context in options.contexts if "speeds" in options.parts else ():
            for figure in await workloads.speeds(*plain, context, options.runs):
                yield figure
        weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
        if "drafting" in options.parts:
            sides = [await workloads.responsiveness(server, 2 * 10**9, weights) for server in plain]
            for ours, theirs in zip(*sides, strict=True):
                yield ours._replace(theirs=theirs.ours)
            drafting = pair(stack)
            for figure in await workloads.rewrite(*drafting, options.runs) + await workloads.drafting_in_vain(
                *drafting
            ):
                yield figure

    if "start" in options.parts:
        starts = []
        for _ in range(options.runs):
            with ExitStack() as stack:
                starts.append([server.start_seconds for server in pair(stack)])
        yield Figure("Start to first answer", "s", *map(median, zip(*starts, strict=True)))

    if "int8" in options.parts:
        with ExitStack() as stack:
            quantised = pair(stack, "--no-speculation", "--quantization", "int8")
            for figure in (await workloads.speeds(*quantised, 4096, options.runs))[:2]:
                yield figure._replace(name=f"int8: {figure.name}")

    if "sessions" in options.parts:
        sessions, tokenizer = [one for file in options.sessions for one in read_sessions(file)], load_tokenizer(model)
        replies = recorded_replies(
            sessions, ChatTemplate(tokenizer, options.template.read_text()), tokenizer.eos_token_id
        )
        (scripts := scratch / "replies.json").write_text(json.dumps(replies))
        with ExitStack() as stack:
            steered, lengths = pair(stack, "--chat-template", str(options.template), scripts=scripts), iter(replies)
            prefill, whole = [0.0, 0.0], [0.0, 0.0]
            for session, end in [(one, turn) for one in sessions for turn in one.turns()]:
                body = {"messages": session.messages[:end], "tools": session.tools, "max_tokens": len(next(lengths))}
                for side, server in enumerate(steered):
                    with server.awake() as target:
                        await target.model()
                        timing, _ = await target.generate(workloads.CHAT, body | {"temperature": 0.7})
                    prefill[side] += timing.first_token - timing.sent
                    whole[side] += timing.last_token - timing.sent
            yield Figure("Prefill of recorded sessions", "s", *prefill)
            yield Figure("Whole recorded sessions", "s", *whole)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout in which `make build/hotzone` has been run")
    parser.add_argument("--template", type=Path, help="a chat template with tools; the sessions need one")
    parser.add_argument("--sessions", type=Path, nargs="+", default=[SAMPLE])
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    if "sessions" in options.parts and not options.template:
        parser.error("the part 'sessions' needs --template")
    with tempfile.TemporaryDirectory() as scratch:
        async for one in run(options, Path(scratch)):
            print(
                f"{one.name}: {one.ours:,.4g} against {one.theirs:,.4g} {one.unit}; ratio {one.ratio:.3f}", flush=True
            )


asyncio.run(main())
