"""Reads the published formats of quantised weights, and leaves them quantised.

Activations keep the model's dtype, even where a checkpoint has scales for them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotzone.kernels.quantized import Coding, Quantized
from hotzone.models.errors import ModelError

type Parts = Callable[[str], Tensor]
"""One module's tensors as they are stored, by the last part of their name. Raises KeyError."""

_INTEGERS = {4: Coding.INT4, 8: Coding.INT8}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight codes lies
_COMPRESSED_FORMATS = {"dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"}


@dataclass(frozen=True)
class Scheme:
    """What a `quantization_config` says that the tensors do not."""

    method: str
    bits: int
    """The fewest of any weight."""
    group: int
    """Inputs that share a scale. 0 if all do."""
    zero_offset: int = 0
    """GPTQ's first format stores each zero less one."""

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "Scheme":
        method, group = settings.get("quant_method"), max(0, settings.get("group_size") or 0)
        variant = str(
            settings.get("checkpoint_format") or settings.get("format") or settings.get("version") or ""
        ).lower()
        match method:
            case "awq":
                _require(variant in ("", "gemm"), f"AWQ's {variant} layout")
                _require(settings.get("bits", 4) == 4, f"{settings.get('bits')}-bit AWQ")
                return cls(method, 4, group)
            case "gptq":
                _require(variant in ("", "gptq", "gptq_v2"), f"GPTQ's {variant} layout")
                _require(settings.get("bits") in _INTEGERS, f"{settings.get('bits')}-bit GPTQ")
                return cls(method, settings["bits"], group, zero_offset=int(variant != "gptq_v2"))
            case "fp8":
                return cls(method, 8, (settings.get("weight_block_size") or [0])[-1])
            case "compressed-tensors":
                return cls._compressed(settings)
        raise _unsupported(f"the method {method!r}")

    @classmethod
    def _compressed(cls, settings: Mapping[str, Any]) -> "Scheme":
        _require(not settings.get("transform_config"), "transforms")
        _require((settings.get("sparsity_config") or {}).get("format", "dense") == "dense", "a sparse layout")
        schemes = []
        for group in (settings.get("config_groups") or {}).values():
            if weights := group.get("weights"):
                layout, bits = group.get("format") or settings.get("format"), weights["num_bits"]
                _require(layout in _COMPRESSED_FORMATS, f"the format {layout!r}")
                _require(bits in ((8,) if weights.get("type") == "float" else _INTEGERS), f"{bits}-bit codes")
                size = weights.get("group_size") or (weights.get("block_structure") or [0])[-1]
                schemes.append(cls("compressed-tensors", bits, max(0, size)))
        return min(schemes, key=lambda scheme: scheme.bits, default=cls("compressed-tensors", 16, 0))

    def bytes_for(self, outputs: int, inputs: int) -> int:
        """In memory, where a scale and a zero take five."""
        return outputs * (inputs * self.bits // 8 + 5 * inputs // math.gcd(inputs, self.group))

    def decode(self, parts: Parts, outputs: int, inputs: int) -> Quantized | None:
        """None if this module was left as it was."""
        groups = None
        if (words := _optional(parts, "qweight")) is not None:
            scales, stored_zeros = parts("scales").T, parts("qzeros")
            bits = 32 * words.numel() // (outputs * inputs)
            if self.method == "awq":
                codes, zeros = (
                    _unpack(one, 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T for one in (words, stored_zeros)
                )
            else:
                codes, groups = _unpack(words.T, bits), _optional(parts, "g_idx")
                zeros = (_unpack(stored_zeros, bits).T + self.zero_offset) & (2**bits - 1)
            coding = _INTEGERS[bits]
        elif (words := _optional(parts, "weight_packed")) is not None:
            scales, bits = parts("weight_scale"), 4 if words.shape[1] == -(-inputs // 8) else 8
            coding, codes, groups = _INTEGERS[bits], _unpack(words, bits)[:, :inputs], _optional(parts, "weight_g_idx")
            zeros = torch.tensor(2 ** (bits - 1))
            if (stored := _optional(parts, "weight_zero_point")) is not None:
                zeros = _unpack(stored.T, bits).T[: len(scales)] if stored.dtype == torch.int32 else stored + zeros
        elif (codes := parts("weight")).dtype == torch.float8_e4m3fn:
            inverse = _optional(parts, "weight_scale_inv")  # despite its name, it multiplies too
            scales = parts("weight_scale") if inverse is None else inverse
            coding, codes, zeros = Coding.FP8, codes.view(torch.uint8), torch.tensor(0)
        elif codes.dtype == torch.int8:
            scales, stored = parts("weight_scale"), _optional(parts, "weight_zero_point")
            coding, codes = Coding.INT8, codes.view(torch.uint8) ^ 128
            zeros = torch.tensor(128) if stored is None else stored.int() + 128
        else:
            return None
        if codes.shape != (outputs, inputs) or not scales.is_floating_point():
            raise ValueError(f"it has the shape {tuple(codes.shape)} and {scales.dtype} scales")
        return self._regular(coding, codes, scales, zeros, groups)

    def _regular(
        self, coding: Coding, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None
    ) -> Quantized:
        """With a scale and a zero for every output, and groups that are consecutive and of one size."""
        (outputs, inputs), order = codes.shape, None
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        rows = torch.arange(outputs) // self._extent(outputs, len(scales))
        if groups is None or groups.min() < 0:
            groups = torch.arange(inputs) // self._extent(inputs, scales.shape[1])
        elif (groups.diff() < 0).any():
            groups, order = groups.sort(stable=True)
            codes = codes[:, order]
        columns = groups[:: math.gcd(*groups.bincount().tolist())]
        scales, zeros = (part.expand(scales.shape)[rows][:, columns] for part in (scales.float(), zeros.byte()))
        return Quantized(coding, codes.contiguous(), scales, zeros, order)

    def _extent(self, size: int, scales: int) -> int:
        """How far each of an axis's scales reaches. The last may fall short."""
        if self.group and -(-size // self.group) == scales:
            return self.group
        if size % scales:
            raise ValueError(f"{scales} scales do not divide {size} weights")
        return size // scales


def _optional(parts: Parts, name: str) -> Tensor | None:
    try:
        return parts(name)
    except KeyError:
        return None


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest bits first."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), dim=-1).flatten(1)


def _unsupported(what: str) -> ModelError:
    return ModelError(
        f"this checkpoint is quantised with {what}, which is not supported. "
        "Supported: 4- and 8-bit integers (compressed-tensors, AWQ, GPTQ) and FP8"
    )


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise _unsupported(what)
