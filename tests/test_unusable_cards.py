"""A card that is present but cannot be used stops the start with one line that says what to do."""

import os
import shutil

import pytest
import torch
from typer.testing import CliRunner

from hotzone.kernels import backend, nvidia
from hotzone.kernels.backend import select_kernels
from hotzone.server.cli.main import app

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]
CARD = torch.device("cuda", 0)


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script first on the PATH, on a machine where torch sees no card."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.fixture
def visible_card(monkeypatch):
    def plug_in(capability, built_for=CUDA_13):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)

    return plug_in


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:1"])
@pytest.mark.parametrize(
    ("cuda", "driver", "advice"),
    [
        (None, "580.1", "RTX 3060 needs a CUDA build of torch"),
        ("13.0", "535.183.01", "update the driver to 580 or later"),
        ("12.6", "535.183.01", "see what `nvidia-smi` says"),
    ],
)
def test_a_card_that_torch_does_not_see(program, monkeypatch, device, cuda, driver, advice):
    program("nvidia-smi", f"echo 'NVIDIA GeForce RTX 3060, {driver}'")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ValueError, match=f"^.*{advice}.*--device cpu$"):
        select_kernels(device)
    assert select_kernels("cpu").device.type == "cpu"


def test_the_server_says_so_in_one_line(program, tiny_model):
    program("nvidia-smi", "echo 'NVIDIA GeForce RTX 3060, 470.1'")
    result = CliRunner().invoke(app, ["serve", tiny_model(), "--port", "0"], env={"CUDA_VISIBLE_DEVICES": "99"})
    assert result.exit_code == 1 and result.stderr.count("\n") == 1 and "--device cpu" in result.stderr


@pytest.mark.parametrize("visible", ["", "-1"])
def test_a_hidden_card_is_the_users_wish(program, monkeypatch, visible):
    program("nvidia-smi", "echo 'NVIDIA GeForce RTX 3060, 470.1'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert select_kernels().device.type == "cpu"


def test_a_driver_that_does_not_answer_matters_only_with_a_card(program, tmp_path):
    program("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert select_kernels().device.type == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(ValueError, match="NVIDIA card"):
        select_kernels()


@pytest.mark.parametrize(
    ("capability", "built_for", "advice"),
    [
        ((6, 1), CUDA_12_6, "too old for Triton"),
        ((7, 0), CUDA_13, "install a torch for an older CUDA"),
        ((12, 0), CUDA_12_6, "install a torch for a newer CUDA"),
        ((8, 9), CUDA_13, "need Triton"),
        ((9, 0), CUDA_12_6, "need Triton"),
        ((13, 0), CUDA_13, "need Triton"),
    ],
)
def test_the_architecture_is_checked_and_then_triton(visible_card, monkeypatch, capability, built_for, advice):
    visible_card(capability, built_for)
    monkeypatch.setattr(nvidia, "find_spec", lambda name: None)
    assert advice in nvidia.why_kernels_cannot_run(CARD)


def test_triton_needs_a_compiler_and_headers(visible_card, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    visible_card((8, 6))
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setenv("CC", str(tmp_path / "gcc"))
    assert "needs a C compiler" in nvidia.why_kernels_cannot_run(CARD)
    if not shutil.which("gcc"):
        pytest.skip("there is no compiler to look for headers")
    monkeypatch.delenv("CC")
    monkeypatch.setattr(nvidia.sysconfig, "get_path", lambda *names: str(tmp_path))
    assert "needs Python.h" in nvidia.why_kernels_cannot_run(CARD)


@pytest.mark.parametrize(
    ("capability", "is_safe", "dtype"),
    [((7, 5), True, torch.float16), ((7, 5), False, torch.float32), ((8, 0), False, torch.bfloat16)],
)
def test_auto_takes_float16_only_where_it_is_safe(visible_card, capability, is_safe, dtype):
    visible_card(capability)
    assert backend._best_dtype(CARD, is_safe) == dtype
