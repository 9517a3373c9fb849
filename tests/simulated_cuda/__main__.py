"""Runs an agent's requests, or a module, on the simulated device. From the repository's root:

PYTHONPATH=tests python -m simulated_cuda --family gemma4_text
PYTHONPATH=tests python -m simulated_cuda --sizes --card 12
PYTHONPATH=tests python -m simulated_cuda --sizes --card 80 -m hotzone.server.gpu_check
"""

import argparse
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.shapes import SHAPES
from hotzone.server.testing.oracle import Oracle
from hotzone.server.testing.tiny_models import TINY_MODELS
from simulated_cuda import CARDS, TOY_CARD, Device, simulate
from simulated_cuda.cards import MIB
from simulated_cuda.workload import Scene, agent_scenes, real_sized, started, tiny


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simulated_cuda")
    parser.add_argument("--card", type=int, choices=CARDS, help="the card's gigabytes")
    parser.add_argument("--sizes", action="store_true", help="real sizes in place of real values")
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-4B", help="the model, for real sizes")
    parser.add_argument("--family", choices=TINY_MODELS, default="qwen3", help="the tiny model, for real values")
    parser.add_argument("--side-streams-first", action="store_true", help="let them overtake the default stream")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    options = parser.parse_args()
    card = CARDS.get(options.card, CARDS[12] if options.sizes else TOY_CARD)
    simulation = simulate(card, values=not options.sizes, side_streams_first=options.side_streams_first)
    with tempfile.TemporaryDirectory() as folder, simulation as device:
        if options.module:
            sys.argv = options.module
            runpy.run_module(options.module[0], run_name="__main__")
        elif options.sizes:
            run_with_sizes(device, real_sized(Path(folder), options.shape))
        else:
            run_with_values(device, tiny(Path(folder), options.family))


def run_with_values(device: Device, settings: EngineSettings) -> None:
    core, oracle = started(settings).core, Oracle(settings.model)
    for name, scene in agent_scenes(device, core, 70, logprobs=3):
        show(name, scene)
        pairs = zip(scene.requests, scene.outputs, strict=True)
        error = max(oracle.errors(request.prompt, output.logprobs).max() for request, output in pairs)
        print(f"  largest difference from transformers: {error:.1e}")


def run_with_sizes(device: Device, settings: EngineSettings) -> None:
    core, runner, _ = started(settings)
    for name, scene in agent_scenes(device, core, 3000):
        show(name, scene)
    memory, pools = device.memory, sum(pool.nbytes for pool in runner.pools.values())
    sizes = {"card": device.card.memory, "context": device.card.context, "pools": pools, "graphs": memory.outside}
    sizes |= {"other tensors": memory.allocated - pools, "cached": memory.reserved - memory.allocated}
    print("MiB:", ", ".join(f"{name} {size // MIB}" for name, size in (sizes | {"free": memory.available}).items()))
    print("compiled:", dict(Counter(device.compiled)))


def show(name: str, scene: Scene) -> None:
    print(name)
    for plan, operations, overlapped in scene.steps:
        tokens = [len(one.span.tokens) for one in plan.sequences]
        names = " ".join(operations) if len(operations) <= 12 else f"{operations.count('graph')} graph(s)"
        print(f"  {tokens} {'overlapped, ' * overlapped}{len(operations)} operations: {names}")


main()
