"""The cache never changes an answer beyond rounding."""

import pytest
import torch
from steering import Steering
from transformers import AutoTokenizer

from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import LayerKind
from hotzone.models.loading.hub import locate
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.execution import pool_sizes
from hotzone.server.engine.loading import load
from hotzone.server.engine.request import Request, Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.rig import rerun_in_place
from hotzone.server.testing.oracle import Oracle
from hotzone.server.testing.tiny_models import TINY_MODELS, save_random_model
from support import SMOL, generate, generate_together, random_tokens


@pytest.fixture(scope="module", params=[*TINY_MODELS, SMOL])
def model(request, tiny_model):
    name = SMOL if request.param == SMOL else tiny_model(request.param)
    return name, Oracle(name)


def load_model(name, kernels=None, recorder=None, **settings):
    settings = {"dtype": "float32", "device": "cpu", "kv_cache_memory": 2**26} | settings
    return load(EngineSettings(name, **settings), kernels, recorder)


def agreed(loaded, oracle, *prompts, tokens=4, tolerance=1e-3):
    sampling = Sampling(max_tokens=tokens, seed=1, logprobs=5, ignore_eos=True)
    replies = generate_together(loaded, [Request(prompt, sampling) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.tokens) == tokens
        assert oracle.errors(prompt, reply.logprobs).max() < tolerance
    return replies


def test_cold_warm_forked_chunked_and_batched(model):
    name, oracle = model
    loaded = load_model(name, token_budget=50)
    stem = random_tokens(150)

    (cold,) = agreed(loaded, oracle, stem)
    assert cold.finish.reused_tokens == 0

    (again,) = agreed(loaded, oracle, stem)
    assert again.finish.reused_tokens == 149

    (next_turn,) = agreed(loaded, oracle, [*stem, *cold.tokens, 1, 2, 3])
    assert next_turn.finish.reused_tokens == 150 + 3  # the last generated token never went through the model

    def forks(last):
        prompts = [*stem[:5], last] * 9, [*stem[:101], last], [*stem[:128], last, 4], random_tokens(70, last)
        return [fork.finish.reused_tokens for fork in agreed(loaded, oracle, *prompts)]

    # A recurrent state is kept at a fork only once that has been seen.
    assert forks(1) == ([0, 5, 101, 0] if LayerKind.RECURRENT in loaded.runner.pools else [5, 101, 128, 0])
    assert forks(2) == [5, 101, 128, 0]


@pytest.mark.parametrize("overlap", [False, True])
def test_under_pools_that_evict_and_preempt(model, monkeypatch, overlap):
    name, oracle = model
    units = {LayerKind.FULL: 6, LayerKind.WINDOW: 4, LayerKind.RECURRENT: 13}
    monkeypatch.setattr(pool_sizes, "share_out", lambda size, states, *_: {kind: units[kind] for kind in states})
    loaded = load_model(name, token_budget=64, overlap=overlap)
    agreed(loaded, oracle, *(random_tokens(length, length) for length in (60, 61, 125, 58, 190, 62)), tokens=10)
    pools = [manager.pool for manager in loaded.core.cache.managers]
    assert loaded.core.scheduler.preemptions > 0
    assert all(pool.evictions.total() > 0 and pool.available == pool.size for pool in pools)


@pytest.mark.parametrize("family", TINY_MODELS)
def test_drafts_that_are_accepted_in_part_and_the_turn_after_them(tiny_model, family):
    loaded, oracle, motif = load_model(tiny_model(family)), Oracle(tiny_model(family)), random_tokens(30)
    prompt, script = [*random_tokens(130, 1), *motif], [*motif[:20], 1, *motif[3:9], 2, *motif[:14]]
    with Steering(loaded, lambda _: script):
        request = Request(prompt, Sampling(max_tokens=60, logprobs=5, stop_token_ids=[2]))
        (reply,) = generate_together(loaded, [request])
    assert oracle.errors(prompt, reply.logprobs).max() < 1e-3
    assert loaded.core.counters.drafted_tokens > loaded.core.counters.accepted_tokens > 10
    (next_turn,) = agreed(loaded, oracle, [*prompt, *reply.tokens, 5])
    assert next_turn.finish.reused_tokens == len(prompt) + len(reply.tokens) - 1


@pytest.mark.parametrize("family", TINY_MODELS)
def test_restored_from_disk_after_a_restart(tiny_model, tmp_path, family):
    oracle, prompt, reused = Oracle(tiny_model(family)), random_tokens(300), []
    for _ in range(2):
        settings = EngineSettings(tiny_model(family), "cpu", "float32", kv_cache_memory=2**22, cache_dir=tmp_path)
        with Engine(settings) as engine:
            reply = generate(engine, prompt, max_tokens=5, logprobs=5, seed=0)
        assert oracle.errors(prompt, reply.logprobs).max() < 1e-3
        prompt, reused = [*prompt, *reply.tokens, 1], [*reused, reply.finish.reused_tokens]
    assert reused == [0, 304]


def test_bf16_error_is_within_twice_transformers_own(model):
    name, oracle = model
    loaded = load_model(name, dtype="bfloat16", token_budget=64)
    prose = "It was a bright cold day, and the server had been running since the night before. "
    prompt = AutoTokenizer.from_pretrained(locate(name, weights=False)).encode(prose * 8)[:140]
    (reply,) = generate_together(loaded, [Request(prompt, Sampling(max_tokens=0), score_from=1)])

    def own(distributions):
        return distributions.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]

    exact = own(oracle.distributions(prompt, 1))
    ours = torch.tensor([logprob.value for logprob in reply.prompt_logprobs]) - exact
    theirs = own(Oracle(name, torch.bfloat16).distributions(prompt, 1)) - exact
    assert ours.abs().mean() <= 2 * theirs.abs().mean()


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_scoring_reuses_only_what_it_need_not_score(tiny_model, family):
    loaded, prompt = load_model(tiny_model(family), token_budget=37), random_tokens(200)
    generate_together(loaded, [Request(prompt, Sampling(max_tokens=1))])
    (reply,) = generate_together(loaded, [Request(prompt, Sampling(max_tokens=1, logprobs=2), score_from=90)])
    assert reply.finish.reused_tokens == 89
    assert [logprob.token for logprob in reply.prompt_logprobs] == prompt[90:]
    assert Oracle(tiny_model(family)).errors(prompt[:90], reply.prompt_logprobs).max() < 1e-3


@pytest.mark.parametrize("kernels", [None, Kernels(torch.device("cpu"), torch.float32)], ids=["cpu", "reference"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text", "gemma4_text"])
def test_padded_graphs_leave_other_blocks_alone(tiny_model, kernels, family):
    replays = []

    def recorder(step):
        replay = rerun_in_place(step)
        return lambda: replays.append(len(output := replay())) or output

    loaded, oracle = load_model(tiny_model(family), kernels, recorder, max_running=8), Oracle(tiny_model(family))
    prompts = [random_tokens(30 + 11 * n, n) for n in range(5)]
    agreed(loaded, oracle, *prompts, tokens=8)
    agreed(loaded, oracle, *prompts[:3], tokens=8)
    assert len(set(replays)) > 1


@pytest.mark.parametrize("rope", ["linear", "dynamic"])
def test_other_rope_scalings_from_a_sharded_checkpoint(tmp_path, rope):
    scaling = {"rope_type": rope, "rope_theta": 5000.0, "factor": 4.0}
    folder = save_random_model(tmp_path, "llama", shard_size="100KB", rope_parameters=scaling)
    assert len(list(folder.glob("*.safetensors"))) > 1
    agreed(load_model(str(folder)), Oracle(folder), random_tokens(300))
