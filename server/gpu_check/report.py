"""The one JSON file that a run leaves, and the lines that it prints. Neither names the user or the machine."""

import getpass
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from hotzone.server.gpu_check.rig import Machine
from hotzone.server.gpu_check.step import Check, Choices, Figure, Finding, Outcome, Step

_SOURCE = Path(__file__).resolve().parents[2]
_LONGEST_TRACEBACK = 12_000


class Report:
    """It is rewritten whenever a step starts or ends, so that a run that is killed still leaves what it had found."""

    def __init__(self, path: Path, steps: Sequence[Step], started: float) -> None:
        self._path, self._started = path, started
        self._step_started: dict[str, float] = {}
        self.machine: Machine | None = None
        self.failed = False
        self.steps: dict[str, dict[str, Any]] = {step.name: {"status": "waiting"} for step in steps}
        self._document: dict[str, Any] = {"status": "unfinished", "seconds": 0, "versions": _versions(), "machine": {}}
        self._document |= {"steps": self.steps, "kernels": {}}
        try:
            self._save()
        except OSError as error:
            raise OSError(f"cannot write the report to {path}: {error.strerror}") from error

    def start(self, step: Step) -> None:
        self._step_started[step.name] = time.monotonic()
        self.steps[step.name] = {"status": "running", "seconds": 0, "checks": [], "figures": []}
        self._save()

    def add(self, step: Step, finding: Finding) -> None:
        match finding:
            case Check(name, error, limit):
                name = anonymised(name)
                entry = {"name": name, "error": _number(error), "limit": _number(limit), "passed": finding.passed}
                self.steps[step.name]["checks"].append(entry)
                if not finding.passed:
                    _say(f"FAIL {step.name}: {name}: {error:.2g} (limit {limit:.2g})")
            case Figure(name, value, unit, share, share_of):
                shares = {} if share is None else {f"share_of_{share_of}": _number(share)}
                self.steps[step.name]["figures"].append({"name": name, "value": _number(value), "unit": unit} | shares)
                beside = "" if share is None else f" ({share:.0%} of {share_of})"
                _say(f"     {step.name}: {name}: {value:,.{0 if value >= 100 else 2}f} {unit}{beside}")
            case Choices(kernels):
                self._document["kernels"][step.kind if step.is_timing else step.name] = kernels
            case Machine(facts, free, bandwidth, matmul):
                self.machine = finding
                limits = {"free_memory": free, "bytes_per_second": round(bandwidth), "flops_per_second": round(matmul)}
                self._document["machine"] = facts | limits
                _say(f"Card: {facts['card']}; {bandwidth / 1e9:,.0f} GB/s, {matmul / 1e12:,.1f} TFLOP/s")

    def end(self, step: Step, outcome: Outcome) -> None:
        entry, now = self.steps[step.name], time.monotonic()
        checks, reason = entry.get("checks", []), anonymised(outcome.error or outcome.skipped)
        failed = bool(outcome.error) or not all(check["passed"] for check in checks)
        self.failed |= failed and step.is_ours
        entry["status"] = "failed" if failed and step.is_ours else "skipped" if reason else "passed"
        entry["seconds"] = round(now - self._step_started.get(step.name, now), 1)
        texts = {"reason": reason, "traceback": anonymised(outcome.traceback)[-_LONGEST_TRACEBACK:]}
        entry |= {key: text for key, text in texts.items() if text}
        self._save()
        mark = {"passed": "ok  ", "failed": "FAIL", "skipped": "skip"}[entry["status"]]
        counted = f"{len(checks)} check{'s' * (len(checks) > 1)}, " if checks else ""
        _say(f"{mark} {step.name} ({counted}{entry['seconds']:.0f} s){f': {reason}' if reason else ''}")

    def close(self, reason: str) -> None:
        """The steps that have not ended are skipped for this reason."""
        left = [name for name, entry in self.steps.items() if entry["status"] in ("waiting", "running")]
        for name in left:
            self.steps[name] |= {"status": "skipped", "reason": reason}
        counts = Counter(entry["status"] for entry in self.steps.values())
        self._document["status"] = "failed" if self.failed else "passed in part" if counts["skipped"] else "passed"
        self._save()
        if left and self.machine:
            _say(f"skip {', '.join(left)}: {reason}")
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        _say(f"Steps: {totals}, in {self._document['seconds']} s. The report is in {self._path}")

    def _save(self) -> None:
        self._document["seconds"] = round(time.monotonic() - self._started)
        self._path.write_text(json.dumps(self._document, indent=1) + "\n")


def anonymised(text: str) -> str:
    """Without the folders, user name and host name that a traceback or a log would give away."""
    text = re.sub(r"[^\s\"']*/(?:site|dist)-packages/", "", text)
    folders = {str(_SOURCE): ".", sys.base_prefix: "PYTHON", tempfile.gettempdir(): "TMP", os.path.expanduser("~"): "~"}
    for folder in sorted(folders, key=len, reverse=True):
        if len(folder) > 1:
            text = text.replace(f"{folder}/", f"{folders[folder]}/")
    names = {platform.node(): "HOST"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", names[name], text)
    return text


def _versions() -> dict[str, Any]:
    versions: dict[str, Any] = {
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for package in ("triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", str(_SOURCE), "rev-parse", "--short", "HEAD"]
        versions["hotzone"] = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return versions


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity."""
    return float(f"{value:.6g}") if math.isfinite(value) else str(value)


def _say(line: str) -> None:
    print(line, flush=True)
