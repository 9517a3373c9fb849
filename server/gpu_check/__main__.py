import argparse
import os
import sys
import time
import warnings
from pathlib import Path

_SECONDS_TO_STOP = 5


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu-check", description="Check and time the GPU path.")
    add = parser.add_argument
    add("--toy", action="store_true", help="toy sizes in Triton's interpreter; the default with no GPU")
    add("--only", action="append", default=[], metavar="NAMES", help="checks, timing, or steps: kernels,bf16/decode-1k")
    add("--family", action="append", default=[], metavar="TYPE", help="a model type to check, in place of all")
    add("--minutes", type=float, default=8, help="the time limit; what does not fit is skipped (default: 8)")
    add("--report", type=Path, default=Path("gpu-check.json"), metavar="PATH", help="default: gpu-check.json")
    add("--list", action="store_true", help="print the steps' names, and run none")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")

    toy = arguments.toy or not _has_card()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # It would complain of each stopped worker.
    if toy:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so the imports below come after it.

    from hotzone.server.gpu_check.catalogue import all_steps, select
    from hotzone.server.gpu_check.report import Report
    from hotzone.server.gpu_check.supervisor import run_in_workers

    try:
        steps = select(all_steps(toy, arguments.family), ",".join(arguments.only).split(","))
        if arguments.list:
            print("\n".join(step.name for step in steps))
            return 0
        report = Report(arguments.report, steps, started)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    try:
        run_in_workers(steps, report, toy=toy, deadline=started + 60 * arguments.minutes - _SECONDS_TO_STOP)
    except KeyboardInterrupt:
        report.close("interrupted")
        return 130
    return int(report.failed)


def _has_card() -> bool:
    """One that cannot be used counts too, so that the first step fails and says why."""
    import torch

    from hotzone.kernels.nvidia import why_torch_sees_no_card

    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.is_available() or bool(why_torch_sees_no_card())


sys.exit(main())
