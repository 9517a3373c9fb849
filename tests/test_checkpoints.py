"""Checkpoints as they are published: quantised, multimodal, or too large."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_against_transformers import agreed, load_model
from transformers import AutoConfig, AutoModelForImageTextToText

from hotzone.kernels.quantized import Quantized
from hotzone.models.errors import ModelError
from hotzone.models.families.parsing import read_config
from hotzone.models.footprint import Footprint
from hotzone.models.loading.weights import Checkpoint
from hotzone.models.tokenizer import byte_tokenizer
from hotzone.server.engine.execution import memory
from hotzone.server.testing.oracle import Oracle
from hotzone.server.testing.tiny_models import TINY_MODELS, save_randomised, tiny_config

QUANTIZED = sorted(file.parent for file in (Path(__file__).parent / "data" / "quantized").glob("*/config.json"))
PROMPT = [token * 7 % 61 for token in range(100)]


def copied(source, folder, **changes):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("dequantised*"))
    byte_tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_bytes()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return folder


@pytest.mark.parametrize("source", QUANTIZED, ids=lambda folder: folder.name)
def test_a_quantised_format_matches_its_own_library(tmp_path, source):
    folder = copied(source, tmp_path / "quantised")
    checkpoint = Checkpoint(folder, read_config(folder).scheme, torch.device("cpu"), torch.float32)
    tensors, quantised = load_file(folder / "model.safetensors"), 0
    for name, theirs in load_file(source / "dequantised.safetensors").items():
        module = name.removesuffix(".weight")
        matrix = checkpoint.matrix(module, *theirs.shape)
        ours = matrix.values() if isinstance(matrix, Quantized) else matrix
        quantised += isinstance(matrix, Quantized)
        torch.testing.assert_close(ours, theirs.float(), rtol=2**-8 if "fp8" in source.name else 2**-10, atol=1e-7)
        own = {key for key in tensors if key.startswith(f"{module}.") and not key.endswith(".bias")}
        tensors = {key: tensor for key, tensor in tensors.items() if key not in own} | {name: ours.contiguous()}
    assert quantised >= 6

    plain = copied(source, tmp_path / "plain", quantization_config=None)
    save_file({name: tensor.float() for name, tensor in tensors.items()}, plain / "model.safetensors")
    agreed(load_model(str(folder)), Oracle(plain), PROMPT)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ's gemv layout"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "nvfp4-pack-quantized",
                "config_groups": {"all": {"weights": {"num_bits": 4, "type": "float"}}},
            },
            "nvfp4",
        ),
        (None, "is quantised, to torch.float8_e4m3fn"),
    ],
)
def test_other_quantisations_are_refused_by_name(tmp_path, settings, cause):
    source = next(folder for folder in QUANTIZED if folder.name == "fp8")
    with pytest.raises(ModelError, match=cause):
        load_model(str(copied(source, tmp_path / "model", quantization_config=settings)))


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
MULTIMODAL = {
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}),
    "gemma3": ("gemma3_text", VISION),
    "gemma4": ("gemma4_text", VISION | {"num_key_value_heads": 1}),
    "mistral3": ("ministral3", VISION),
}


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, kind):
    family, vision = MULTIMODAL[kind]
    config = AutoConfig.for_model(kind, text_config=tiny_config(family).to_dict(), vision_config=vision)
    folder = save_randomised(AutoModelForImageTextToText.from_config(config), tmp_path)
    assert any("language_model" in name for name in load_file(folder / "model.safetensors"))
    agreed(load_model(str(folder)), Oracle(folder, loader=AutoModelForImageTextToText), PROMPT)


@pytest.mark.parametrize("family", TINY_MODELS)
def test_the_footprint_is_the_checkpoints_and_int8_runs(tiny_model, family):
    folder = Path(tiny_model(family))
    stored = sum(tensor.numel() for tensor in load_file(folder / "model.safetensors").values() if tensor.dim() > 1)
    assert Footprint.of(read_config(folder)).parameters == pytest.approx(stored, rel=0.02)
    (reply,) = agreed(load_model(str(folder), quantization="int8"), Oracle(folder), PROMPT, tolerance=10)
    assert Oracle(folder).errors(PROMPT, reply.logprobs).median() < 0.2


@pytest.mark.parametrize(
    ("gib", "advice"),
    [
        (50, r"--quantization int8 \(32.\d GiB\), or a 4-bit checkpoint of it \(1\d.\d GiB\)$"),
        (8, r"a model of about 3.\d+ billion parameters, or of 11.\d billion in 4 bits$"),
    ],
)
def test_a_model_that_is_too_large_is_refused_from_its_config_alone(tmp_path, monkeypatch, gib, advice):
    AutoConfig.for_model("qwen3_5_moe_text").save_pretrained(tmp_path)
    monkeypatch.setattr(memory, "free_bytes", lambda device: gib * 2**30)
    sizes = f"34.7 billion parameters need 64.6 GiB, but cpu has {gib}.0 GiB free"
    with pytest.raises(ModelError, match=f"{sizes}. What would fit: {advice}"):
        load_model(str(tmp_path), dtype="bfloat16")
