import os
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotzone.kernels.cpu import CpuKernels
from hotzone.kernels.parameters import DeltaShape
from hotzone.kernels.trials import TOLERANCE, Heads, attention, by_token, errors, recurrence

CPU = torch.device("cpu")
SEQUENCES = st.lists(
    st.tuples(st.integers(0, 1200) | st.just(700), st.sampled_from([1, 1, 2, 7, 64, 65, 300])), min_size=1, max_size=4
)
HEADS = st.builds(
    lambda group, kv, size, normed, window: Heads(group * kv, kv, size, normed, window),
    st.sampled_from([1, 3, 4, 7]),
    st.integers(1, 3),
    st.sampled_from([8, 24, 64, 80, 128]),
    st.booleans(),
    st.sampled_from([0, 0, 1, 64, 100, 600]),
)
DELTAS = st.builds(
    lambda keys, group, *sizes: DeltaShape(keys, keys * group, *sizes),
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([8, 20, 128]),
    st.sampled_from([8, 72, 128]),
    st.sampled_from([2, 4]),
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@settings(max_examples=30)
@given(heads=HEADS, delta=DELTAS, sequences=SEQUENCES)
def test_every_kernel_agrees_with_the_reference(dtype, heads, delta, sequences):
    for results, shape in ((by_token, heads.queries * heads.size), (attention, heads), (recurrence, delta)):
        found = errors(results, CpuKernels(CPU, dtype), shape, sequences)
        assert max(found.values()) < TOLERANCE[dtype], found


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 here")
def test_the_linear_layer_for_amx_agrees_too():
    kernels = CpuKernels(CPU, torch.bfloat16)
    kernels.use_onednn = True
    assert errors(by_token, kernels, 256, [(0, 9)])["linear"] < TOLERANCE[torch.bfloat16]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an x86 processor")
def test_a_cpu_without_bf16_instructions_gets_float32_and_can_run_both():
    script = """
import torch
from hotzone.kernels.backend import select_kernels
from hotzone.kernels.trials import *

assert select_kernels("cpu").dtype == torch.float32
for dtype in ("float32", "bfloat16"):
    kernels = select_kernels("cpu", dtype)
    cases = [(by_token, 240), (attention, Heads(6, 2, 40, True)), (recurrence, DeltaShape(1, 2, 24, 40, 4))]
    for results, shape in cases[: 2 + (dtype == "float32")]:
        found = errors(results, kernels, shape, [(700, 1), (3, 90)])
        assert max(found.values()) < TOLERANCE[kernels.dtype], found
"""
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | haswell, check=True)


def test_kernels_compile_where_nothing_can_be_written():
    script = "import hotzone.kernels.cpu.linear as linear; print(type(linear.multiply._cache).__name__)"
    env = {name: value for name, value in os.environ.items() if name not in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR")}
    run = subprocess.run([sys.executable, "-c", script], env=env | {"HOME": os.devnull}, capture_output=True, text=True)
    assert run.stdout == "NullCache\n" and "compiled at each start" in run.stderr
