"""The cards that can be simulated. Their figures are typical ones, and none was measured here."""

from typing import NamedTuple

KIB, MIB, GIB = 2**10, 2**20, 2**30


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int
    """Bytes that one program may use."""
    memory: int
    """The total that CUDA reports, which is less than the card's label says."""
    context: int
    """What a process takes before its first tensor: the CUDA context, and the kernels that it loads."""
    bandwidth: float
    """Bytes a second."""

    @property
    def blas_workspace(self) -> int:
        """What torch gives cuBLAS and cuBLASLt for each stream on which it multiplies matrices."""
        return (32 * MIB if self.capability == (9, 0) else 8 * MIB + 128 * KIB) + MIB


CARDS = {
    8: Card("RTX 2070", (7, 5), 36, 64 * KIB, 7790 * MIB, 250 * MIB, 448e9),
    12: Card("RTX 3060", (8, 6), 28, 99 * KIB, 11910 * MIB, 300 * MIB, 360e9),
    24: Card("RTX 4090", (8, 9), 128, 99 * KIB, 24080 * MIB, 500 * MIB, 1008e9),
    80: Card("H100", (9, 0), 132, 227 * KIB, 81080 * MIB, 650 * MIB, 3350e9),
}
"""By the gigabytes on their labels."""

TOY_CARD = CARDS[12]._replace(name="toy", multiprocessors=2)
"""For runs with values. Kernels make enough programs to fill their card, and the interpreter runs each in turn."""
