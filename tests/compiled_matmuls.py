"""The matrix products, compiled for real cards. test_gpu_matmul.py runs this file in a process of its own."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hotzone.kernels.gpu import Card
from hotzone.kernels.gpu.linear import Weight, multiply, widen_and_multiply
from hotzone.kernels.gpu.tilings import row_classes
from hotzone.kernels.quantized import Coding, Quantized

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
SIZE = 4096


class Compiler:
    """Launches products with a weight of 4096 by 4096, and keeps the binaries in place of running them."""

    def __init__(self, monkeypatch, architecture, coding, *, experts=0, group=128):
        self.card = Card(132, 1024 * SHARED_KIB[architecture], architecture)
        dtype, self.binaries, run = torch.bfloat16 if architecture >= 80 else torch.float16, [], JITFunction.run
        driver = SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(JITFunction, "run", lambda *a, **k: self.binaries.append(run(*a, **k | {"warmup": True})))
        with torch.device("meta"):
            matrix = torch.empty(SIZE * (experts or 1), SIZE, dtype=dtype)
            scales = torch.empty(len(matrix), SIZE // group)
            self.arguments = [torch.empty(1, SIZE, dtype=dtype)] + [torch.arange(experts + 1)] * bool(experts)
        matrix = matrix if coding is None else Quantized(coding, matrix.byte(), scales, scales.byte())
        self.weight = Weight.of(matrix, self.card, experts=experts)
        self.classes = row_classes(self.card, dtype, bits=self.weight.bits, experts=experts)

    def multiply(self, tiling):
        self.binaries.clear()
        multiply(self.card, tiling, self.weight, *self.arguments)
        return self.binaries[0]


def dump(binary, folder, option):
    (cubin := folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    return subprocess.check_output([tool, option, cubin], text=True, env={"PATH": str(tool.parent)})


def tensor_core_loop(sass):
    """A loop ends in a branch to an earlier address."""
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    branches = ((re.search(r"BRA.* (0x[0-9a-f]+)", text), end) for end, text in code.items())
    loops = [[code[at] for at in code if int(branch[1], 16) <= at <= end] for branch, end in branches if branch]
    (loop,) = (loop for loop in loops if any("MMA." in text for text in loop))
    return loop


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 120])
def test_the_4_bit_decode_loop_has_at_most_three_instructions_a_weight(monkeypatch, tmp_path, architecture):
    compiler = Compiler(monkeypatch, architecture, Coding.INT4)
    for tiling in compiler.classes[0].tilings:
        loop = tensor_core_loop(dump(compiler.multiply(tiling), tmp_path, "-sass"))
        weights_of_a_thread = tiling.slices * tiling.columns * tiling.depth / (32 * tiling.warps)
        assert 1 < len(loop) / weights_of_a_thread <= 3, tiling


# Each compilation takes a second, so the kinds of weight are shared out among the cards.
@pytest.mark.parametrize(
    ("architecture", "coding", "experts", "group"),
    [
        (75, Coding.INT4, 0, 128),
        (75, None, 8, SIZE),
        (80, Coding.INT8, 0, SIZE),
        (86, None, 0, SIZE),
        (86, Coding.INT4, 8, 32),
        (89, Coding.FP8, 0, 128),
        (90, Coding.INT4, 0, 128),
        (90, None, 0, SIZE),
        (120, None, 8, SIZE),
    ],
)
def test_every_candidate_fits_its_card(monkeypatch, tmp_path, architecture, coding, experts, group):
    compiler = Compiler(monkeypatch, architecture, coding, experts=experts, group=group)
    for tiling in (tiling for row_class in compiler.classes for tiling in row_class.tilings):
        binary = compiler.multiply(tiling)
        assert binary.metadata.shared <= compiler.card.shared_memory, tiling
        if architecture >= 80:
            assert int(re.search(r"STACK:(\d+)", dump(binary, tmp_path, "-res-usage"))[1]) <= 16, tiling
            assert "cp.async.cg" in binary.asm["ptx"] and re.search(r"wgmma|mma\.sync", binary.asm["ptx"]), tiling
    if coding is not None and not experts:
        widen_and_multiply(compiler.card, compiler.weight, *compiler.arguments)
        assert compiler.binaries[-1].name == "widen"
