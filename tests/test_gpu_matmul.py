"""The GPU's matrix products, as far as they can be checked without a card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("file", "interpret"), [("interpreted_matmuls.py", "1"), ("compiled_matmuls.py", "0")])
def test_matmuls(file, interpret):
    """Each file needs a process of its own, because Triton decides on import whether it compiles or interprets."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name(file)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": interpret}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
