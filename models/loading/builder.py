"""Makes operations out of a model's tensors, by their names."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hotzone.kernels.parameters import GroupedLinear, Linear, Norm
from hotzone.kernels.quantized import Matrix, Quantized, joinable, joined, rows_of
from hotzone.kernels.reference import Kernels
from hotzone.models.errors import ModelError
from hotzone.models.families.config import AttentionConfig, ModelConfig, RopeConfig
from hotzone.models.layers.positions import Positions
from hotzone.models.loading.weights import Weights


class Projection(NamedTuple):
    module: str
    outputs: int
    rows: Tensor | None = None
    """If only some of the outputs are wanted."""


@dataclass(frozen=True)
class Builder:
    """For the tensors whose names start with `prefix`."""

    config: ModelConfig
    weights: Weights
    kernels: Kernels
    int8: bool = False
    prefix: str = "model."
    _positions: dict[tuple[RopeConfig | None, int], Positions] = field(default_factory=dict)

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def positions(self, attention: AttentionConfig) -> Positions:
        """Layers that rotate alike share one table."""
        key = attention.rope, attention.head_size
        if key not in self._positions:
            self._positions[key] = Positions.of(attention, self.config.context, self.kernels.device)
        return self._positions[key]

    def small(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(self.prefix + name, *shape, dtype=torch.float32)

    def norm(self, name: str, size: int | None = None, scale: float = 1.0) -> Norm:
        weight = self.small(f"{name}.weight", size or self.config.hidden) + self.config.family.norm_offset
        return self.norm_by(weight * scale)

    def norm_by(self, weight: Tensor) -> Norm:
        return Norm(weight.to(self.kernels.device), self.config.norm_eps)

    def linear(self, inputs: int, *parts: Projection, bias: bool = False, exact: bool = False) -> Linear:
        """The projections' outputs side by side, from as few products as can be. `exact` ones are spared int8."""
        _release_temporaries()
        groups: list[list[Matrix]] = []
        biases = []
        for module, outputs, rows in parts:
            matrix = self.weights.matrix(self.prefix + module, outputs, inputs)
            matrix = matrix if rows is None else rows_of(matrix, rows)
            matrix = matrix if exact else self._narrowed(matrix)
            if not (groups and joinable(groups[-1][0], matrix)):
                groups.append([])
            groups[-1].append(matrix)
            if bias:
                biases.append(self.weights.read(f"{self.prefix}{module}.bias", outputs)[... if rows is None else rows])
        sizes = [sum(matrix.shape[0] for matrix in group) for group in groups]
        offsets: Sequence[Tensor | None] = torch.cat(biases).split(sizes) if bias else [None] * len(groups)
        _release_temporaries()
        matmuls = [self.kernels.linear(joined(group), offset) for group, offset in zip(groups, offsets, strict=True)]
        return matmuls[0] if len(matmuls) == 1 else lambda x: torch.cat([matmul(x) for matmul in matmuls], dim=1)

    def experts(self, count: int, inputs: int, outputs: int, stacked: str, *modules: str) -> GroupedLinear:
        """Checkpoints hold them as one `stacked` tensor, or as `modules` of each expert, with `outputs` each."""
        _release_temporaries()
        matrices: Sequence[Matrix]
        if self.weights.has(self.prefix + stacked):
            matrices = self.weights.read(self.prefix + stacked, count, len(modules) * outputs, inputs).unbind()
        else:
            matrices = [self._expert(f"{self.prefix}{number}", inputs, outputs, modules) for number in range(count)]
        return self.kernels.grouped_linear([self._narrowed(matrix) for matrix in matrices])

    def _expert(self, name: str, inputs: int, outputs: int, modules: Sequence[str]) -> Matrix:
        matrices = [self.weights.matrix(f"{name}.{module}", outputs, inputs) for module in modules]
        if not joinable(matrices[0], matrices[-1]):
            raise ModelError(f"{name} has its {' and '.join(modules)} quantised differently, which is not supported")
        return joined(matrices)

    def table(self, name: str, rows: int, size: int) -> Tensor:
        _release_temporaries()
        matrix = self.weights.matrix(self.prefix + name, rows, size)
        return matrix if isinstance(matrix, Tensor) else matrix.values().to(self.kernels.dtype)

    @property
    def tied(self) -> bool:
        """The two configs of a multimodal model often disagree on this, so there the checkpoint decides."""
        return self.config.tied and not (self.config.multimodal and self.weights.has("lm_head.weight"))

    def vocabulary(self) -> tuple[Linear, Linear]:
        """From tokens to embeddings, and from hidden states to logits."""
        config, tied = self.config, self.tied
        table = self.table("embed_tokens", config.vocabulary, config.hidden)
        if tied and not self.int8:
            return self.kernels.tied(table)
        head = table if tied else self.weights.matrix("lm_head", config.vocabulary, config.hidden)
        return lambda tokens: table.index_select(0, tokens), self.kernels.linear(self._narrowed(head))

    def _narrowed(self, matrix: Matrix) -> Matrix:
        return Quantized.int8(matrix) if self.int8 and isinstance(matrix, Tensor) else matrix


def _release_temporaries() -> None:
    """torch would put the next weight in part of a larger block that it has kept, and the rest would be lost for good.

    Without a card this does nothing.
    """
    torch.cuda.empty_cache()
