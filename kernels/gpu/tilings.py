"""The tilings of `matmul.multiply` that are worth trying on a card, by the number of rows."""

from typing import NamedTuple

import torch

from hotzone.kernels.gpu.card import Card


class Tiling(NamedTuple):
    """How `matmul.multiply` divides a product among programs."""

    rows: int
    columns: int
    slices: int
    depth: int
    warps: int
    stages: int
    programs: float = 0
    """For each multiprocessor. If the tiles are fewer, the inputs are split among several programs."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.slices}x{self.depth}, {self.warps} warps, {self.stages} stages"


class RowClass(NamedTuple):
    """The numbers of rows that share a kernel."""

    rows: int
    """The most, and those of the trial. A weight's last class also takes any more."""
    tilings: tuple[Tiling, ...]
    library: bool = False
    """Whether to try torch's product too."""


def _class(rows: int, *tilings: Tiling, library: bool = False) -> RowClass:
    return RowClass(rows, tilings, library)


_PLAIN = [
    _class(8, Tiling(8, 16, 4, 128, 4, 3), Tiling(8, 32, 4, 64, 4, 4), library=True),
    _class(32, Tiling(32, 32, 4, 64, 4, 3), Tiling(32, 64, 1, 128, 4, 4, 2), library=True),
    _class(1024, library=True),
]
_QUANTIZED = [
    _class(8, Tiling(8, 32, 4, 128, 4, 4), Tiling(8, 32, 8, 128, 8, 3), library=True),
    _class(16, Tiling(16, 32, 4, 128, 4, 3), Tiling(16, 64, 1, 128, 4, 4, 2), library=True),
    _class(64, Tiling(64, 64, 1, 128, 4, 4, 2), Tiling(64, 128, 1, 128, 8, 4, 1), library=True),
    _class(256, Tiling(128, 128, 1, 128, 8, 3, 1), library=True),
    _class(2048, library=True),
]
# For experts, a class's rows are those of the mean expert.
_PLAIN_EXPERTS = [
    _class(4, Tiling(8, 32, 4, 64, 4, 3), Tiling(16, 64, 1, 128, 4, 3), library=True),
    _class(32, Tiling(32, 128, 1, 64, 4, 3), Tiling(64, 128, 1, 64, 4, 3), library=True),
    _class(128, Tiling(128, 128, 1, 64, 8, 3), library=True),
]
_QUANTIZED_EXPERTS = [
    _class(4, Tiling(8, 32, 2, 128, 2, 3), Tiling(16, 64, 1, 128, 4, 3)),
    _class(32, Tiling(32, 128, 1, 128, 4, 3), Tiling(64, 128, 1, 128, 4, 3)),
    _class(128, Tiling(128, 128, 1, 128, 8, 3)),
]
# Without tensor cores, every row of a tile costs as much as the first, and large tiles run out of registers.
_ONE_ROW, _SMALL = Tiling(1, 16, 4, 128, 4, 2), Tiling(8, 32, 1, 128, 4, 2)
# The interpreter takes as long over a large tile as over a small one, and its trials are slow.
_INTERPRETED = Tiling(32, 128, 1, 128, 4, 2)


def row_classes(card: Card, dtype: torch.dtype, *, bits: int, experts: int) -> list[RowClass]:
    """For a weight of `bits` bits, in order of rows."""
    is_quantized = bits < 16
    if not card.architecture:
        ours = [_class(8, _INTERPRETED)] if is_quantized or experts else []
        return ours if experts else [*ours, _class(16, library=True)]
    if card.architecture < 80 or dtype is torch.float32:  # Triton has no tensor cores for these.
        if experts:
            return [_class(max(experts // 4, 1), _ONE_ROW), _class(8 * experts, _SMALL)]
        ours = [_class(2, _ONE_ROW, library=True), _class(16, _SMALL, library=True)] if is_quantized else []
        return [*ours, _class(256, library=True)]
    classes = ((_PLAIN, _QUANTIZED), (_PLAIN_EXPERTS, _QUANTIZED_EXPERTS))[bool(experts)][is_quantized]
    return [
        RowClass(rows * (experts or 1), tuple(_fitted(tiling, card, bits) for tiling in tilings), library)
        for rows, tilings, library in classes
    ]


def _fitted(tiling: Tiling, card: Card, bits: int) -> Tiling:
    """With no more stages than the card's shared memory holds."""
    stage = tiling.slices * tiling.depth * (16 * tiling.rows + (bits + 1) * tiling.columns) // 8
    # One stage is in registers, except where Hopper's tensor cores read shared memory themselves.
    in_registers = card.architecture not in (90, 100) or tiling.slices > 1
    return tiling._replace(stages=min(tiling.stages, card.shared_memory // stage + in_registers))
