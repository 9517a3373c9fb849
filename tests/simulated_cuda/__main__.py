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

from hotzone.server.engine.loading import load
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.testing.oracle import Oracle
from hotzone.server.testing.tiny_models import TINY_MODELS, save_random_model
from simulated_cuda import CARDS, TOY_CARD, Device, simulate
from simulated_cuda.cards import MIB
from simulated_cuda.workload import QWEN3_4B, Scene, agent_scenes, save_shape


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simulated_cuda")
    parser.add_argument("--card", type=int, choices=CARDS, help="the card's gigabytes")
    parser.add_argument("--sizes", action="store_true", help="real sizes, those of Qwen3-4B, in place of real values")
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
            run_with_sizes(device, Path(folder))
        else:
            run_with_values(device, save_random_model(Path(folder), options.family))


def run_with_values(device: Device, folder: Path) -> None:
    limits = {"kv_cache_memory": 4 * MIB, "host_cache_memory": 4 * MIB, "token_budget": 48, "max_running": 3}
    core, oracle = load(EngineSettings(str(folder), "cuda", "float32", **limits)).core, Oracle(folder)
    core.warm_up()
    for scene in agent_scenes(device, core, length=70, logprobs=3):
        show(scene)
        pairs = zip(scene.requests, scene.outputs, strict=True)
        error = max(oracle.errors(request.prompt, output.logprobs).max() for request, output in pairs)
        print(f"  largest difference from transformers: {error:.1e}")


def run_with_sizes(device: Device, folder: Path) -> None:
    core, runner, _ = load(EngineSettings(save_shape(folder, QWEN3_4B), "cuda", load_format="dummy"))
    core.warm_up()
    for scene in agent_scenes(device, core, length=3000, logprobs=None):
        show(scene)
    memory, pools = device.memory, sum(pool.nbytes for pool in runner.pools.values())
    sizes = {"card": device.card.memory, "context": device.card.context, "pools": pools, "graphs": memory.outside}
    sizes |= {"other tensors": memory.allocated - pools, "cached": memory.reserved - memory.allocated}
    print("MiB:", ", ".join(f"{name} {size // MIB}" for name, size in (sizes | {"free": memory.available}).items()))
    print("compiled:", dict(Counter(device.compiled)))


def show(scene: Scene) -> None:
    print(scene.name)
    for plan, operations, overlapped in scene.steps:
        tokens = [len(one.span.tokens) for one in plan.sequences]
        names = " ".join(operations) if len(operations) <= 12 else f"{operations.count('graph')} graph(s)"
        print(f"  {tokens} {'overlapped, ' * overlapped}{len(operations)} operations: {names}")


main()
