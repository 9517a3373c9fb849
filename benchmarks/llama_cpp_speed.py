"""Times llama.cpp with Q8_0 weights. It runs in llama-cpp-python's own environment: MODEL_FOLDER SCRATCH CONTEXT."""

import json
import os
import random
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
from safetensors.numpy import load_file

TOKENS = 64


def convert(folder: Path, file: Path) -> None:
    """Only as far as timing needs: heads keep transformers' order, so the text would be wrong."""
    config, writer = json.loads((folder / "config.json").read_bytes()), gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, tensor in load_file(folder / "model.safetensors").items():
        values, target = tensor.astype("float32"), names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(target, *((gguf.quantize(values, q8), None, q8) if values.ndim == 2 else (values,)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def speeds(file: Path, context: int, flash: bool) -> tuple[float, float]:
    threads = len(os.sched_getaffinity(0))
    options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash, "verbose": False}
    model = llama_cpp.Llama(str(file), n_ctx=context + 2 * TOKENS, **options)
    started = time.perf_counter()
    model.eval(random.choices(range(100, 250), k=context))
    prefilled = time.perf_counter()
    for _ in range(TOKENS):
        model.eval([100])
    return context / (prefilled - started), TOKENS / (time.perf_counter() - prefilled)


converted = Path(sys.argv[2], "q8_0.gguf")
if not converted.exists():
    convert(Path(sys.argv[1]), converted)
# The better of its two attention modes, for each figure.
print(
    json.dumps(
        list(map(max, zip(*(speeds(converted, int(sys.argv[3]), flash) for flash in (False, True)), strict=True)))
    )
)
