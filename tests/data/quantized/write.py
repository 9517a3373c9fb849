"""How these checkpoints were made: each by its format's own library, beside what that library dequantises it to.

The libraries disagree with one another's and our pins, so this runs in an environment of its own:

    pip install llmcompressor gptqmodel && pip install --no-deps autoawq && python write.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def original(family="qwen2", **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, vocab_size=64, num_hidden_layers=1, max_position_embeddings=256, **SIZES, **options
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(name.endswith("norm.weight")), 0.15)
    return model


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def keep(name, folder, dequantised):
    (HERE / name).mkdir(exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(Path(folder, file), HERE / name)
    weights = {f"{module}.weight": weight.half().contiguous() for module, weight in dequantised.items()}
    save_file(weights, HERE / name / "dequantised.safetensors")


def replace_modules(folder, parts, settings):
    tensors = load_file(folder / "model.safetensors")
    for module, own in parts.items():
        del tensors[f"{module}.weight"]
        tensors |= {f"{module}.{name}": tensor.contiguous() for name, tensor in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}, indent=1))


def compressed_tensors(folder, name, weights, model):
    from compressed_tensors.compressors import ModelCompressor
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model.save_pretrained(folder / "original")
    model = AutoModelForCausalLM.from_pretrained(folder / "original")
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", "re:.*mlp.gate$", "re:.*v_proj$"])
    oneshot(model=model, recipe=recipe, processor=tokenizer())
    model.save_pretrained(folder, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    keep(name, folder, {module: layer.weight.data for module, layer in linears(model).items()})


def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def gptq(folder, name, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    original().save_pretrained(folder / "original")
    tokenizer().save_pretrained(folder / "original")
    model = GPTQModel.load(str(folder / "original"), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    samples = [{"input_ids": row, "attention_mask": [1] * 64} for row in torch.randint(3, 64, (8, 64)).tolist()]
    model.quantize(samples, backend=BACKEND.GPTQ_TORCH)
    model.save(str(folder / "out"))
    loaded = GPTQModel.load(str(folder / "out"), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16).model
    keep(name, folder / "out", {module: layer.dequantize_weight().T for module, layer in linears(loaded).items()})


def awq(folder, name):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, quantizer, parts = original(), AwqQuantizer.__new__(AwqQuantizer), {}
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, 32, True
    model.save_pretrained(folder)
    for module, layer in linears(model).items():
        layer.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        parts[module] = {"qweight": packed.qweight, "qzeros": packed.qzeros, "scales": packed.scales}
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    replace_modules(folder, parts, settings)
    keep(name, folder, {module: dequantize_gemm(*own.values(), 4, 32).T for module, own in parts.items()})


def fp8(folder, name):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model, settings, parts, dequantised = original(), FineGrainedFP8Config(weight_block_size=(16, 32)), {}, {}
    quantizer = SimpleNamespace(quantization_config=settings)
    model.save_pretrained(folder)
    for module, layer in linears(model).items():
        written = Fp8Quantize(quantizer).convert({f"{module}.weight": [layer.weight.data]})
        parts[module] = own = {key.removeprefix(f"{module}."): tensor for key, tensor in written.items()}
        inputs = {"weight": [own["weight"]], "weight_scale_inv": [own["weight_scale_inv"]]}
        (dequantised[module],) = Fp8Dequantize(quantizer).convert(inputs, full_layer_name=f"{module}.weight").values()
    replace_modules(folder, parts, settings.to_dict())
    keep(name, folder, dequantised)


GROUPED = {"strategy": "group", "group_size": 32}
COMPRESSED = {
    "ct-int4": {"num_bits": 4, **GROUPED},
    "ct-int4-asymmetric": {"num_bits": 4, "symmetric": False, **GROUPED},
    "ct-int8": {"num_bits": 8, "strategy": "channel"},
    "ct-fp8-tensor": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    "ct-fp8-block": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [64, 64]},
}
GPTQ = {
    "gptq-int4": {"bits": 4, "group_size": 32, "desc_act": False},
    "gptq-int4-reordered": {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, "act_group_aware": False},
    "gptq-int8": {"bits": 8, "group_size": -1, "desc_act": False, "act_group_aware": False},
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fp8(Path(scratch, "fp8"), "fp8")
        awq(Path(scratch, "awq"), "awq")
        for name, weights in COMPRESSED.items():
            compressed_tensors(Path(scratch, name), name, weights, original())
        compressed_tensors(
            Path(scratch, "moe"), "ct-int4-experts", COMPRESSED["ct-int4"], original("qwen3_moe", **EXPERTS)
        )
        for name, settings in GPTQ.items():
            gptq(Path(scratch, name), name, **settings)
