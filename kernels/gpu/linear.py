"""Launches the matrix products, with the kernel that is fastest on this card for each shape and number of rows."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from hotzone.kernels.gpu import matmul, packed
from hotzone.kernels.gpu.card import SMALLEST_DOT, Card
from hotzone.kernels.gpu.choice import Chooser, NoUsableKernel, Trial
from hotzone.kernels.gpu.tilings import RowClass, Tiling, row_classes
from hotzone.kernels.parameters import GroupedLinear, Linear
from hotzone.kernels.quantized import Coding, Matrix, joinable, joined, rows_of
from hotzone.kernels.reference import Kernels

log = logging.getLogger("hotzone")

SCRATCH_BYTES = 2**26
"""The most that a product's widened weights take."""
_PREFETCHED_BYTES = 2**24
_MOST_SPLITS = 8
_MOST_TRIAL_VALUES = 2**25

type Product = Callable[..., Tensor]
"""Takes a `Weight`, and then the arguments of a `Linear` or a `GroupedLinear`."""


class Weight(NamedTuple):
    """One matrix, or those of several experts one after another, as every kernel here reads it."""

    values: Tensor
    scales: Tensor | None
    format: packed.Format | None
    bias: Tensor | None
    experts: int
    """0 for a matrix that is no expert's."""
    outputs: int
    inputs: int

    @classmethod
    def of(cls, matrix: Matrix, card: Card, *, bias: Tensor | None = None, experts: int = 0) -> "Weight":
        rest = bias, experts, matrix.shape[0] // (experts or 1), matrix.shape[1]
        if isinstance(matrix, Tensor):
            return cls(matrix.contiguous(), None, None, *rest)
        words, scales, form = packed.pack(matrix, assembly=card.architecture > 0)
        return cls(words, scales, form, *rest)

    @property
    def bits(self) -> int:
        return 16 * packed.WORDS.value // self.format.chunk if self.format else 8 * self.values.element_size()

    @property
    def name(self) -> str:
        kind = f"{Coding(self.format.coding).name}/{self.format.group or self.inputs}" if self.format else "plain"
        experts = f"{self.experts} experts of " * bool(self.experts)
        return f"{experts}{kind} {self.inputs}x{self.outputs}" + " with bias" * (self.bias is not None)


def multiply(card: Card, tiling: Tiling, weight: Weight, x: Tensor, starts: Tensor | None = None) -> Tensor:
    count, inputs, outputs = len(x), weight.inputs, weight.outputs
    step, column_tiles = tiling.slices * tiling.depth, cdiv(outputs, tiling.columns)
    # Each expert's last tile may not be full.
    row_tiles = min(count, cdiv(count, tiling.rows) + max(weight.experts - 1, 0))
    # The splits must not depend on the rows, or a new number of rows could need a new kernel.
    splits = min(max(int(tiling.programs * card.multiprocessors / column_tiles), 1), _MOST_SPLITS)
    share = step * cdiv(inputs, step * splits)
    splits = cdiv(inputs, share)
    out = x.new_empty(count, outputs)
    parts = out if splits == 1 else x.new_empty(splits, count, outputs, dtype=torch.float32)
    ahead = step * cdiv(_PREFETCHED_BYTES * inputs, weight.values.nbytes * splits * step)
    matmul.multiply[column_tiles, splits, row_tiles](
        *(parts, x.contiguous(), weight.values, weight.scales, weight.bias, starts),
        *(count, inputs, outputs, share, ahead),
        EXPERTS=weight.experts,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        SLICES=tiling.slices,
        DEPTH=tiling.depth,
        STAGES=tiling.stages,
        EVEN=inputs % step == 0,
        FORMAT=weight.format,
        num_warps=tiling.warps,
        **card.early_launch,
    )
    if splits > 1:
        block = 512
        matmul.add_splits[cdiv(count * outputs, block),](
            out, parts, count, outputs, splits, _MOST_SPLITS, block, **card.early_launch
        )
    return out


def widen_and_multiply(card: Card, weight: Weight, x: Tensor, scratch_bytes: int = SCRATCH_BYTES) -> Tensor:
    """With many rows, writing the weights out as floats costs little beside cuBLAS's product with them."""
    columns, depth, inputs, outputs = 32, 128, weight.inputs, weight.outputs
    slabs = cdiv(outputs, max(scratch_bytes // (inputs * x.element_size() * 256), 1) * 256)
    slab = min(256 * cdiv(outputs, 256 * slabs), outputs)
    out, scratch = x.new_empty(len(x), outputs), x.new_empty(slab, inputs)
    for first in range(0, outputs, slab):
        count = min(slab, outputs - first)
        packed.widen[cdiv(inputs, depth), cdiv(count, columns)](
            *(scratch, weight.values, weight.scales, first, count, inputs, outputs),
            COLUMNS=columns,
            DEPTH=depth,
            FORMAT=weight.format,
            **card.early_launch,
        )
        own = slice(first, first + count)
        if weight.bias is None:
            torch.mm(x, scratch[:count].T, out=out[:, own])
        else:
            torch.addmm(weight.bias[own], x, scratch[:count].T, out=out[:, own])
    return out


def _torch_linear(weight: Weight, x: Tensor) -> Tensor:
    return functional.linear(x, weight.values, weight.bias)


def _torch_grouped(weight: Weight, x: Tensor, starts: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight.values.unflatten(0, (weight.experts, -1)).mT, starts[1:].int())


def _is_regular(matrix: Matrix) -> bool:
    return isinstance(matrix, Tensor) or (matrix.order is None and matrix.group % SMALLEST_DOT == 0)


class Matmuls:
    """Lays weights out, and chooses their kernels. Its methods return None where only the reference will do."""

    def __init__(self, card: Card, chooser: Chooser, reference: Kernels) -> None:
        self._card, self._chooser, self._reference = card, chooser, reference

    def linear(self, matrix: Matrix, bias: Tensor | None) -> Linear | None:
        def expected(x: Tensor) -> Tensor:
            # The reference widens all that it is given to float32, so it is given a few outputs at a time.
            parts = torch.arange(matrix.shape[0], device=x.device).split(cdiv(_MOST_TRIAL_VALUES, 4 * x.shape[1]))
            linear = self._reference.linear
            return torch.cat([linear(rows_of(matrix, own), bias if bias is None else bias[own])(x) for own in parts], 1)

        return self._chosen(Weight.of(matrix, self._card, bias=bias), expected) if _is_regular(matrix) else None

    def grouped(self, matrices: Sequence[Matrix]) -> GroupedLinear | None:
        if not all(_is_regular(matrix) and joinable(matrices[0], matrix) for matrix in matrices):
            return None
        weight = Weight.of(joined(matrices), self._card, experts=len(matrices))
        return self._chosen(weight, self._reference.grouped_linear(matrices))

    def _chosen(self, weight: Weight, expected: Callable[..., Tensor]) -> Callable[..., Tensor] | None:
        classes = row_classes(self._card, self._reference.dtype, bits=weight.bits, experts=weight.experts)
        try:
            products = [self._choose(weight, row_class, expected) for row_class in classes]
        except NoUsableKernel:
            log.warning("Plain torch will multiply by %s, which is slower", weight.name)
            return None
        bounds = [row_class.rows for row_class in classes[:-1]]
        return lambda x, *starts: products[bisect_left(bounds, len(x))](weight, x, *starts)

    def _choose(self, weight: Weight, row_class: RowClass, expected: Callable[..., Tensor]) -> Product:
        products: dict[str, Product] = {str(one): partial(multiply, self._card, one) for one in row_class.tilings}
        if row_class.library:
            products |= self._library(weight)
        if list(products.values()) == [_torch_linear]:
            return _torch_linear  # This is the reference itself.
        rows = min(row_class.rows, max(_MOST_TRIAL_VALUES // max(weight.outputs, weight.inputs), 1))
        arguments = cache(partial(self._trial_arguments, weight, rows))

        def candidate(product: Product) -> Trial:
            # The result may be given the memory of the last candidate's, which a faulty kernel must not pass off.
            arguments()[0].new_full((rows, weight.outputs), torch.nan)
            return partial(product, weight, *arguments())

        candidates = {name: partial(candidate, product) for name, product in products.items()}
        name = f"{weight.name}, {row_class.rows} rows"
        return products[self._chooser.choose(name, candidates, lambda: expected(*arguments()))]

    def _library(self, weight: Weight) -> dict[str, Product]:
        """The products that leave the multiplying to torch."""
        if not weight.experts:
            return {"widened": partial(widen_and_multiply, self._card)} if weight.format else {"torch": _torch_linear}
        # Elsewhere torch loops over the experts on the host, which a graph cannot record.
        is_native = self._card.architecture in (90, 100) and weight.values.dtype == torch.bfloat16
        return {"torch": _torch_grouped} if is_native and weight.inputs % 8 == weight.outputs % 8 == 0 else {}

    def _trial_arguments(self, weight: Weight, rows: int) -> tuple[Tensor, ...]:
        device = self._reference.device
        generator = torch.Generator(device).manual_seed(0)
        x = torch.randn(rows, weight.inputs, generator=generator, device=device, dtype=self._reference.dtype)
        if not weight.experts:
            return (x,)
        chosen = torch.randint(weight.experts, (rows,), generator=generator, device=device)
        return x, torch.searchsorted(chosen.sort().values, torch.arange(weight.experts + 1, device=device))
