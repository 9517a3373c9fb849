"""How much memory a model's weights will take, from its config alone."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hotzone.kernels.parameters import GroupedLinear, Linear
from hotzone.kernels.reference import Kernels
from hotzone.models.decoder import Decoder
from hotzone.models.families.config import AttentionConfig, ModelConfig
from hotzone.models.layers.positions import Positions
from hotzone.models.loading.builder import Builder, Projection
from hotzone.models.loading.quantization import Scheme
from hotzone.models.loading.weights import RandomWeights

INT8, INT4 = Scheme("int8", 8, 0), Scheme("int4", 4, 128)


@dataclass(frozen=True)
class Footprint:
    matrices: list[tuple[int, int]] = field(default_factory=list)
    """The outputs and inputs of those that quantisation shrinks."""
    tables: list[int] = field(default_factory=list)
    """The sizes of those that it leaves."""
    head: tuple[int, int] = (0, 0)
    """It is among the tables, but `--quantization int8` shrinks it too, or a copy of it if it is tied."""
    is_tied: bool = False

    @classmethod
    def of(cls, config: ModelConfig) -> "Footprint":
        place = torch.device("cpu"), torch.float32
        tally = _Tally(config, RandomWeights(None, *place), Kernels(*place))
        Decoder(tally)
        return replace(tally.footprint, head=(config.vocabulary, config.hidden), is_tied=tally.tied)

    @property
    def parameters(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.matrices) + sum(self.tables)

    def size(self, dtype: torch.dtype, scheme: Scheme | None) -> int:
        """In bytes, with every matrix in that scheme."""
        if scheme is None:
            return self.parameters * dtype.itemsize
        matrices, tables = self.matrices, sum(self.tables)
        if scheme is INT8:
            matrices, tables = [*matrices, self.head], tables - (0 if self.is_tied else math.prod(self.head))
        return sum(scheme.bytes_for(*shape) for shape in matrices) + tables * dtype.itemsize


@dataclass(frozen=True)
class _Tally(Builder):
    """Notes the large tensors that a decoder asks for, and makes none of them."""

    footprint: Footprint = field(default_factory=Footprint)

    def positions(self, attention: AttentionConfig) -> Positions:
        return Positions.of(attention, 1, self.kernels.device)

    def linear(self, inputs: int, *parts: Projection, bias: bool = False, exact: bool = False) -> Linear:
        self.footprint.matrices.extend(
            (part.outputs if part.rows is None else len(part.rows), inputs) for part in parts
        )
        return torch.clone

    def experts(self, count: int, inputs: int, outputs: int, stacked: str, *modules: str) -> GroupedLinear:
        self.footprint.matrices.append((count * len(modules) * outputs, inputs))
        return torch.mul

    def table(self, name: str, rows: int, size: int) -> Tensor:
        self.footprint.tables.append(rows * size)
        return torch.empty(0)

    def vocabulary(self) -> tuple[Linear, Linear]:
        self.footprint.tables.append(self.config.vocabulary * self.config.hidden * (1 if self.tied else 2))
        return torch.clone, torch.clone
