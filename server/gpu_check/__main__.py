import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description="Check and time the GPU path.")
    parser.add_argument("--toy", action="store_true", help="toy sizes in Triton's interpreter; the default with no GPU")
    parser.add_argument("--family", action="append", default=[], help="a model type to check, in place of all")
    parser.add_argument("--only", choices=["checks", "timing"], help="one half, where time on the card is short")
    arguments = parser.parse_args()
    toy = arguments.toy or not torch.cuda.is_available()
    if toy:
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

    from transformers.utils import logging

    from hotzone.server.gpu_check import correctness, timing
    from hotzone.server.gpu_check.rig import Rig

    logging.disable_progress_bar()
    rig, started, failures = Rig(toy, arguments.family), time.perf_counter(), 0
    place = (
        "no GPU: toy sizes in Triton's interpreter, whose times mean nothing" if toy else torch.cuda.get_device_name()
    )
    print(f"{place}; torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        for step in () if arguments.only == "timing" else correctness.STEPS:
            for name, error, limit in step(rig, Path(scratch)):
                failures += not error <= limit
                print(f"{'ok  ' if error <= limit else 'FAIL'} {name}: {error:.2g} (limit {limit:.2g})", flush=True)
        ceilings = timing.Ceilings.measure(rig)
        print(f"ceilings: {ceilings.bandwidth / 1e9:,.0f} GB/s read, {ceilings.matmul / 1e12:,.1f} TFLOP/s")
        for measurement in () if arguments.only == "checks" else timing.STEPS:
            for line in measurement(rig, Path(scratch), ceilings):
                print(line, flush=True)
    print(f"{failures} checks failed, in {time.perf_counter() - started:.0f} s")
    return int(failures > 0)


sys.exit(main())
