"""Runs the workloads of `make bench` on this checkout and on another in turn, to show what a change has cost."""

import argparse
import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import servers
import workloads
from peers import POOL, parse_workloads, script_sessions
from steering import widened
from workloads import Figure

from hotzone.models.loading.hub import locate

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
        sessions, lengths, scripts = script_sessions(options, model, scratch)
        with ExitStack() as stack:
            ours, theirs = pair(stack, "--chat-template", str(options.template), scripts=scripts)
            prefill, whole = await workloads.play_sessions({"ours": ours, "theirs": theirs}, {}, sessions, lengths)
            yield Figure("Prefill of recorded sessions", "s", **prefill)
            yield Figure("Whole recorded sessions", "s", **whole)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout in which `make build/hotzone` has been run")
    options = parse_workloads(parser, PARTS, runs=5)
    with tempfile.TemporaryDirectory() as scratch:
        async for one in run(options, Path(scratch)):
            print(
                f"{one.name}: {one.ours:,.4g} against {one.theirs:,.4g} {one.unit}; ratio {one.ratio:.3f}", flush=True
            )


asyncio.run(main())
