"""The GPU path, as far as it can be run without a card."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parent.parent
STEPS = [
    *("full-width/int4", "family/gemma4_text", "overlap", "sampling", "kernels", "tiers", "bytes"),
    *("bf16/decode-1k", "bf16/prefill", "transformers"),
]
"""Some of each kind. The simulated cards run the others."""


def test_gpu_check_passes_in_the_interpreter_without_a_web_framework(tmp_path):
    absent = dict.fromkeys(["fastapi", "starlette", "uvicorn", "pydantic", "prometheus_client", "llguidance"])
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({absent})")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    arguments = f"ARGS=--toy --only {','.join(STEPS)} --minutes 60 --report {tmp_path / 'report.json'}"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"VENV={tmp_path / 'venv'}", arguments]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert not (tmp_path / "venv").exists()
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["status"] == "passed", run.stdout
    assert all(step["checks"] or step["figures"] for name, step in report["steps"].items() if name != "card")
    assert {"kernels", "family", "overlap", "sampling", "tiers", "bf16", "transformers"} <= {
        name.partition("/")[0] for name in report["steps"]
    }
    assert all(choice["chosen"] for choice in report["kernels"]["kernels/by-token"].values())
    assert "of bandwidth" in run.stdout and "of matmul" in run.stdout


def test_every_kernel_compiles_for_real_cards():
    binaries = json.loads(subprocess.check_output([sys.executable, ROOT / "tests" / "gpu_compile.py"]))
    sources = {path.stem: path.read_text() for path in (ROOT / "kernels" / "gpu").glob("*.py")}
    del sources["linear"]  # test_gpu_matmul.py compiles the kernels that it launches.
    defined = set(re.findall(r"@triton\.jit.*\ndef (\w+)", "".join(sources.values())))
    launched = defined & set(re.findall(r"\b(\w+)\[", "".join(sources.values())))
    assert {"attend", "scan", "rms_norm", "sample", "search"} <= launched
    architectures = 75, 80, 86, 89, 90, 120
    assert {(b["kernel"], b["architecture"]) for b in binaries} == set(product(launched, architectures))
    for binary in binaries:
        assert binary["shared"] <= binary["shared_limit"], binary
        assert binary["waits_for_inputs"] == binary["constants"].get("launch_pdl", False), binary
        if binary["architecture"] >= 80:  # Before that Triton uses no tensor cores, and its plain products spill.
            assert binary["spilled"] <= (512 if binary["kernel"] == "prepare" else 64), binary
            if binary["kernel"] in ("attend", "scan"):
                assert binary["matrix"] and binary["wide_loads"], binary
