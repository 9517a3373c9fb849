"""Why an NVIDIA card cannot be used, and what its owner can do about it.

Serving from the CPU in silence would be a hundred times slower than they expect, so each reason stops the start.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

_OLDEST_DRIVER = {"12": 525, "13": 580}
"""For each major version of CUDA."""
_OLDEST_FOR_TRITON = 70
_DEVICE_FILES = Path("/dev")
_TORCH_BUILDS = "https://pytorch.org/get-started/locally"


class InstalledCard(NamedTuple):
    name: str
    driver: str
    """The version, which is empty if the driver does not answer."""


def installed_card() -> InstalledCard | None:
    """The machine's first card, found without torch, which sees none when it cannot use it."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        name, driver = listing.splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return InstalledCard("NVIDIA card", "") if any(_DEVICE_FILES.glob("nvidia[0-9]*")) else None
    return InstalledCard(name, driver)


def why_torch_sees_no_card() -> str | None:
    """None if there is no card, or if the user has hidden it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or not (card := installed_card()):
        return None
    if not (cuda := torch.version.cuda):
        return (
            f"this machine's {card.name} needs a CUDA build of torch, and {torch.__version__} is not one: "
            f"install one from {_TORCH_BUILDS}"
        )
    oldest = _OLDEST_DRIVER.get(cuda.partition(".")[0], 0)
    if card.driver and int(card.driver.partition(".")[0]) < oldest:
        return (
            f"the NVIDIA driver {card.driver} is too old for this torch, which was built for CUDA {cuda}: "
            f"update the driver to {oldest} or later, or install a torch for an older CUDA from {_TORCH_BUILDS}"
        )
    if card.driver and visible:
        return f"torch finds no card with CUDA_VISIBLE_DEVICES={visible}: name one that `nvidia-smi -L` lists"
    return (
        f"torch cannot start CUDA on this machine's {card.name}: "
        "see what `nvidia-smi` says, and restart the machine if its driver was just updated"
    )


def why_kernels_cannot_run(device: torch.device) -> str | None:
    """For a card that torch sees."""
    return _unsupported_architecture(device) or _triton_cannot_build()


def _unsupported_architecture(device: torch.device) -> str | None:
    if not torch.version.cuda:  # AMD's cards are called cuda too, and their architectures have other names.
        return None
    major, minor = torch.cuda.get_device_capability(device)
    own, card = 10 * major + minor, f"the {torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
    if own < _OLDEST_FOR_TRITON:
        return f"{card} is too old for Triton, which needs 7.0: use a newer card"
    built = [(name.startswith("compute_"), int(name.split("_")[1].rstrip("af"))) for name in torch.cuda.get_arch_list()]
    # A binary runs on later cards of its own generation, and PTX on any later card.
    if not built or any(target <= own and (is_ptx or target // 10 == major) for is_ptx, target in built):
        return None
    age, other = ("old", "an older") if own < max(target for _, target in built) else ("new", "a newer")
    return f"{card} is too {age} for torch {torch.__version__}: install a torch for {other} CUDA from {_TORCH_BUILDS}"


def _triton_cannot_build() -> str | None:
    """Triton builds a small Python extension in C when it first runs, and fails with pages of output if it cannot."""
    if not find_spec("triton"):
        return "the GPU kernels need Triton: run `pip install triton`, which takes Linux or WSL"
    import triton

    if triton.knobs.runtime.interpret:
        return None
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        return "Triton needs a C compiler: install one (`apt install gcc`), or name one in CC"
    preprocess = [compiler, "-E", "-x", "c", f"-I{sysconfig.get_path('include', 'posix_prefix')}", "-"]
    if subprocess.run(preprocess, input=b"#include <Python.h>\n", capture_output=True).returncode:
        package = f"python3.{sys.version_info.minor}-dev"
        return f"Triton needs Python.h, which {compiler} cannot read: install the headers (`apt install {package}`)"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton raises anything from AssertionError to CalledProcessError.
        return f"Triton cannot start ({' '.join(str(error).split())[:300]}): put that right"
    return None
