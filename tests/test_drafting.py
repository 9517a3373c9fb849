"""Drafts, overlapped steps and shared prefixes save time and change nothing else."""

import random
from array import array
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotzone.server.cache.hashing import Scope
from hotzone.server.engine.execution.pending_step import DeviceStep
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.loading import load
from hotzone.server.engine.request import Grammar, Request, Sampling
from hotzone.server.engine.scheduling.drafting import Drafter
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.rig import rerun_in_place
from hotzone.server.testing.oracle import Oracle
from support import generate_together, random_tokens

FEW = dict.fromkeys(b"abc", 7.0)  # so that replies repeat themselves, but not for ever
STEM = [*random_tokens(300), *random.Random(0).choices(b"abc", k=60)]


ALTERNATING = Grammar("start: /(a[bc]|b[ac]|c[ab])*/", frozenset([0]))


def requests():
    settings = [
        {"temperature": 0},
        {"temperature": 0.6, "seed": 1, "top_p": 0.9},
        {"temperature": 0.6, "seed": 2, "stop": ["abca", "cccc"]},
        {"temperature": 0, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
        {"temperature": 0.4, "seed": 3},
    ]
    grammars = [None] * 4 + [ALTERNATING]
    return [
        Request([*STEM, n], Sampling(max_tokens=90 - n, logit_bias=FEW, **one), grammar=grammar)
        for n, (one, grammar) in enumerate(zip(settings, grammars, strict=True))
    ]


def load_model(model, recorder=None, **settings):
    settings = {"dtype": "float32", "max_running": 8, "kv_cache_memory": 2**22} | settings
    return load(EngineSettings(model, **settings), None, recorder)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"recorder": rerun_in_place, "overlap": True},
        {"speculation": False, "overlap": True},
        {"kv_cache_memory": 2**18},
    ],
    ids=["drafts", "graphs and overlap", "overlap", "pressure"],
)
def test_replies_are_those_of_plain_decoding(tiny_model, settings):
    plain, fast = load_model(tiny_model(), speculation=False), load_model(tiny_model(), **settings)
    expected = [(reply.tokens, reply.text) for reply in generate_together(plain, requests())]
    for count in (5, 3):  # The first three have no grammar or penalty, so they are sampled in the graph.
        assert [(reply.tokens, reply.text) for reply in generate_together(fast, requests()[:count])] == expected[:count]
    if settings.get("speculation", True):
        assert 0 < fast.core.counters.accepted_tokens < fast.core.counters.drafted_tokens
    assert all(manager.pool.available == manager.pool.size for manager in fast.core.cache.managers)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_grammars_penalties_and_drafts_are_overlapped(tiny_model, family, monkeypatch):
    plain = load_model(tiny_model(family), speculation=False)
    fast, launch, spans = load_model(tiny_model(family), rerun_in_place, overlap=True), ModelRunner.launch, []

    def noting(runner, plan):
        spans.extend(one.span for one in plan.sequences)
        return launch(runner, plan)

    monkeypatch.setattr(ModelRunner, "launch", noting)
    for request in requests()[3:]:
        (expected,) = generate_together(plain, [request])
        spans.clear()
        assert generate_together(fast, [request])[0].tokens == expected.tokens
        following = [span.follows for span in spans if span.follows]
        assert len(following) > 0.8 * len(spans) and any(follows.slack for follows in following)
    assert 0 < fast.core.counters.accepted_tokens < fast.core.counters.drafted_tokens


def test_a_drafted_end_token_leaves_a_grammar_as_it_was(tiny_model):
    grammar = Grammar("start: /(abc)+/", frozenset([0]))
    sampling = Sampling(max_tokens=40, logit_bias={0: 5.0, **FEW}, ignore_eos=True)
    prompt = list(b"abcabc\0\0abc\0\0" * 4)
    asked = [Request(prompt, replace(sampling, seed=seed), grammar=grammar) for seed in range(8)]
    plain, fast = load_model(tiny_model(), speculation=False), load_model(tiny_model(), overlap=True)
    for request in asked:
        assert generate_together(fast, [request])[0].tokens == generate_together(plain, [request])[0].tokens


@pytest.mark.parametrize("logprobs", [None, 2])
def test_a_steady_streams_steps_are_each_launched_before_the_last_is_waited_for(tiny_model, monkeypatch, logprobs):
    loaded, order = load_model(tiny_model(), speculation=False, overlap=True), []
    for owner, name in ((ModelRunner, "launch"), (DeviceStep, "wait")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, name=name, real=real: order.append(name) or real(*given))
    generate_together(loaded, [Request(STEM, Sampling(max_tokens=20, logprobs=logprobs))])
    assert order == ["launch", *["launch", "wait"] * 19, "wait"]


def test_no_rejected_token_is_left_in_the_cache(tiny_model):
    loaded = load_model(tiny_model())
    (request,) = requests()[1:2]
    (reply,) = generate_together(loaded, [request])
    prompt = [*request.prompt, *reply.tokens]
    (later,) = generate_together(loaded, [Request(prompt, Sampling(max_tokens=2, logprobs=5))])
    assert loaded.core.counters.accepted_tokens < loaded.core.counters.drafted_tokens
    assert later.finish.reused_tokens == len(prompt) - 1
    assert Oracle(tiny_model()).errors(prompt, later.logprobs).max() < 1e-3


def test_earlier_replies_are_drafted_from_within_their_scope_only(tiny_model):
    loaded, accepted = load_model(tiny_model()), []
    for scope in (Scope("a"), Scope("b"), Scope("a")):
        before = loaded.core.counters.accepted_tokens
        generate_together(loaded, [Request([1, 2], Sampling(max_tokens=60, temperature=9, seed=1), scope)])
        accepted.append(loaded.core.counters.accepted_tokens - before)
    assert max(accepted[:2]) < 5 and accepted[2] > 30


@given(st.lists(st.integers(0, 3), min_size=2, max_size=40))
def test_a_draft_continues_the_longest_match(tokens):
    def matched(end):
        return next((n for n in range(min(end, 16), 0, -1) if tokens[end - n : end] == tokens[-n:]), 0)

    length, end = max((matched(end), end) for end in range(1, len(tokens)))
    assert Drafter(array("I"), tokens).draft(0, 1) == ([tokens[end]] if length else [])


def test_drafting_stops_where_guesses_keep_failing_and_shrinks_under_load():
    noise, drafted = random.Random(0), []
    drafter = Drafter(array("I"), noise.choices(range(500), k=3000))
    for _ in range(200):
        drafted += drafter.draft(0.1, 15)
        drafter.accept(noise.randrange(500))
    assert len(drafted) < 25
    copying = Drafter(array("I"), [*range(100), *range(30)])
    assert len(copying.draft(0.1, 15)) > len(copying.draft(0.7, 15)) > len(copying.draft(1.0, 15)) == 0


def test_int8_stays_close_to_the_full_weights(tiny_model):
    (reply,) = generate_together(
        load_model(tiny_model(), quantization="int8"), [Request(STEM, Sampling(max_tokens=20, logprobs=0))]
    )
    assert 1e-4 < Oracle(tiny_model()).errors(STEM, reply.logprobs).mean() < 0.1
