"""Where a model's tensors come from: safetensors files, or a random generator."""

import json
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotzone.models.config import ModelError


class Weights(Protocol):
    identity: str
    """Differs whenever the values may."""

    def read(self, name: str, *shape: int) -> Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        index = folder / "model.safetensors.index.json"
        if index.is_file():
            files = sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
        else:
            files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise ModelError(f"{folder} has no .safetensors files")
        self._homes: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._homes |= dict.fromkeys(tensors.keys(), file)
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {file}: {error}") from error
        # Any write changes ctime, even one that puts mtime back, and hashing the weights would slow every start.
        self.identity = repr(
            [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)]
        )

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._homes:
            raise ModelError(f"the checkpoint has no tensor {name}")
        # Mapping the file anew, and copying out of it, keeps it from staying resident beside the packed weights.
        with safe_open(self._homes[name], "pt") as tensors:
            tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor.to(self._device, self._dtype, copy=True)


class RandomWeights:
    """The same random values each time, for timing a shape without its checkpoint."""

    identity = "random"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def read(self, name: str, *shape: int) -> Tensor:
        centre = 1.0 if name.endswith("norm.weight") else 0.0
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        return tensor.uniform_(centre - 0.03, centre + 0.03, generator=self._generator)
