"""The fused GPU kernels and their checks, in Triton's interpreter. test_kernel_choice.py runs this file."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotzone.kernels import trials
from hotzone.kernels.batch import NO_SLOT, Chunk, RecurrentMetadata, Run
from hotzone.kernels.gpu import GpuKernels, sampling
from hotzone.kernels.gpu.card import Card
from hotzone.kernels.gpu.fused import FusedKernels
from hotzone.kernels.parameters import Activation, DeltaRule, DeltaShape
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import LayerKind
from hotzone.kernels.trials import TOLERANCE, RopeShape, relative_error

PLACE, CARD = (torch.device("cpu"), torch.float32), Card(4, 99 * 1024)
DELTA = DeltaShape(1, 2, 8, 12, 4)
ROPE = RopeShape(6, 2, 24, width=240, stride=256, pairs=4, distance=12, normed=(True, True, True))
OPERATIONS = {
    "rms_norm": (40, True),
    "gate": (40, (80, 48), Activation.GELU),
    "rope_and_store": (ROPE,),
    "delta_rule": (DELTA,),
    "sample": (300, torch.float32, True),
    "follow": tuple(kind.value for kind in LayerKind),
}


def error(kernels, operation, *shape):
    trial = getattr(trials, operation)
    return relative_error(trial(kernels, *shape), trial(Kernels(*PLACE), *shape))


@pytest.mark.parametrize(
    ("operation", "shape"),
    [
        *OPERATIONS.items(),
        ("rope_and_store", (ROPE._replace(width=144, normed=(True, False, True)),)),
        ("rope_and_store", (ROPE._replace(pairs=1, normed=(False, False, False)),)),
    ],
)
def test_a_right_kernel_is_used(operation, shape, caplog):
    kernels = GpuKernels(*PLACE, CARD)
    assert error(kernels, operation, *shape) < TOLERANCE[torch.float32]
    assert list(kernels.chooser.chosen.values()) == ["fused"]
    assert kernels.capturable and not caplog.messages


@pytest.mark.parametrize(
    ("operation", "spoilt", "capturable"),
    [("rms_norm", 2, True), ("gate", None, True), ("rope_and_store", 2, False), ("delta_rule", 2, False)],
)
def test_a_wrong_kernel_gives_way_to_the_reference(operation, spoilt, capturable, monkeypatch, caplog):
    """It is enough that it spoils an argument that it updates: the residual, the cache or the states."""
    right, calls = getattr(FusedKernels, operation), []

    def wrong(self, *arguments):
        calls.append(out := right(self, *arguments))
        (out if spoilt is None else arguments[spoilt]).mul_(1.01)
        return out

    monkeypatch.setattr(FusedKernels, operation, wrong)
    kernels = GpuKernels(*PLACE, CARD)
    for _ in range(2):
        assert error(kernels, operation, *OPERATIONS[operation]) < TOLERANCE[torch.float32]
    assert len(calls) == 1 and kernels.capturable == capturable
    assert caplog.text.count(f"Plain torch will do {operation}") == 1


@pytest.mark.parametrize("real", [True, False], ids=["among real spans", "alone"])
def test_padding_runs_and_chunks_change_nothing(real):
    """Their zeros name row 0 and slot 0, which belong to a real span."""
    no_run, no_chunk = Run(0, 0), Chunk(0, 0, 0, 0, 0)
    runs = [Run(0, 2), no_run, no_run, Run(4, 1), no_run]
    chunks = [Chunk(1, 32, 0, 0, NO_SLOT), Chunk(33, 3, 32, 0, 1), no_chunk, no_chunk, Chunk(0, 1, 0, 2, 3), no_chunk]
    metadata = RecurrentMetadata(torch.tensor(runs).int() * real, torch.tensor(chunks).int() * real, 3, 4)
    torch.manual_seed(0)
    rule = DeltaRule(DELTA, torch.randn(DELTA.taps, DELTA.channels), torch.rand(2) / 10, torch.randn(2))
    x, states = torch.randn(40, DELTA.channels + DELTA.values + 4), torch.randn(5, DELTA.state_size)
    x[36:] = torch.nan
    ours, expected = states.clone(), states.clone()
    out = FusedKernels(*PLACE, CARD).delta_rule(x, rule, ours, metadata)
    expected_out = Kernels(*PLACE).delta_rule(x, rule, expected, metadata)
    torch.testing.assert_close((out[: 36 * real], ours), (expected_out[: 36 * real], expected), atol=1e-4, rtol=0)


@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    spread=st.sampled_from([0.1, 3, 30]),
    draws=st.lists(
        st.tuples(*map(st.sampled_from, ([0, 0.3, 1, 4], [0, 1, 20, 600], [1, 0.95, 0.3], [0, 0.05]))),
        min_size=3,
        max_size=3,
    ),
)
def test_the_sampler_draws_what_the_reference_draws(seed, spread, draws):
    """Logits in bfloat16 often tie. With limits this small, rows take several passes and candidates overflow."""
    generator = torch.Generator().manual_seed(seed)
    logits = (spread * torch.randn(3, 1000, generator=generator)).bfloat16().float()
    table = torch.column_stack([torch.arange(3), torch.tensor(draws), 1 - torch.rand(3, generator=generator)])
    ours, expected = torch.zeros(2, 3, dtype=torch.int32)
    with patch.multiple(sampling, _MOST_CANDIDATES=256, _LANES=256, _SEARCH_LANES=128):
        FusedKernels(*PLACE, CARD).sample(ours, logits, table)
    Kernels(*PLACE).sample(expected, logits, table)
    assert ours.tolist() == expected.tolist()
