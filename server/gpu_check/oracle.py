"""Tiny random models, and transformers' answers for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from hotzone.models.tokenizer import byte_tokenizer
from hotzone.server.engine.request import Logprob

_TINY = {
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
}
_STRETCHED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 128}

TINY_MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED},
    },
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "yarn", **_STRETCHED}},
    "qwen3": {"head_dim": 32},
}


def save_random_model(folder: Path, family: str, shard_size: str = "1GB", **overrides: Any) -> Path:
    """Every parameter is random: norms at one and biases at zero would hide mistakes."""
    config = AutoConfig.for_model(family, **(_TINY | TINY_MODELS[family] | overrides))
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        spread = 0.3 if parameter.dim() == 1 else 1.5 / parameter.shape[-1] ** 0.5
        parameter.data.normal_(1.0 if name.endswith("norm.weight") else 0.0, spread, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


class Oracle:
    def __init__(self, model: str | Path, dtype: torch.dtype = torch.float32) -> None:
        self._model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    @torch.inference_mode()
    def distributions(self, tokens: Sequence[int], start: int) -> Tensor:
        """The log-probabilities from which each of `tokens[start:]` was drawn."""
        logits = self._model(torch.tensor([list(tokens[:-1])]), logits_to_keep=len(tokens) - start).logits[0]
        return logits.float().log_softmax(dim=-1)

    def errors(self, prompt: Sequence[int], reply: Sequence[Logprob]) -> Tensor:
        """How far each reported log-probability, the alternatives' too, is from transformers'."""
        expected = self.distributions([*prompt, *(logprob.token for logprob in reply)], len(prompt))
        return torch.tensor(
            [
                abs(value - row[token].item())
                for row, logprob in zip(expected, reply, strict=True)
                for token, value in [(logprob.token, logprob.value), *logprob.alternatives]
            ]
        )
