"""A weight matrix in fewer bits. Every format of checkpoint is brought into this one form."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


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

    @classmethod
    def int8(cls, weight: Tensor) -> "Quantized":
        """Symmetric, with one scale for each output."""
        scales = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-20) / 127
        codes = torch.cat(
            [
                (rows / by).round_().add_(128).byte()
                for rows, by in zip(weight.split(4096), scales.split(4096), strict=True)
            ]
        )
        return cls(Coding.INT8, codes, scales, torch.full_like(scales, 128, dtype=torch.uint8))

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def values(self) -> Tensor:
        codes = self.codes.view(torch.float8_e4m3fn) if self.coding is Coding.FP8 else self.codes
        grouped = codes.float().unflatten(1, (-1, self.group))
        return ((grouped - self.zeros[..., None]) * self.scales[..., None]).flatten(1)
