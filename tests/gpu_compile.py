"""Compiles the GPU back end's kernels for real cards, with no card. Prints JSON.

Small models with real heads are loaded for each card, and every launch that they or a candidate kernel would make is
noted. Each compilation takes seconds, so the cards share out the models, and each kernel's variants. Every kernel is
still compiled for every card. With --all, nothing is left out. compiled_matmuls.py does the matrix products.

It is a script because Triton decides on import whether it compiles or interprets.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hotzone.kernels.gpu import GpuKernels
from hotzone.kernels.gpu.card import Card
from hotzone.kernels.gpu.linear import Matmuls
from hotzone.kernels.spans import Span
from hotzone.server.engine.loading import load
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.testing.tiny_models import tiny_config

KIB = 1024
CARDS = [
    Card(40, 64 * KIB, 75),
    Card(108, 163 * KIB, 80),
    Card(28, 99 * KIB, 86),
    Card(128, 99 * KIB, 89),
    Card(132, 227 * KIB, 90),
    Card(170, 99 * KIB, 120),
]
WIDTHS = {"hidden_size": 1024, "intermediate_size": 64, "moe_intermediate_size": 64, "vocab_size": 8192}
RECURRENCE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "shared_expert_intermediate_size": 64}
# Query heads, KV heads and head size. There is one for each card.
HEADS = [(32, 8, 128), (15, 5, 64), (16, 2, 256), (8, 1, 512), (32, 8, 128), (28, 4, 128)]


class EveryCandidate:
    """A chooser that launches each candidate once, and checks none."""

    def choose(self, name, candidates, expected, tolerance=None):
        for build in candidates.values():
            build()()
        return next(iter(candidates))


def model(family, heads, **changes):
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    return tiny_config(family, **dict(zip(names, heads, strict=True)), **WIDTHS, **changes)


def models_for(number, everything):
    """The first has every kind of kernel. A window is added on every other card."""
    own = range(len(CARDS)) if everything else [number]
    models = [model("qwen3_5_moe_text", HEADS[n], **RECURRENCE) for n in own]
    if everything or number % 2:
        models.append(model("mistral", (8, 4, 256), sliding_window=512))
    return models


def launches(card, configs):
    """By kernel, the variants that these models launch, largest first: their constants, and a function to compile."""
    variants, run = defaultdict(dict), JITFunction.run

    def note(kernel, *arguments, grid, warmup, **keywords):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        variables = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}
        constants = {name: value for name, value in values.items() if name not in variables or value is None}
        dtypes = [value.dtype for value in values.values() if isinstance(value, torch.Tensor)]
        compile = partial(run, kernel, *arguments, grid=grid, warmup=True, **keywords)
        variants[kernel.__name__].setdefault(repr((constants, dtypes)), (constants, compile))

    def size(variant):
        return math.prod(value for name, value in variant[0].items() if type(value) is int and name != "WINDOW")

    dtype = torch.bfloat16 if card.architecture >= 80 else torch.float16
    # No kernel runs, so no value matters, and random ones take long to make.
    blank = patch.object(torch, "randn", lambda *shape, generator=None, **options: torch.zeros(*shape, **options))
    no_products = patch.multiple(Matmuls, linear=zeros_for, grouped=Mock(return_value=None))
    with patch.object(JITFunction, "run", note), blank, no_products:
        for config in configs:
            with tempfile.TemporaryDirectory() as folder:
                config.save_pretrained(folder)
                sizes = {"kv_cache_memory": 2**25, "token_budget": 128, "max_running": 2}
                kernels = GpuKernels(torch.device("cpu"), dtype, card, EveryCandidate())
                runner = load(EngineSettings(folder, load_format="dummy", **sizes), kernels, record).runner
            with torch.inference_mode():
                runner.forward([Span([0] * 100, 0, [0, 1], 1, [0, 1], {100: 0})])
    return {name: sorted(own.values(), key=size, reverse=True) for name, own in variants.items()}


def zeros_for(matmuls, matrix, bias):
    return lambda x: x.new_zeros(len(x), matrix.shape[0])


def record(step):
    step()
    return step


def describe(name, card, constants, binary):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "cubin")).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {
        "kernel": name,
        "architecture": card.architecture,
        "constants": constants,
        "shared": binary.metadata.shared,
        "shared_limit": card.shared_memory,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "matrix": bool(re.search(r"wgmma|mma\.sync", binary.asm["ptx"])),
        "wide_loads": bool(re.search(r"ld\.global[.:\w]*\.v4|cp\.async\.cg", binary.asm["ptx"])),
        "waits_for_inputs": "griddepcontrol.wait" in binary.asm["ptx"],
    }


def binaries(everything):
    for number, card in enumerate(CARDS):
        target = GPUTarget("cuda", card.architecture, 32)
        driver = SimpleNamespace(
            get_current_device=partial(int, number), get_current_stream=int, get_current_target=lambda own=target: own
        )
        for name, variants in launches(card, models_for(number, everything)).items():
            # The largest is the likeliest not to fit. Where there are many, each card takes another one too.
            chosen = {0, len(variants) * (number + 1) // (len(CARDS) + 1)} if len(variants) > len(CARDS) else {0}
            for index in range(len(variants)) if everything else sorted(chosen):
                constants, compile = variants[index]
                with patch.object(triton.runtime.driver, "_active", driver):
                    yield describe(name, card, constants, compile())


if __name__ == "__main__":
    json.dump(list(binaries("--all" in sys.argv)), sys.stdout, default=str)
