"""A simulated CUDA device, so that the GPU path runs on a machine that has no card.

    with simulate(TOY_CARD, values=True) as device:
        engine = Engine(EngineSettings(folder, device="cuda", dtype="float32"))

With `values`, everything is computed, Triton's kernels in its interpreter, so models have to be tiny. Without, models
may have their real sizes: memory is handed out but never touched, kernels are skipped, and every float reads as zero.

Leaving the block raises `Fault` if the program mixed devices, read a copy before it had arrived, left a kernel's
tensors, or waited for the device during a capture or a step's launch; or if an engine compiled a kernel or ran out of
memory after its warm-up. A missing wait between streams, or a use of freed memory, shows as a wrong answer.
It cannot see the rounding of compiled kernels, races inside a kernel, or speed.

- cards: the cards that can be simulated
- memory: device memory, handed out as torch's caching allocator does
- streams: streams, events and graphs
- device: the state of one simulation, and its faults
- placement, operators: what torch does with tensors on the device
- launches: what Triton does with kernels
- runtime: `simulate`, and what it puts in place of `torch.cuda`
- rules: what an engine may not do
- workload: an agent's requests, to run on it
"""

from simulated_cuda.cards import CARDS, TOY_CARD, Card
from simulated_cuda.device import Device, Fault
from simulated_cuda.runtime import simulate

__all__ = ["CARDS", "TOY_CARD", "Card", "Device", "Fault", "simulate"]
