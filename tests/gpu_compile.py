"""Compiles every launch that the GPU back end makes, for real cards, with no card. Prints JSON.

With --all, every shape is compiled for every card.
It is a script because Triton decides on import whether it compiles or interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partialmethod

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from hotzone.kernels.gpu import Card, GpuKernels
from hotzone.kernels.parameters import DeltaShape
from hotzone.kernels.quantized import Coding, Quantized
from hotzone.kernels.trials import Heads, attention, by_token, recurrence

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
DECODE, MIXED, SHARED = [(70, 1)], [(70, 1), (0, 120)], [(260, 1), (260, 1)]


def experts(kernels, coding, batch):
    """At the size of Qwen3-30B-A3B's."""
    rows, codes = sum(new for _, new in batch), torch.zeros(1536, 2048, dtype=torch.uint8)
    weight = codes.bfloat16() if coding is None else Quantized(coding, codes, torch.ones(1536, 16), codes[:, :16])
    kernels.grouped_linear([weight] * 2)(torch.zeros(rows, 2048).bfloat16(), torch.tensor([0, 1, rows]))


# Each compilation takes seconds, so the rarer shapes are shared out. sm_89 has the least shared memory.
CASES = [
    (by_token, 960, [DECODE], (80, 89, 90)),
    (by_token, 960, [MIXED], (89,)),
    (experts, None, [DECODE, MIXED], (90,)),
    (experts, Coding.INT4, [DECODE, MIXED], (80,)),
    (attention, Heads(15, 5, 64), [MIXED, SHARED], (80,)),
    (attention, Heads(32, 8, 128, normed=True), [MIXED, SHARED], (89, 90)),
    (attention, Heads(8, 4, 256, normed=True, window=512), [MIXED], (90,)),
    (attention, Heads(8, 1, 512, normed=True), [MIXED], (89,)),
    (recurrence, DeltaShape(16, 32, 128, 128, 4), [MIXED], (80, 89, 90)),
]
compiled = {}


def compile_instead(kernel, architecture, *arguments, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages", "enable_fp_fusion") if name in keywords}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
    tensors = [index for index, name in enumerate(kernel.arg_names) if isinstance(values[name], torch.Tensor)]
    assert all(values[kernel.arg_names[index]].data_ptr() % 16 == 0 for index in tensors)
    key = repr((architecture, kernel.__name__, signature, constants))
    if key in compiled:
        return
    source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in tensors})
    binary = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    compiled[key] = {
        "kernel": kernel.__name__,
        "architecture": architecture,
        "constants": {
            name: value for name, value in constants.items() if name in ("ROWS", "SIZE", "WINDOW", "INPUTS", "parts")
        },
        "shared": binary.metadata.shared,
        "shared_limit": SHARED_MEMORY[architecture],
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "matrix": bool(re.search(r"wgmma|mma\.sync", binary.asm["ptx"])),
        "wide_loads": bool(re.search(r"ld\.global[.\w]*\.v4|cp\.async\.cg", binary.asm["ptx"])),
    }


for architecture, shared_memory in SHARED_MEMORY.items():
    JITFunction.run = partialmethod(compile_instead, architecture)
    for results, shape, batches, architectures in CASES:
        for multiprocessors in (1, 132):  # unsplit, and split
            for batch in batches if architecture in architectures or "--all" in sys.argv else ():
                results(
                    GpuKernels(torch.device("cpu"), torch.bfloat16, Card(multiprocessors, shared_memory)), shape, batch
                )
json.dump(list(compiled.values()), sys.stdout)
