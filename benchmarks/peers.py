"""`hotzone bench`'s measurements on hotzone and on vLLM's CPU build, run by run in turn.

python benchmarks/peers.py VLLM_ENVIRONMENT [MODEL]
"""

import asyncio
import sys
from dataclasses import astuple
from pathlib import Path

import servers

from hotzone.models.hub import locate
from hotzone.server.engine.settings import DEFAULT_MODEL
from hotzone.server.measure.speed import Speed, measure, warm_up


async def main(environment: str, model: str = DEFAULT_MODEL) -> None:
    folder = locate(model, weights=True)
    with servers.hotzone(folder) as ours, servers.vllm(Path(environment), folder) as theirs:
        contenders = {"hotzone": ours, "vLLM": theirs}
        for context in (512, 4096):
            runs: dict[str, list[Speed]] = {name: [] for name in contenders}
            for _ in range(3):
                for name, server in contenders.items():
                    with server.awake() as target:
                        await warm_up(target)
                        runs[name].append(await measure(target, context, tokens=64, streams=8))
            for name, server in contenders.items():
                figures = (f"{value:.1f}" for value in astuple(Speed.median(runs[name])))
                print(name, *figures, f"start {server.start_seconds:.1f}", flush=True)


asyncio.run(main(*sys.argv[1:]))
