"""The movements of states that come before a step's forward pass, as plain data for the model runner."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotzone.kernels.spans import LayerKind

type Bytes = NDArray[np.uint8]
type PendingBytes = Callable[[], Bytes]
"""Waits until a block's bytes have left the device, so it is for the disk's worker to call."""


class Offload(NamedTuple):
    """Copies a block of the device to a lower tier."""

    kind: LayerKind
    source: int
    host_slot: int | None
    """Without one, the runner returns the block's bytes, for the disk."""
    tokens: int
    """How many the block holds. What lies past them may be another key's, and must not reach the disk."""


class Copy(NamedTuple):
    """Copies a block within the device, so that a sequence can go on writing where it parts from another."""

    kind: LayerKind
    source: int
    target: int


class Load(NamedTuple):
    """Copies a block from a lower tier to the device."""

    kind: LayerKind
    source: int | Bytes
    """A slot of host memory, or bytes from the disk."""
    target: int


class Transfers(NamedTuple):
    """They are made in this order, and so are the copies: one's source may be a later one's target.

    Loads may run beside the step's forward pass, so only a later step may use their targets.
    """

    offloads: Sequence[Offload] = ()
    copies: Sequence[Copy] = ()
    loads: Sequence[Load] = ()


type Offloaded = Mapping[Offload, PendingBytes | None]
"""The offloads that succeeded, each with its bytes if it had no host slot."""
