import os
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotzone.kernels.cpu import CpuKernels
from hotzone.server.gpu_check.kernels import TOLERANCE, Heads, kernel_errors

CPU = torch.device("cpu")
SEQUENCES = st.lists(
    st.tuples(st.integers(0, 1200) | st.just(700), st.sampled_from([1, 1, 2, 7, 64, 65, 300])), min_size=1, max_size=4
)
HEADS = st.builds(
    lambda group, kv, size, normed: Heads(group * kv, kv, size, normed),
    st.sampled_from([1, 3, 4, 7]),
    st.integers(1, 3),
    st.sampled_from([8, 24, 64, 80, 128]),
    st.booleans(),
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@settings(max_examples=30)
@given(heads=HEADS, sequences=SEQUENCES)
def test_every_kernel_agrees_with_the_reference(dtype, heads, sequences):
    errors = kernel_errors(CpuKernels(CPU, dtype), heads, sequences)
    assert max(errors.values()) < TOLERANCE[dtype], errors


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 here")
def test_the_linear_layer_for_amx_agrees_too():
    kernels = CpuKernels(CPU, torch.bfloat16)
    kernels.use_onednn = True
    assert kernel_errors(kernels, Heads(4, 2, 64), [(0, 9)])["linear"] < TOLERANCE[torch.bfloat16]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an x86 processor")
def test_a_cpu_without_bf16_instructions_gets_float32_and_can_run_both():
    script = """
import torch
from hotzone.kernels.selection import select_kernels
from hotzone.server.gpu_check.kernels import TOLERANCE, Heads, kernel_errors

assert select_kernels("cpu").dtype == torch.float32
for dtype in ("float32", "bfloat16"):
    kernels = select_kernels("cpu", dtype)
    errors = kernel_errors(kernels, Heads(6, 2, 40, True), [(700, 1), (3, 90)])
    assert max(errors.values()) < TOLERANCE[kernels.dtype], errors
"""
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | haswell, check=True)
