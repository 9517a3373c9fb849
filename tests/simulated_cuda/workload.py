"""An agent's requests, which take an engine through each kind of step, and the models to send them to."""

import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hotzone.models.tokenizer import byte_tokenizer
from hotzone.server.engine.core import EngineCore
from hotzone.server.engine.loading import Loaded, load
from hotzone.server.engine.request import Grammar, Output, Request, Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.shapes import SHAPES
from hotzone.server.testing.driver import generate_together
from hotzone.server.testing.tiny_models import save_random_model
from simulated_cuda.cards import MIB
from simulated_cuda.device import Device, Step

DIGITS = Grammar("start: (/[0-9]/ | <[0]>){200}", frozenset({1}))
"""It allows token 0 too, which is the only one that a device without values ever draws."""


class Scene(NamedTuple):
    """Requests that arrived together, and what came of them."""

    requests: Sequence[Request]
    outputs: list[Output]
    steps: list[Step]


def real_sized(folder: Path, shape: str, **changes: Any) -> EngineSettings:
    """A well-known model without weights, and every other setting at its default."""
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | {"max_position_embeddings": 40960} | changes))
    return EngineSettings(str(folder), "cuda", load_format="dummy")


def tiny(folder: Path, family: str, **changes: Any) -> EngineSettings:
    """The interpreter takes about as long for each head of each token, so there are few of both."""
    save_random_model(folder, family, num_attention_heads=2, num_key_value_heads=1, **changes)
    sizes = {"kv_cache_memory": 4 * MIB, "host_cache_memory": 4 * MIB, "token_budget": 48, "max_running": 3}
    return EngineSettings(str(folder), "cuda", "float32", **sizes)


def text(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(10, 256), k=length)


def sampled(prompt: Sequence[int], tokens: int, grammar: Grammar | None = None, **options: Any) -> Request:
    options = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": len(prompt)} | options
    return Request(prompt, Sampling(tokens, ignore_eos=True, **options), grammar=grammar)


def started(settings: EngineSettings) -> Loaded:
    loaded = load(settings)
    loaded.core.warm_up()
    return loaded


def play(device: Device, core: EngineCore, *requests: Request) -> Scene:
    first = len(device.steps)
    outputs = generate_together(core, requests)
    return Scene(requests, outputs, device.steps[first:])


def push_off_the_device(core: EngineCore) -> None:
    """As pressure on the pools would, in less time."""
    for manager in core.cache.managers:
        while manager.pool.cached:
            manager.pool.evict()


def agent_scenes(device: Device, core: EngineCore, length: int, **options: Any) -> Iterator[tuple[str, Scene]]:
    """`length` is that of the longest first prompt. The options are added to every request's sampling."""

    def request(*arguments: Any, **own: Any) -> Request:
        return sampled(*arguments, **own, **options)

    stem = text(length, 0)
    yield "plain", (first := play(device, core, request(stem, 4)))
    history = [*stem, *first.outputs[0].tokens, *text(18, 1)]
    yield "warm turn", play(device, core, request(history, 2))
    push_off_the_device(core)
    yield "grammar", play(device, core, request(text(5, 2), 5, DIGITS))
    # The reply repeats its prompt, so drafts are made. They are right until the penalty outweighs the bias.
    yield "drafts", play(device, core, request([0] * 12, 16, logit_bias={0: 100, 7: 88}, frequency_penalty=2))
    penalised = request(text(6, 3), 5, repetition_penalty=1.5, frequency_penalty=0.5, top_k=0)
    yield "mixed", play(device, core, penalised, request(text(3, 4), 4, temperature=0), request(text(length - 8, 5), 1))
    yield "host tier", play(device, core, request([*history, *text(3, 6)], 2))
