"""A weight matrix in fewer bits. Every format of checkpoint is brought into this one form."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, cast

import torch
from torch import Tensor

_QUANTIZED_AT_ONCE = 2**22


class Coding(IntEnum):
    INT8 = 0
    INT4 = 1
    FP8 = 2
    """e4m3."""


class Quantized(NamedTuple):
    """A weight is `(code - zero) * scale`, with a scale and a zero for each group of consecutive inputs."""

    coding: Coding
    codes: Tensor
    """uint8, `[outputs, inputs]`. Back ends pack 4-bit codes two to a byte."""
    scales: Tensor
    """float32, `[outputs, groups]`."""
    zeros: Tensor
    """uint8, `[outputs, groups]`."""
    order: Tensor | None = None
    """The input that each column of codes is for, if the groups were formed in another order."""

    @classmethod
    def int8(cls, weight: Tensor) -> "Quantized":
        """Symmetric, with one scale for each output."""
        # Large temporaries would leave holes among the weights in a card's memory.
        step = max(1, _QUANTIZED_AT_ONCE // weight.shape[1])
        largest = weight.amax(dim=1, keepdim=True).maximum(-weight.amin(dim=1, keepdim=True))
        scales = largest.float().clamp(min=1e-20) / 127
        codes = torch.cat(
            [
                (rows / by).round_().add_(128).byte()
                for rows, by in zip(weight.split(step), scales.split(step), strict=True)
            ]
        )
        return cls(Coding.INT8, codes, scales, torch.full_like(scales, 128, dtype=torch.uint8))

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def to(self, device: torch.device) -> "Quantized":
        """A copy."""
        codes, scales, zeros = (part.to(device, copy=True) for part in (self.codes, self.scales, self.zeros))
        return Quantized(self.coding, codes, scales, zeros, None if self.order is None else self.order.to(device))

    def values(self) -> Tensor:
        codes = self.codes.view(torch.float8_e4m3fn) if self.coding is Coding.FP8 else self.codes
        grouped = codes.float().unflatten(1, (-1, self.group))
        values = ((grouped - self.zeros[..., None]) * self.scales[..., None]).flatten(1)
        return values if self.order is None else values[:, self.order.argsort()]


type Matrix = Tensor | Quantized


def rows_of(matrix: Matrix, rows: Tensor) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[rows]
    return matrix._replace(codes=matrix.codes[rows], scales=matrix.scales[rows], zeros=matrix.zeros[rows])


def joinable(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if first.order is None or second.order is None:
        same_order = first.order is second.order
    else:
        same_order = first.order.equal(second.order)
    return same_order and (first.coding, first.group) == (second.coding, second.group)


def joined(matrices: Sequence[Matrix]) -> Matrix:
    """The outputs of joinable matrices, one after another."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(cast(list[Tensor], matrices))
    parts = ((one.codes, one.scales, one.zeros) for one in cast(list[Quantized], matrices))
    codes, scales, zeros = map(torch.cat, zip(*parts, strict=True))
    return first._replace(codes=codes, scales=scales, zeros=zeros)
