"""Where a model's tensors come from: safetensors files, or a random generator."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotzone.kernels.quantized import Coding, Matrix, Quantized
from hotzone.models.errors import ModelError
from hotzone.models.loading.quantization import Scheme

_MULTIMODAL_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_MAPPED_BYTES = 2**26


class Weights(Protocol):
    files: Sequence[Path]

    def has(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """By default in the model's dtype."""

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        """A module's weight, quantised if it is stored so."""


class Checkpoint:
    """The tensors of a multimodal checkpoint's text model go by the names that they would have alone."""

    def __init__(self, folder: Path, scheme: Scheme | None, device: torch.device, dtype: torch.dtype) -> None:
        self._scheme, self._device, self._dtype = scheme, device, dtype
        index = folder / "model.safetensors.index.json"
        if index.is_file():
            files = sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
        else:
            files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise ModelError(f"{folder} has no .safetensors files")
        self._locations: dict[str, tuple[Path, str]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._locations |= {
                        _MULTIMODAL_PREFIX.sub("", name): (file, name) for name in tensors.offset_keys()
                    }
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {file}: {error}") from error
        self._mapped: dict[Path, Any] = {}
        self._touched = 0
        self.files: Sequence[Path] = files

    def has(self, name: str) -> bool:
        return name in self._locations

    def _stored(self, name: str) -> Tensor:
        file, key = self._locations[name]
        if file not in self._mapped:
            self._mapped[file] = safe_open(file, "pt")
        tensor = self._mapped[file].get_tensor(key)
        self._touched += tensor.nbytes
        # Mapping the files anew now and then keeps them from staying resident beside the packed weights.
        if self._touched > _MAPPED_BYTES:
            self._mapped, self._touched = {}, 0
        return tensor

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if not self.has(name):
            raise ModelError(f"the checkpoint has no tensor {name}")
        tensor = self._stored(name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ModelError(f"{name} is quantised, to {tensor.dtype}, in a way that is not supported")
        return tensor.to(self._device, dtype or self._dtype, copy=True)

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        def part(name: str) -> Tensor:
            return self._stored(f"{module}.{name}")

        try:
            weight = self._scheme.decode(part, outputs, inputs) if self._scheme else None
        except KeyError as error:
            raise ModelError(f"the checkpoint has no tensor {error.args[0]}") from error
        except (ValueError, IndexError, RuntimeError) as error:
            raise ModelError(f"{module} is not the {outputs} by {inputs} that config.json implies: {error}") from error
        return weight.to(self._device) if weight else self.read(f"{module}.weight", outputs, inputs)


class RandomWeights:
    """The same random values each time, for timing a shape without its checkpoint."""

    files: Sequence[Path] = ()

    def __init__(self, scheme: Scheme | None, device: torch.device, dtype: torch.dtype) -> None:
        self._scheme, self._device, self._dtype = scheme, device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        centre = 1.0 if name.endswith(("norm.weight", "scale", "scalar")) else 0.0
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        return tensor.uniform_(centre - 0.03, centre + 0.03, generator=self._generator).to(dtype or self._dtype)

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        scheme = self._scheme
        if not scheme or scheme.bits > 8 or ".layers." not in module:
            return self.read(f"{module}.weight", outputs, inputs)
        half, groups = 2 ** (scheme.bits - 1), inputs // math.gcd(inputs, scheme.group)
        codes = torch.empty(outputs, inputs, dtype=torch.uint8, device=self._device)
        scales, zeros = (
            codes.new_full((outputs, groups), 0.03 / half, dtype=torch.float32),
            codes.new_full((outputs, groups), half),
        )
        if scheme.method == "fp8":  # Codes up to 126 are finite and at most 448, and the top bit is the sign.
            codes.random_(0, 127, generator=self._generator)
            return Quantized(Coding.FP8, codes | (codes & 1) << 7, scales * (half / 448), zeros * 0)
        coding = Coding.INT4 if scheme.bits == 4 else Coding.INT8
        return Quantized(coding, codes.random_(1, 2 * half, generator=self._generator), scales, zeros)
