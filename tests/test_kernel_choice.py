"""A kernel is used only once it has agreed with the reference, and a bad one costs no more than its own trial."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
from simulated_cuda import CARDS, simulate

from hotzone.kernels.gpu.choice import Chooser, NoUsableKernel

RIGHT = torch.arange(4.0)


def giving(result):
    return lambda: lambda: result


def raising(error):
    def candidate():
        raise error

    return candidate


UNTRIED = raising(pytest.fail.Exception("a remembered choice builds nothing"))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "cache" / "choices.json"


def start(file, expected=RIGHT.clone, **candidates):
    return Chooser(torch.device("cpu"), torch.float32, file).choose("sum of 4", candidates, expected)


@pytest.mark.parametrize(
    "bad", [giving(RIGHT + 0.01), giving(RIGHT * torch.nan), giving(RIGHT[None]), raising(ValueError("no\ncompile"))]
)
def test_a_bad_kernel_is_passed_over_with_one_line_and_remembered(file, bad, caplog):
    assert start(file, bad=bad, good=giving(RIGHT)) == "good"
    (line,) = caplog.messages
    assert "'bad'" in line and "sum of 4" in line and "\n" not in line
    assert start(file, UNTRIED, bad=UNTRIED, good=UNTRIED) == "good"


def test_when_nothing_works_the_caller_is_told_and_the_next_start_tries_again(file):
    with pytest.raises(NoUsableKernel, match="sum of 4"):
        start(file, only=raising(RuntimeError("no C compiler")))
    assert start(file, only=giving(RIGHT)) == "only"


def test_ctrl_c_and_a_lack_of_memory_ban_nothing(file):
    with pytest.raises(KeyboardInterrupt):
        start(file, first=raising(KeyboardInterrupt()), second=giving(RIGHT))
    assert start(file, first=raising(torch.OutOfMemoryError("full")), second=giving(RIGHT)) == "second"
    assert start(file, first=giving(RIGHT), second=UNTRIED) == "first"


def killed(file):
    """Leave the file as it is when the process ends in the middle of a trial."""
    left = []

    def fatal():
        left.append(file.read_text())
        raise SystemExit

    with pytest.raises(SystemExit):
        start(file, first=fatal, second=giving(RIGHT))
    file.write_text(left[0])


def test_a_kernel_that_ends_the_process_twice_is_left_out_of_many_starts_but_not_for_good(file):
    script = f"""
import os, pathlib, torch
from hotzone.kernels.gpu.choice import Chooser
chooser = Chooser(torch.device("cpu"), torch.float32, pathlib.Path({str(file)!r}))
chooser.choose("sum of 4", {{"first": lambda: os._exit(7)}}, lambda: torch.ones(4))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 7
    assert start(file, first=UNTRIED, second=giving(RIGHT)) == "second"
    killed(file)
    for _ in range(50):
        assert start(file, first=UNTRIED, second=UNTRIED) == "second"
    assert start(file, first=giving(RIGHT), second=UNTRIED) == "first"


def test_a_good_kernel_comes_back_after_the_process_was_killed_from_outside(file):
    killed(file)
    assert [start(file, first=giving(RIGHT), second=giving(RIGHT)) for _ in range(2)] == ["second", "first"]


def test_one_killed_start_does_not_cost_the_only_kernel_that_works(file):
    killed(file)
    assert start(file, first=giving(RIGHT), second=giving(-RIGHT)) == "first"


def test_a_kernel_that_loses_the_context_stops_one_start(file, monkeypatch):
    def fatal():
        monkeypatch.setattr(Chooser, "_synchronize", staticmethod(raising(RuntimeError("illegal memory access"))))
        raise RuntimeError("illegal memory access")

    with pytest.raises(RuntimeError, match=r"'first'.*start again"):
        start(file, first=fatal, second=UNTRIED)
    monkeypatch.undo()
    for _ in range(2):
        assert start(file, first=UNTRIED, second=giving(RIGHT)) == "second"


@pytest.mark.parametrize("text", ["", "[1]", '{"sum of 4": 3}', '{"sum of 4": {"bad": null}}', "\0\xff"])
def test_a_damaged_file_is_replaced(file, text):
    file.parent.mkdir()
    file.write_text(text)
    assert start(file, bad=giving(-RIGHT), good=giving(RIGHT)) == "good"
    assert json.loads(file.read_text())["sum of 4"]["good"] == 0


def test_a_folder_that_cannot_be_written_costs_one_line(file, caplog):
    file.parent.touch()
    assert start(file, first=giving(RIGHT), second=giving(RIGHT)) == "first"
    (line,) = caplog.messages
    assert str(file) in line


def test_on_a_card_the_fastest_that_a_graph_can_hold_wins_and_leaves_no_memory_behind(tmp_path, monkeypatch):
    def summing(size, waits=False):
        def candidate():
            x = torch.full([size], 1 / size, device="cuda")
            return lambda: x.new_full([], x.sum().item()) if waits else x.sum()

        return candidate

    def choose(dtype=torch.float32, **candidates):
        return Chooser(torch.device("cuda", 0), dtype).choose("sum", candidates, lambda: torch.ones([], device="cuda"))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with simulate(CARDS[12], values=True):
        assert choose(waits=summing(1, waits=True), slow=summing(2**20), fast=summing(2**10)) == "fast"
        assert torch.cuda.memory_allocated() == 0
        assert choose(waits=UNTRIED, slow=UNTRIED, fast=UNTRIED) == "fast"
        assert choose(torch.float16, slow=summing(1), fast=summing(2**20)) == "slow"


def test_a_first_use_inside_a_capture_is_an_error(file):
    with simulate(CARDS[12], values=True), torch.cuda.graph(torch.cuda.CUDAGraph()):
        chooser = Chooser(torch.device("cuda", 0), torch.float32, file)
        with pytest.raises(RuntimeError, match="while a graph was being recorded"):
            chooser.choose("sum", {"only": UNTRIED}, UNTRIED)


def test_the_fused_kernels_in_the_interpreter():
    """They need a process of their own, because Triton decides on import whether it compiles or interprets."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted_fused_kernels.py")]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
