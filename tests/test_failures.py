"""Whatever goes wrong in a step, a request ends with the right tokens or with an error."""

from itertools import count

import pytest
import torch
from test_against_transformers import agreed, core_for

from hotzone.kernels.spans import LayerKind
from hotzone.server.engine.execution import pool_sizes
from hotzone.server.engine.request import Request, Sampling
from hotzone.server.engine.scheduling.costs import Costs
from hotzone.server.testing.oracle import Oracle
from support import generate_together, random_tokens

GREEDY = Sampling(max_tokens=12, temperature=0)


def greedy_tokens(core, prompts):
    return [reply.tokens for reply in generate_together(core, [Request(prompt, GREEDY) for prompt in prompts])]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma4_text"])
@pytest.mark.parametrize("failing", range(6))
def test_an_overlapped_step_that_fails_once_changes_no_token(tiny_model, family, failing):
    prompts = [random_tokens(40, seed) for seed in range(2)]
    plain, core = (core_for(tiny_model(family), overlap=overlap, speculation=False) for overlap in (False, True))
    forward, passes = core.runner.model.forward, count()

    def short_of_memory(*arguments):
        if next(passes) == failing:
            raise torch.OutOfMemoryError("out of memory")
        return forward(*arguments)

    core.runner.model.forward = short_of_memory
    expected = greedy_tokens(plain, prompts)
    assert greedy_tokens(core, prompts) == expected
    (later,) = agreed(core, Oracle(tiny_model(family)), [*prompts[0], *expected[0]])
    assert later.finish.reused_tokens == 40 + 11


def test_a_hybrid_conversation_returns_with_its_snapshot_still_on_the_device(tiny_model, monkeypatch):
    monkeypatch.setattr(pool_sizes, "share_out", lambda *_: {LayerKind.FULL: 6, LayerKind.RECURRENT: 30})
    monkeypatch.setattr(Costs, "prefill", lambda self, context: 1.0)
    name = tiny_model("qwen3_5_text")
    core, oracle = core_for(name, host_cache_memory=2**24), Oracle(name)
    (first,) = agreed(core, oracle, random_tokens(300))
    agreed(core, oracle, random_tokens(150, 1))
    (again,) = agreed(core, oracle, [*random_tokens(300), *first.tokens, 5])
    assert again.finish.reused_tokens == 303


@pytest.mark.parametrize("length", [64, 128, 192])
def test_a_windowed_prompt_of_whole_budgets_is_followed_by_an_overlapped_step(tiny_model, length):
    plain, core = (core_for(tiny_model("gemma3_text"), token_budget=64, overlap=overlap) for overlap in (False, True))
    assert greedy_tokens(core, [random_tokens(length)]) == greedy_tokens(plain, [random_tokens(length)])
