"""`make gpu-check` goes on after whatever a step does, and its report gives nothing private away."""

import getpass
import json
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from hotzone.models.families.parsing import read_config
from hotzone.server.gpu_check import supervisor
from hotzone.server.gpu_check.catalogue import all_steps, select
from hotzone.server.gpu_check.report import Report, anonymised
from hotzone.server.gpu_check.rig import Machine, Rig
from hotzone.server.gpu_check.shapes import MODELS, Work
from hotzone.server.gpu_check.step import Check, Figure, Skipped, Step
from hotzone.server.sizes import GIB

CARD = all_steps(toy=True)[0]


def passes(rig):
    yield Check("right", 0, 1)
    yield Figure("speed", 2, "tokens/s", 0.5, "bandwidth")


def is_wrong(rig):
    yield Check("wrong", float("nan"), 1)


def raises(rig):
    yield Check("right", 0, 1)
    raise FileNotFoundError(Path.home() / "model")


def crashes(rig):
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(rig):
    yield Figure("hanging", 1, "")
    signal.pause()


def has_a_faulty_kernel(rig):
    from hotzone.kernels.gpu.choice import Chooser

    chooser = rig.choosers[torch.float32] = Chooser(rig.device, torch.float32)
    right, wrong = torch.ones(1).clone, torch.zeros(1).clone
    chooser.choose("one", {"wrong": lambda: wrong, "right": lambda: right}, right)
    return []


def written(tmp_path):
    return json.loads((tmp_path / "report.json").read_text())


def test_a_crash_and_a_hang_cost_only_their_own_steps(tmp_path, monkeypatch):
    receive = supervisor.WorkerPool._receive

    def lose_patience(pool, worker, step):
        receive(pool, worker, step)
        if step.run is hangs:
            worker.last_heard = -float("inf")

    monkeypatch.setattr(supervisor.WorkerPool, "_receive", lose_patience)
    monkeypatch.setattr(supervisor, "_cores", lambda: 1)
    steps = [CARD, Step("crash", crashes), Step("hang", hangs), Step("timing", passes, is_timing=True)]
    report = Report(tmp_path / "report.json", steps, time.monotonic())
    supervisor.run_in_workers(steps, report, toy=True, deadline=time.monotonic() + 10**6)
    _, crash, hang, timing = written(tmp_path)["steps"].values()
    assert report.failed and [crash["status"], hang["status"], timing["status"]] == ["failed", "failed", "passed"]
    assert "status -9" in crash["reason"] and "last words" in crash["traceback"]
    assert "hung" in hang["reason"] and "in _perform" in hang["traceback"]
    assert timing["figures"] == [{"name": "speed", "value": 2, "unit": "tokens/s", "share_of_bandwidth": 0.5}]


def test_a_run_with_no_time_to_examine_the_card_does_not_pass(tmp_path):
    steps = [CARD, Step("check", passes)]
    supervisor.run_in_workers(steps, Report(tmp_path / "report.json", steps, 0), toy=True, deadline=0)
    assert written(tmp_path)["status"] == "failed" and "--minutes" in written(tmp_path)["steps"]["check"]["reason"]


@pytest.mark.parametrize(
    ("step", "status", "whole"),
    [
        (Step("one", passes), "passed", "passed"),
        (Step("one", is_wrong), "failed", "failed"),
        (Step("one", raises), "failed", "failed"),
        (Step("one", has_a_faulty_kernel), "failed", "failed"),
        (Step("one", raises, is_ours=False), "skipped", "passed in part"),
        (Step("one", is_wrong, memory=1000 * GIB), "skipped", "passed in part"),
    ],
)
def test_what_fails_a_run(tmp_path, step, status, whole):
    steps = [CARD, step, Step("next", passes)]
    supervisor.run_here(steps, Report(tmp_path / "report.json", steps, 0), toy=True)
    report = written(tmp_path)
    assert [report["steps"]["one"]["status"], report["steps"]["next"]["status"]] == [status, "passed"]
    assert report["status"] == whole
    assert not any(text in json.dumps(report) for text in (f"{Path.home()}/", str(Path(__file__).parent), "NaN"))


def test_names_and_folders_are_taken_out(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "engine-7")
    text = 'File "/data/ada/env/lib/site-packages/torch/a.py"; /home/ada/.triton/x; ada@engine-7 adapts'
    assert anonymised(text) == 'File "torch/a.py"; ~/.triton/x; USER@HOST adapts'


@pytest.mark.skipif(torch.cuda.is_available(), reason="this card can be used")
def test_a_card_that_cannot_be_used_fails_the_run(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 3060, 470.1'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    command = [sys.executable, "-m", "hotzone.server.gpu_check", "--only", "bytes", "--minutes", "60"]
    variables = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
    run = subprocess.run([*command, "--report", tmp_path / "report.json"], env=variables, capture_output=True)
    card, other = written(tmp_path)["steps"].values()
    assert run.returncode == 1 and b"pytorch.org" in run.stdout
    assert "pytorch.org" in card["reason"] and other["status"] == "skipped"


def test_steps_are_chosen_by_name():
    def names(*wanted):
        return [step.name for step in select(all_steps(), wanted)]

    assert names("bf16/decode-32k", "sampling") == ["card", "sampling", "bf16/decode-32k"]
    assert names("int4") == ["card", "int4/start", "int4/decode-1k", "int4/prefill", "int4/streams"]
    assert names("checks") + names("timing")[1:] == names() and len(set(names())) == len(names())
    with pytest.raises(ValueError, match="no step 'bf61'"):
        names("bf61")


def rig_with(free, scratch):
    rig = Rig(toy=True, scratch=scratch)
    rig.toy, rig.machine = False, Machine({}, free * GIB, 1, 1)
    return rig


@pytest.mark.parametrize(
    ("model", "free", "shape"), [("bf16", 23, "8B"), ("bf16", 11, "4B"), ("bf16", 7, "1.7B"), ("int4", 11, "8B")]
)
def test_the_largest_shape_that_fits_is_timed(tmp_path, monkeypatch, model, free, shape):
    monkeypatch.setattr(Rig, "half", torch.bfloat16)
    assert MODELS[model].save(rig_with(free, tmp_path))[0] == f"Qwen3-{shape}"
    with pytest.raises(Skipped):
        MODELS[model].save(rig_with(2, tmp_path))


def test_the_work_that_shares_are_counted_in(tmp_path, monkeypatch):
    """Qwen3-8B has 6.95 billion weights in its layers, 0.62 billion in its head, and 144 KiB of KV for each token."""
    monkeypatch.setattr(Rig, "half", torch.bfloat16)
    work = Work(read_config(Path(MODELS["bf16"].save(rig_with(80, tmp_path))[1].model)))
    assert work.decode_bytes([1000, 9000]) == pytest.approx(2 * 7.57e9 + 10_000 * 144 * 1024, rel=1e-3)
    assert work.prefill_flops(8192) == pytest.approx(2 * 6.95e9 * 8192 + 36 * 4 * 4096 * 8192**2 / 2, rel=1e-3)
