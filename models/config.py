"""What the decoder needs to know about a model, read from its transformers config."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class ModelError(ValueError):
    """A model cannot be found, read or run. The message says why, in one line."""


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama, beyond what its config says."""

    name: str
    qkv_bias: bool = False
    qk_norm: bool = False


FAMILIES = {
    "llama": Family("Llama (with SmolLM2)"),
    "qwen2": Family("Qwen2", qkv_bias=True),
    "qwen3": Family("Qwen3", qk_norm=True),
}

# "dynamic" departs from the default only past max_position_embeddings, which is never served.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class ModelConfig:
    source: PreTrainedConfig
    family: Family
    text: str
    """As the file has it, which does not vary with the version of transformers."""

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        try:
            settings, _ = PreTrainedConfig.get_config_dict(folder)
        except OSError as error:
            raise ModelError(f"cannot read {folder / 'config.json'}: {error}") from error
        kind = settings.get("model_type")
        if kind not in FAMILIES:
            name = (settings.get("architectures") or [kind])[0]
            supported = ", ".join(family.name for family in FAMILIES.values())
            raise ModelError(f"{name} (model type {kind!r}) is not supported. Supported: {supported}")
        config = cls(
            AutoConfig.from_pretrained(folder), FAMILIES[kind], (folder / "config.json").read_text(encoding="utf-8")
        )
        config._refuse_unsupported_options()
        return config

    def _refuse_unsupported_options(self) -> None:
        source = self.source
        rope_type = source.rope_parameters["rope_type"]
        problems = {
            f"RoPE scaling {rope_type!r} (supported: {', '.join(_ROPE_TYPES)})": rope_type not in _ROPE_TYPES,
            f"the activation {source.hidden_act!r}": source.hidden_act not in ("silu", "swish"),
            "sliding-window attention": "sliding_attention" in (getattr(source, "layer_types", None) or ()),
            "quantised weights": bool(getattr(source, "quantization_config", None)),
        }
        for problem, present in problems.items():
            if present:
                raise ModelError(f"this {self.family.name} model uses {problem}, which is not supported")

    @property
    def layers(self) -> int:
        return self.source.num_hidden_layers

    @property
    def heads(self) -> int:
        return self.source.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.source.num_key_value_heads

    @property
    def head_size(self) -> int:
        return getattr(self.source, "head_dim", None) or self.source.hidden_size // self.heads

    @property
    def vocabulary(self) -> int:
        return self.source.vocab_size

    @property
    def context(self) -> int:
        rope = self.source.rope_parameters
        # Qwen's model cards turn YaRN on without raising max_position_embeddings.
        stretched = (
            rope["original_max_position_embeddings"] * (rope["factor"] or 1) if rope["rope_type"] == "yarn" else 0
        )
        return max(self.source.max_position_embeddings, int(stretched))

    def rotations(self) -> Tensor:
        """For each position, RoPE's cosines and then its sines."""
        rope = self.source.rope_parameters
        if rope["rope_type"] == "default":
            frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, self.head_size, 2) / self.head_size), 1.0
        else:
            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.source)
        angles = torch.outer(torch.arange(self.context).float(), frequencies)
        return torch.cat((angles.cos(), angles.sin()), dim=1) * gain
