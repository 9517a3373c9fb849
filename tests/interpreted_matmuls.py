"""The matrix products in Triton's interpreter. test_gpu_matmul.py runs this file in a process of its own."""

import pytest
import torch

from hotzone.kernels.gpu import Card, GpuKernels, linear
from hotzone.kernels.gpu.linear import Weight, multiply, widen_and_multiply
from hotzone.kernels.gpu.tilings import Tiling
from hotzone.kernels.quantized import Coding, Quantized, joined
from hotzone.kernels.reference import Kernels
from hotzone.kernels.trials import TOLERANCE, relative_error

CPU, CARD = torch.device("cpu"), Card(multiprocessors=4, shared_memory=99 * 1024)
SLICED_AND_SPLIT, WIDE = Tiling(8, 32, 2, 128, 2, 3, programs=2), Tiling(64, 64, 1, 128, 4, 3)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def matrix(coding, outputs, inputs, group=32, dtype=torch.float16):
    if coding is None:
        return torch.randn(outputs, inputs, dtype=dtype)
    top = 16 if coding is Coding.INT4 else 256
    codes, zeros = (torch.randint(top, (outputs, size), dtype=torch.uint8) for size in (inputs, inputs // group))
    if coding is Coding.FP8:
        codes, zeros = codes.where(codes & 127 != 127, 0), zeros * 0  # That code is NaN.
    return Quantized(coding, codes, torch.randn(zeros.shape) / 100, zeros)


def assert_close(ours, expected):
    assert relative_error(ours, expected) < TOLERANCE[expected.dtype]


@pytest.mark.parametrize("coding", [None, *Coding])
@pytest.mark.parametrize(
    ("inputs", "group", "dtype"),
    [(512, 128, torch.float16), (304, 16, torch.float16), (288, 96, torch.float32), (320, 320, torch.float16)],
)
def test_every_product_matches_the_reference(coding, inputs, group, dtype):
    weight, bias = matrix(coding, 70, inputs, group, dtype), torch.randn(70, dtype=dtype)
    x = torch.randn(11, inputs, dtype=dtype)
    expected, laid_out = Kernels(CPU, dtype).linear(weight, bias)(x), Weight.of(weight, CARD, bias=bias)
    for tiling in SLICED_AND_SPLIT, WIDE:
        assert_close(multiply(CARD, tiling, laid_out, x), expected)
    if coding is not None:
        assert_close(widen_and_multiply(CARD, laid_out, x), expected)


@pytest.mark.parametrize("coding", list(Coding))
def test_every_code_is_widened_exactly(coding):
    weight = matrix(coding, 32, 128)
    weight = weight._replace(scales=torch.ones_like(weight.scales))
    assert widen_and_multiply(CARD, Weight.of(weight, CARD), torch.eye(128).half()).T.float().equal(weight.values())


def test_a_large_weight_is_widened_a_part_at_a_time():
    weight, bias, x = matrix(Coding.INT4, 600, 128), torch.randn(600).half(), torch.randn(5, 128).half()
    ours = widen_and_multiply(CARD, Weight.of(weight, CARD, bias=bias), x, scratch_bytes=256 * 128 * 2)
    assert_close(ours, Kernels(CPU, x.dtype).linear(weight, bias)(x))


@pytest.mark.parametrize("coding", [None, Coding.INT4, Coding.FP8])
@pytest.mark.parametrize("starts", [[0, 2, 2, 21], [0, 0, 0, 1], [0, 9, 18, 27]])
def test_each_expert_multiplies_its_own_rows(coding, starts):
    weights, starts = [matrix(coding, 40, 192) for _ in range(3)], torch.tensor(starts)
    x = torch.randn(starts[-1], 192).half()
    ours = multiply(CARD, SLICED_AND_SPLIT, Weight.of(joined(weights), CARD, experts=3), x, starts)
    assert_close(ours, Kernels(CPU, x.dtype).grouped_linear(weights)(x, starts))


def test_kernels_are_chosen_when_a_weight_is_loaded_and_once_for_a_shape():
    kernels, weights = GpuKernels(CPU, torch.float16, CARD), [matrix(Coding.INT4, 40, 128) for _ in range(2)]
    kernels.linear(weights[0])
    chosen = dict(kernels.chooser.chosen)
    product = kernels.linear(weights[1])
    for rows in 1, 8, 9, 300:
        x = torch.randn(rows, 128).half()
        assert_close(product(x), Kernels(CPU, x.dtype).linear(weights[1])(x))
    assert len(chosen) == 2 and kernels.chooser.chosen == chosen


def test_a_wrong_kernel_leaves_the_product_to_the_reference(monkeypatch, caplog):
    monkeypatch.setattr(linear, "multiply", lambda *arguments: 2 * multiply(*arguments))
    kernels, reference = GpuKernels(CPU, torch.float16, CARD), Kernels(CPU, torch.float16)
    weights, x = [matrix(Coding.INT8, 40, 128) for _ in range(2)], torch.randn(3, 128).half()
    assert kernels.linear(weights[0])(x).equal(reference.linear(weights[0])(x))
    assert kernels.capturable and "Plain torch will multiply by INT8/32 128x40" in caplog.text
    starts = torch.tensor([0, 1, 3])
    assert kernels.grouped_linear(weights)(x, starts).equal(reference.grouped_linear(weights)(x, starts))
    assert not kernels.capturable
