"""An agent's requests, which take an engine through each kind of step."""

import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hotzone.models.tokenizer import byte_tokenizer
from hotzone.server.engine.core import EngineCore
from hotzone.server.engine.request import Grammar, Output, Request, Sampling
from hotzone.server.testing.driver import generate_together
from simulated_cuda.device import Device, Step

DIGITS = Grammar("start: (/[0-9]/ | <[0]>){200}", frozenset({1}))
"""It allows token 0 too, which is the only one that a device without values ever draws."""

QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}


class Scene(NamedTuple):
    """Requests that arrived together, and what came of them."""

    name: str
    requests: Sequence[Request]
    outputs: list[Output]
    steps: list[Step]


def save_shape(folder: Path, config: dict[str, Any]) -> str:
    """A model without weights, for `load_format="dummy"`."""
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def play(device: Device, core: EngineCore, name: str, *requests: Request) -> Scene:
    first = len(device.steps)
    outputs = generate_together(core, requests)
    return Scene(name, requests, outputs, device.steps[first:])


def agent_scenes(device: Device, core: EngineCore, *, length: int, logprobs: int | None) -> Iterator[Scene]:
    """`length` is that of the longest first prompt."""

    def text(count: int, seed: int) -> list[int]:
        return random.Random(seed).choices(range(10, 256), k=count)

    def request(prompt: list[int], tokens: int, grammar: Grammar | None = None, **options: Any) -> Request:
        options = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": len(prompt)} | options
        return Request(prompt, Sampling(tokens, ignore_eos=True, logprobs=logprobs, **options), grammar=grammar)

    stem = text(length, 0)
    yield (first := play(device, core, "plain", request(stem, 5)))
    yield play(device, core, "warm turn", request([*stem, *first.outputs[0].tokens, *text(20, 1)], 2))
    yield play(device, core, "grammar", request(text(5, 2), 5, DIGITS))
    # The bias makes the reply repeat the prompt, so that drafts are made and accepted.
    yield play(device, core, "drafts", request([0] * 12, 24, logit_bias={0: 100}))
    penalised = request(text(6, 3), 6, repetition_penalty=1.5, frequency_penalty=0.5, top_k=0)
    yield play(device, core, "mixed", penalised, request(text(3, 4), 6, temperature=0), request(text(length, 5), 2))
