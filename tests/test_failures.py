"""Whatever goes wrong in a step, a request ends with the right tokens or with an error."""

from itertools import count

import pytest
import torch
from fake_runner import Bench
from test_against_transformers import agreed, load_model

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.hashing import Scope
from hotzone.server.engine.execution import host_slots, pool_sizes
from hotzone.server.engine.request import EngineError, Request, RequestError, Sampling
from hotzone.server.engine.scheduling.costs import Costs
from hotzone.server.testing.driver import run_together
from hotzone.server.testing.oracle import Oracle
from support import generate_together, random_tokens

GREEDY = Sampling(max_tokens=12, temperature=0)


def greedy_tokens(loaded, prompts):
    return [reply.tokens for reply in generate_together(loaded, [Request(prompt, GREEDY) for prompt in prompts])]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma4_text"])
@pytest.mark.parametrize("failing", range(6))
def test_an_overlapped_step_that_fails_once_changes_no_token(tiny_model, family, failing):
    prompts = [random_tokens(40, seed) for seed in range(2)]
    plain, loaded = (load_model(tiny_model(family), overlap=overlap, speculation=False) for overlap in (False, True))
    forward, passes = loaded.runner.model.forward, count()

    def short_of_memory(*arguments):
        if next(passes) == failing:
            raise torch.OutOfMemoryError("out of memory")
        return forward(*arguments)

    loaded.runner.model.forward = short_of_memory
    expected = greedy_tokens(plain, prompts)
    assert greedy_tokens(loaded, prompts) == expected
    (later,) = agreed(loaded, Oracle(tiny_model(family)), [*prompts[0], *expected[0]])
    assert later.finish.reused_tokens == 40 + 11


def test_a_hybrid_conversation_returns_with_its_snapshot_still_on_the_device(tiny_model, monkeypatch):
    monkeypatch.setattr(pool_sizes, "share_out", lambda *_: {LayerKind.FULL: 6, LayerKind.RECURRENT: 30})
    monkeypatch.setattr(Costs, "prefill", lambda self, context: 1.0)
    name = tiny_model("qwen3_5_text")
    loaded, oracle = load_model(name, host_cache_memory=2**24), Oracle(name)
    (first,) = agreed(loaded, oracle, random_tokens(300))
    agreed(loaded, oracle, random_tokens(150, 1))
    (again,) = agreed(loaded, oracle, [*random_tokens(300), *first.tokens, 5])
    assert again.finish.reused_tokens == 303


@pytest.mark.parametrize("length", [64, 128, 192])
def test_a_windowed_prompt_of_whole_budgets_is_followed_by_an_overlapped_step(tiny_model, length):
    plain, loaded = (
        load_model(tiny_model("gemma3_text"), token_budget=64, overlap=overlap) for overlap in (False, True)
    )
    assert greedy_tokens(loaded, [random_tokens(length)]) == greedy_tokens(plain, [random_tokens(length)])


@pytest.mark.parametrize("fault", ["not a number", "out of memory"])
def test_a_fault_fails_its_own_request_and_leaves_nothing_in_the_cache(tiny_model, fault):
    (core, runner, _), prompt = load_model(tiny_model(), token_budget=100), random_tokens(50)
    bad, embed = [7, *random_tokens(300)], runner.model._embed

    def faulty(tokens):
        if fault == "out of memory" and 7 in tokens:
            raise torch.OutOfMemoryError(fault)
        return embed(tokens).masked_fill(tokens[:, None] == 7, torch.nan)

    runner.model._embed = faulty
    error, good = run_together(
        core, [Request(bad), Request(prompt, Sampling(max_tokens=4, logprobs=1, logit_bias={7: -100}))]
    )
    assert isinstance(error, EngineError) and fault in str(error)
    assert Oracle(tiny_model()).errors(prompt, good.logprobs).max() < 1e-3
    assert core.cache.resumable(core.cache.hashed(bad, Scope()), len(bad)) == 0


def test_host_memory_that_cannot_be_had_costs_only_a_miss(tiny_model, monkeypatch, caplog):
    def no_memory(*_):
        raise MemoryError("cannot allocate")

    loaded, oracle = load_model(tiny_model(), kv_cache_memory=6 * 2**15, host_cache_memory=2**22), Oracle(tiny_model())
    monkeypatch.setattr(host_slots, "on_huge_pages", no_memory)
    replies = [agreed(loaded, oracle, random_tokens(350, seed))[0] for seed in (0, 1, 0)]
    assert replies[-1].finish.reused_tokens == 0
    assert caplog.text.count("cannot allocate") == 1 and "step failed" not in caplog.text


def test_a_request_that_the_core_cannot_take_in_fails_alone():
    with pytest.raises(RequestError, match="seed must be"):
        Sampling(seed=10**200)
    bench = Bench(50)
    broken = bench.submit(Request([10], Sampling(max_tokens=1, stop_token_ids=[[]])))
    assert len(bench.run([1, 2, 3], generate=2).tokens) == 2
    assert isinstance(bench.errors[broken], RequestError)


def test_a_question_that_its_asker_gives_up_on_leaves_the_engine_serving(quick_engine):
    for _ in range(20):
        quick_engine.cached_tokens([1, 2, 3], Scope("unused")).cancel()
    assert quick_engine.cached_tokens([1, 2, 3], Scope("unused")).result(timeout=60) == 0
