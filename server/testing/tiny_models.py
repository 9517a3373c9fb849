"""Tiny random models of every family."""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from hotzone.models.tokenizer import byte_tokenizer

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
_SLIDING: dict[str, Any] = {
    "head_dim": 16,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_experts": 5, "moe_intermediate_size": 48}
_RECURRENT = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_GEMMA4 = _SLIDING | {
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 5.0,
}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.26,
    "logits_scaling": 4.0,
    "rms_norm_eps": 0.05,  # large enough to show if it were not scaled with the residual stream
}

TINY_MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED},
    },
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "yarn", **_STRETCHED}},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 40},
    "ministral": _SLIDING,
    "ministral3": {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.3, **_STRETCHED}},
    "qwen3_moe": _EXPERTS | {"num_experts_per_tok": 2, "norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe_text": _RECURRENT | _EXPERTS | {"num_experts_per_tok": 3, "shared_expert_intermediate_size": 40},
    "gemma3_text": _SLIDING
    | {
        "query_pre_attn_scalar": 24,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 50000.0, "factor": 8.0},
        },
    },
    # Every option of its sizes at once.
    "gemma4_text": _GEMMA4
    | _EXPERTS
    | {
        "enable_moe_block": True,
        "top_k_experts": 2,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 300,
    }
    | {"num_hidden_layers": 4, "layer_types": 2 * _SLIDING["layer_types"]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_unified_text": _GEMMA4,
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "shared_intermediate_size": 120}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
}


def tiny_config(family: str, **overrides: Any) -> PreTrainedConfig:
    return AutoConfig.for_model(family, **deepcopy(_TINY | TINY_MODELS[family] | overrides))


def save_random_model(folder: Path, family: str, shard_size: str = "1GB", **overrides: Any) -> Path:
    return save_randomised(AutoModelForCausalLM.from_config(tiny_config(family, **overrides)), folder, shard_size)


def save_randomised(model: PreTrainedModel, folder: Path, shard_size: str = "1GB") -> Path:
    """Every parameter is random: norms at one and biases at zero would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        centre = 1.0 if re.search(r"norm(_\d)?\.weight$|scale$|scalar$", name) else 0.0
        if name.endswith("A_log"):
            centre = -3.0  # so that a state outlasts a block of tokens
        if tensor.is_floating_point():
            tensor.normal_(centre, 0.3 if tensor.dim() < 2 else 1.5 / tensor.shape[-1] ** 0.5, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder
