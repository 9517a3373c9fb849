"""The GPU path, as far as it can be run without a card."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parent.parent


def test_gpu_check_passes_in_the_interpreter_without_a_web_framework():
    script = """
import runpy, sys
sys.modules.update(fastapi=None, starlette=None, uvicorn=None, pydantic=None, prometheus_client=None, llguidance=None)
sys.argv[1:] = ["--toy", "--family", "qwen3_5_moe_text", "--family", "gemma4_text"]
runpy.run_module("hotzone.server.gpu_check")
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for check in (
        "attention",
        "delta_rule",
        "experts",
        "against transformers",
        "graphs against eager",
        "against the allocator",
    ):
        assert re.search(f"^ok .*{check}", run.stdout, re.MULTILINE)
    assert "of bandwidth" in run.stdout and "sample session on toy, cache" in run.stdout


def test_every_kernel_compiles_for_real_cards():
    binaries = json.loads(subprocess.check_output([sys.executable, ROOT / "tests" / "gpu_compile.py"]))
    sources = "".join(path.read_text() for path in (ROOT / "kernels" / "gpu").glob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", sources)) - {"await_inputs"}
    assert {(b["kernel"], b["architecture"]) for b in binaries} == {(k, a) for k in kernels for a in (80, 89, 90)}
    for binary in binaries:
        assert binary["shared"] <= binary["shared_limit"], binary
        assert binary["spilled"] <= (512 if binary["kernel"] == "prepare" else 16), binary
        if binary["kernel"] in ("attend", "scan") or binary["constants"].get("INPUTS") == 2048:
            assert binary["matrix"] and binary["wide_loads"], binary
