"""What the kernels need to know about a card, and how one kernel follows another on it."""

import os
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

SMALLEST_DOT = 16

# From Triton 3.10 on, a multiplication and an addition stay two instructions unless this is set, and 3.9 warns of that.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def padded(size: int) -> int:
    return max(SMALLEST_DOT, triton.next_power_of_2(size))


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int
    """Bytes that one program may use."""
    architecture: int = 0
    """The compute capability, such as 89. It is 0 in Triton's interpreter, which runs no inline assembly."""

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties: Any = torch.cuda.get_device_properties(device)
        architecture = 0 if triton.knobs.runtime.interpret else 10 * properties.major + properties.minor
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin, architecture)

    @property
    def early_launch(self) -> dict[str, bool]:
        """Arguments for a kernel that calls `await_inputs`. From Hopper on, it starts before the last one has ended."""
        return dict.fromkeys(("EARLY", "launch_pdl"), self.architecture >= 90)


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Wait for the kernel before, and let the next one start. Until then a kernel may read only the model's weights.

    Every program must call it, even one with nothing to do, or the next kernel could overtake the one before.
    """
    if EARLY:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
