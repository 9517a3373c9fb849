"""Launches the matrix products."""

import math

from torch import Tensor
from triton import cdiv, next_power_of_2

from hotzone.kernels.gpu import matmul
from hotzone.kernels.quantized import Coding, Matrix


class Matmul:
    """With the weights of one or more experts, which lie one after another."""

    def __init__(self, weight: Matrix, bias: Tensor | None, experts: int) -> None:
        self._experts, self._group, self._coding = experts, 0, 0
        self._outputs, self._inputs = weight.shape[0] // experts, weight.shape[1]
        self._tensors: tuple[Tensor | None, ...]
        if isinstance(weight, Tensor):
            self._tensors = weight, None, None, bias
        else:
            codes = weight.codes
            codes = codes[:, 0::2] | codes[:, 1::2] << 4 if weight.coding is Coding.INT4 else codes
            self._tensors = codes.contiguous(), weight.scales.contiguous(), weight.zeros.contiguous(), bias
            self._group, self._coding = weight.group, int(weight.coding)

    def __call__(self, x: Tensor, starts: Tensor | None = None) -> Tensor:
        out, experts = x.new_empty(len(x), self._outputs), self._experts
        # Few rows are bound by memory, and narrow tiles keep more of the card reading.
        most_rows = 256 // x.element_size() if starts is None else 64
        rows, columns, depth = (16, 32, 512 // x.element_size()) if len(x) <= 32 * experts else (most_rows, 64, 64)
        tiles = min(len(x), cdiv(len(x), rows) + experts - 1)  # each expert may end in a tile that is not full
        matmul.multiply[tiles, cdiv(self._outputs, columns)](
            *(out, x, *self._tensors, starts, len(x), self._inputs, self._outputs, experts, next_power_of_2(experts)),
            *(rows, columns, math.gcd(depth, self._group), self._group, self._coding),
            num_stages=3,
        )
        return out
