"""The cache never changes an answer beyond rounding."""

import json
from pathlib import Path

import pytest
import torch

from hotzone.kernels.reference import Kernels
from hotzone.server.engine.loading import load
from hotzone.server.engine.request import Request, Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.oracle import TINY_MODELS, Oracle, save_random_model
from hotzone.server.gpu_check.rig import rerun_in_place
from support import SMOL, generate_together, random_tokens


@pytest.fixture(scope="module", params=[*TINY_MODELS, SMOL])
def model(request, tiny_model):
    name = SMOL if request.param == SMOL else tiny_model(request.param)
    return name, Oracle(name)


def core_for(name, kernels=None, recorder=None, **settings):
    settings = {"dtype": "float32", "device": "cpu", "kv_cache_memory": 2**26} | settings
    return load(EngineSettings(name, **settings), kernels, recorder)


def agreed(core, oracle, *prompts, tokens=4):
    sampling = Sampling(max_tokens=tokens, seed=1, logprobs=5, ignore_eos=True)
    replies = generate_together(core, [Request(prompt, sampling) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.tokens) == tokens
        assert oracle.errors(prompt, reply.logprobs).max() < 1e-3
    return replies


def test_cold_warm_forked_chunked_and_batched(model):
    name, oracle = model
    core = core_for(name, token_budget=50)
    stem = random_tokens(150)

    (cold,) = agreed(core, oracle, stem)
    assert cold.finish.reused_tokens == 0

    (again,) = agreed(core, oracle, stem)
    assert again.finish.reused_tokens == 149

    (next_turn,) = agreed(core, oracle, [*stem, *cold.tokens, 1, 2, 3])
    assert next_turn.finish.reused_tokens == 150 + 3  # the last generated token never went through the model

    forks = agreed(core, oracle, [*stem[:101], 1], [*stem[:5], 2] * 9, [*stem[:128], 3, 4], random_tokens(70, 1))
    assert [fork.finish.reused_tokens for fork in forks] == [101, 5, 128, 0]


def test_under_a_pool_that_evicts_and_preempts(model):
    name, oracle = model
    config = json.loads(Path(name, "config.json").read_text()) if name != SMOL else {}
    block_bytes = 64 * 4 * 2 * (2 * 2 * config.get("head_dim", 16) if config else 30 * 3 * 64)
    core = core_for(name, kv_cache_memory=4 * block_bytes)
    agreed(core, oracle, *(random_tokens(length, length) for length in (60, 61, 125, 58, 62)), tokens=10)
    assert core.scheduler.preemptions > 0
    assert core.keeper.pool.evictions.total() > 0
    assert core.keeper.pool.available == 4


def test_bf16_error_is_within_twice_transformers_own(model):
    name, oracle = model
    core = core_for(name, dtype="bfloat16", token_budget=64)
    prose = "It was a bright cold day, and the server had been running since the night before. "
    prompt = core.tokenizer.encode(prose * 8)[:140]
    (reply,) = generate_together(core, [Request(prompt, Sampling(max_tokens=0), score_from=1)])

    def own(distributions):
        return distributions.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]

    exact = own(oracle.distributions(prompt, 1))
    ours = torch.tensor([logprob.value for logprob in reply.prompt_logprobs]) - exact
    theirs = own(Oracle(name, torch.bfloat16).distributions(prompt, 1)) - exact
    assert ours.abs().mean() <= 2 * theirs.abs().mean()


def test_scoring_reuses_only_what_it_need_not_score(tiny_model):
    core, prompt = core_for(tiny_model(), token_budget=37), random_tokens(200)
    generate_together(core, [Request(prompt, Sampling(max_tokens=1))])
    (reply,) = generate_together(core, [Request(prompt, Sampling(max_tokens=1, logprobs=2), score_from=90)])
    assert reply.finish.reused_tokens == 89
    assert [logprob.token for logprob in reply.prompt_logprobs] == prompt[90:]
    assert Oracle(tiny_model()).errors(prompt[:90], reply.prompt_logprobs).max() < 1e-3


@pytest.mark.parametrize("kernels", [None, Kernels(torch.device("cpu"), torch.float32)], ids=["cpu", "reference"])
def test_padded_graphs_leave_other_blocks_alone(tiny_model, kernels):
    replays = []

    def recorder(step):
        replay = rerun_in_place(step)
        return lambda: replays.append(len(output := replay())) or output

    core, oracle = core_for(tiny_model("qwen3"), kernels, recorder, max_running=8), Oracle(tiny_model("qwen3"))
    prompts = [random_tokens(30 + 11 * n, n) for n in range(5)]
    agreed(core, oracle, *prompts, tokens=8)
    agreed(core, oracle, *prompts[:3], tokens=8)
    assert len(set(replays)) > 1


@pytest.mark.parametrize("rope", ["linear", "dynamic"])
def test_other_rope_scalings_from_a_sharded_checkpoint(tmp_path, rope):
    scaling = {"rope_type": rope, "rope_theta": 5000.0, "factor": 4.0}
    folder = save_random_model(tmp_path, "llama", shard_size="100KB", rope_parameters=scaling)
    assert len(list(folder.glob("*.safetensors"))) > 1
    agreed(core_for(str(folder)), Oracle(folder), random_tokens(300))
