"""transformers' continuous batching, on the shape, sampling and workload of the step `bf16/batch`."""

from collections.abc import Iterator
from importlib.util import find_spec

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from hotzone.server.gpu_check.rig import Rig
from hotzone.server.gpu_check.shapes import MODELS
from hotzone.server.gpu_check.step import Figure, Skipped
from hotzone.server.gpu_check.timing import BATCH_PROMPT, BATCH_REPLY, BATCHES, SAMPLING, random_tokens
from hotzone.server.sizes import GIB, format_size

_BLOCK_SIZE = 256
"""transformers' default."""


def generate_batch(rig: Rig, *, graphs: bool) -> Iterator[Figure]:
    """Without flash attention transformers leaves CUDA graphs off, so it is timed with them too, to be fair to it."""
    # Left to itself, transformers would download a flash attention kernel.
    attention = "flash_attention_2" if find_spec("flash_attn") and not rig.toy else "paged|sdpa"
    shape, settings = MODELS["bf16"].save(rig)
    if not rig.kept:
        with torch.device(rig.device):
            config = AutoConfig.from_pretrained(settings.model)
            rig.kept = AutoModelForCausalLM.from_config(config, dtype=rig.half, attn_implementation=attention).eval()
    model, length, tokens = rig.kept, rig.scaled(BATCH_PROMPT), rig.scaled(BATCH_REPLY)
    config = model.config
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * rig.half.itemsize
    sampling = {name: getattr(SAMPLING, name) for name in ("temperature", "top_k", "top_p")}
    generation = GenerationConfig(do_sample=True, max_new_tokens=tokens, eos_token_id=-1, **sampling)
    padding = {"use_cuda_graph": True, "q_padding_interval_size": 16, "kv_padding_interval_size": 2048}

    for size in (min(size, rig.scaled(size)) for size in BATCHES):
        # It admits no prompt into the last part of its cache, so that has some room to spare.
        blocks = (size + 1) * ((length + tokens) // _BLOCK_SIZE + 2) + 8
        rig.collect()
        needed = blocks * _BLOCK_SIZE * token_bytes + GIB
        if not rig.toy and needed > torch.cuda.mem_get_info(rig.device)[0]:
            raise Skipped(f"beside {shape}, a batch of {size} needs {format_size(needed)} of the card's memory")
        batching = ContinuousBatchingConfig(
            num_blocks=blocks, max_batch_tokens=rig.scaled(2048), **(padding if graphs else {})
        )
        runs = []
        for run in range(2):  # The manager is kept, so that the second run records no graph.
            prompts = [random_tokens(length, config.vocab_size, (run, number)) for number in range(size)]
            outputs = model.generate_batch(
                prompts, generation, batching, record_timestamps=True, progress_bar=False, persistent_manager=True
            ).values()
            if [len(output.generated_tokens) for output in outputs] != [tokens] * size:
                raise RuntimeError(f"transformers did not finish: {[output.error for output in outputs][:1]}")
            runs.append(max(one.timestamps[-1] for one in outputs) - min(one.created_time for one in outputs))
        model.destroy_cached_continuous_batching_manager()
        name = f"{shape}, {size} x ({length:,} in, {tokens} out), {attention}"
        yield Figure(name, size * tokens / min(runs), "tokens/s")
