"""Runs the GPU kernels under ttsem, which executes Triton's compiled IR on a CPU: `make sanitize`.

It finds what Triton's interpreter cannot: two programs that race for one element, an access just outside a tensor, an
undefined result, and mistakes in bfloat16. It runs no inline PTX, so kernels take the path that has none.
It is a script because ttsem needs Python 3.12 or 3.13, and its own versions of torch and Triton.
"""

import sys

import torch
from ttsem import sanitize

from hotzone.kernels import trials
from hotzone.kernels.gpu import GpuKernels
from hotzone.kernels.gpu.card import Card
from hotzone.kernels.parameters import DeltaShape
from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import LayerKind
from hotzone.kernels.trials import Heads

CASES = [
    (trials.by_token, 144),
    (trials.attention, Heads(6, 2, 24, normed=True)),
    (trials.attention, Heads(2, 1, 16, window=70)),
    (trials.recurrence, DeltaShape(1, 2, 24, 40, 4)),
]
# A batch is a list of (cached tokens, new tokens).
BATCHES = [[(70, 1)], [(0, 45), (260, 7), (260, 1)], [(1500, 1), (3, 1), (64, 16), (130, 70)]]
# These trials make their own batches.
WHOLE_CASES = [
    (trials.sample, 300, torch.bfloat16, False),
    (trials.sample, 20000, torch.float32, True),
    (trials.follow, LayerKind.FULL.value),
    (trials.follow, *(kind.value for kind in LayerKind)),
]


def main() -> int:
    problems: list[object] = []
    # A kernel that raises in its trial is merely passed over, so every stop is noted as it happens.
    with sanitize.session(cc=86, cuda_is_cpu=False, on_stop=problems.append) as session:
        kernels = GpuKernels(torch.device("cpu"), torch.bfloat16, Card(multiprocessors=4, shared_memory=99 * 1024))
        reference = Kernels(kernels.device, kernels.dtype)
        for trial, shape in CASES:
            for batch in BATCHES:
                errors = trials.errors(trial, kernels, shape, batch)
                print(f"{trial.__name__}, {shape}, {batch}: largest error {max(errors.values()):.1e}", flush=True)
                problems += [f"{name} is wrong" for name in errors if errors[name] > trials.TOLERANCE[kernels.dtype]]
        for trial, *shape in WHOLE_CASES:
            error = trials.relative_error(trial(kernels, *shape), trial(reference, *shape))
            print(f"{trial.__name__}, {shape}: largest error {error:.1e}", flush=True)
            problems += [f"{trial.__name__} is wrong"] * bool(error)
    for name, verdicts in kernels.chooser.verdicts.items():
        problems += [f"{name}, {one}: {verdict}" for one, verdict in verdicts.items() if isinstance(verdict, str)]
    print(*problems, sep="\n")
    print(f"{len(problems)} problems in {session.launches} launches; {session.races_unchecked} not checked for races")
    return int(bool(problems))


sys.exit(main())
