"""The simulated device itself: it has to punish what a card punishes, and allow what a card allows."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from simulated_cuda import CARDS, TOY_CARD, Fault, simulate
from simulated_cuda.cards import GIB, MIB


@triton.jit
def double(x, count, WIDTH: tl.constexpr):
    cells = tl.arange(0, WIDTH)
    tl.store(x + cells, 2 * tl.load(x + cells, cells < count), cells < count)


def on_device(*values):
    return torch.tensor(values, device="cuda")


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()
    return graph, result


def test_tensors_on_the_device_compute_as_usual_and_start_as_nan():
    with simulate(TOY_CARD, values=True) as device:
        x = on_device(1.0, 2.0, 3.0)
        double[1,](x, 2, WIDTH=4)
        assert (x.device, (x * torch.tensor(2)).tolist()) == (torch.device("cuda", 0), [4, 8, 6])
        assert device.operations == ["upload", "double", "mul"]
        assert x[x > 2].cpu().numpy().tolist() == [4, 3]
        assert x.new_empty(5).isnan().all()


def change_before_the_upload():
    pinned = torch.zeros(2).pin_memory()
    pinned.to("cuda", non_blocking=True)
    pinned.numpy()[0] = 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: on_device(1, 2) + torch.ones(2), "add has tensors on the host and on the device"),
        (lambda: on_device(1, 2).numpy(), "cannot become a numpy array"),
        (lambda: double[1,](torch.ones(4), 4, WIDTH=4), "double has a tensor on the host"),
        (lambda: double[1,](on_device(1, 2), 3, WIDTH=4), "outside the kernel's tensors"),
        (lambda: double[1, 70000](on_device(1, 2), 2, WIDTH=4), "which CUDA refuses"),
        (lambda: on_device(1, 2).to("cpu", non_blocking=True).sum(), "before the host has waited"),
        (change_before_the_upload, "changed before its upload"),
        (lambda: captured(lambda: torch.ones(2, device="cuda").nonzero()), "must not wait during a capture"),
    ],
)
def test_a_fault_names_its_line(mistake, message):
    with pytest.raises(Fault, match=rf"{message}.*test_simulated_cuda.py:\d+"), simulate(TOY_CARD, values=True):
        mistake()


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("side_writes", [True, False])
def test_a_stream_sees_anothers_work_only_if_it_waits(waits, side_writes):
    with simulate(TOY_CARD, values=True, side_streams_first=not side_writes):
        x, main, side = on_device(1), torch.cuda.current_stream(), torch.cuda.Stream()
        writer, reader = (side, main) if side_writes else (main, side)
        with torch.cuda.stream(writer):
            x += 1
        if waits:
            reader.wait_stream(writer)
        with torch.cuda.stream(reader):
            assert x.item() == 1 + waits


@pytest.mark.parametrize("records", [True, False])
def test_freed_memory_is_kept_for_another_stream_only_if_that_was_recorded(records):
    with simulate(TOY_CARD, values=True):
        x, side = on_device(1.0), torch.cuda.Stream()
        with torch.cuda.stream(side):
            copy = x.clone()
        if records:
            x.record_stream(side)
        del x
        on_device(5.0)
        torch.cuda.synchronize()
        assert (copy.item() == 1) == records


def test_a_graph_replays_on_the_addresses_that_it_captured():
    with simulate(TOY_CARD, values=True) as device:
        inputs = [on_device(1.0)]
        graph, out = captured(lambda: inputs[0] * 2 + 1)
        inputs[0].fill_(3)
        graph.replay()
        assert (device.operations[-2:], out.item()) == (["fill_", "graph"], 7)
        inputs[0] = on_device(4.0)
        graph.replay()
        assert out.isnan().item()


def test_graphs_that_share_a_pool_overwrite_each_others_results():
    with simulate(TOY_CARD, values=True):
        x = on_device(1.0)
        first, _ = captured(lambda: x * 2 + 1)
        second, out = captured(lambda: x * 5, first.pool())
        second.replay()
        assert out.item() == 5
        first.replay()
        assert out.item() != 5


def test_a_kernel_is_compiled_again_when_triton_would_specialise_it():
    with simulate(CARDS[8], values=False) as device:
        x, compiles = torch.zeros(64, device="cuda"), []
        for tensor, count in (x, 3), (x, 5), (x, 16), (x, 1), (x[1:], 3), (x[4:], 3):
            double[1,](tensor, count, WIDTH=16)
            compiles.append(len(device.compiled))
    assert compiles == [1, 1, 2, 3, 4, 4]


def test_one_live_tensor_keeps_a_whole_segment_from_the_card():
    with simulate(CARDS[80], values=False):
        torch.empty(60 * GIB, dtype=torch.uint8, device="cuda")
        small = torch.empty(2 * MIB, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (2 * MIB, 60 * GIB)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(61 * GIB, dtype=torch.uint8, device="cuda")
        del small
        torch.empty(61 * GIB, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() == 61 * GIB
