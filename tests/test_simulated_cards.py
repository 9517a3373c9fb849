"""Real sizes on simulated cards of 8, 12, 24 and 80 GB: the start, the cost of a step, and `make gpu-check`."""

import gc
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from simulated_cuda import CARDS, simulate
from simulated_cuda.cards import GIB
from simulated_cuda.workload import DIGITS, agent_scenes, play, real_sized, sampled, started, text
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from hotzone.kernels.gpu.choice import Chooser
from hotzone.kernels.reference import Kernels, delta
from hotzone.models import decoder
from hotzone.models.families.parsing import read_config
from hotzone.models.footprint import INT8, Footprint
from hotzone.models.loading.builder import Builder
from hotzone.models.loading.weights import RandomWeights
from hotzone.server.engine import loading
from hotzone.server.engine.execution import runner
from hotzone.server.engine.request import MAX_LOGPROBS, Request, Sampling
from hotzone.server.gpu_check import catalogue, correctness, peer, timing
from hotzone.server.gpu_check.report import Report
from hotzone.server.gpu_check.supervisor import run_here

_LARGE_BLOCKS = {"num_hidden_layers": 2, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 32}
"""With these the toy shape, which starts quickly, fills a card with few blocks."""


@pytest.fixture(scope="module", autouse=True)
def repeated_host_work_skipped():
    """Every start would spell out the same vocabulary again, and count the same weights."""

    def once_for_each_config(function):
        known = {}

        def call(*arguments):
            if (key := arguments[-1].text) not in known:
                known[key] = function(*arguments)
            return known[key]

        return call

    with pytest.MonkeyPatch.context() as patch:
        for kind in Footprint, loading._Vocabulary:
            patch.setattr(kind, "of", once_for_each_config(kind.of))
        yield


@pytest.fixture
def repeated_layers_skipped(monkeypatch):
    """They keep their weights and their part of the pools. To run them would only repeat the first of their kind."""
    sublayers_of = decoder._sublayers_of

    def unless_repeated(build, number):
        sublayers = list(sublayers_of(build, number))
        kinds = [replace(layer, cache_index=0) for layer in build.config.layers]
        is_run = kinds[number] not in kinds[:number] or kinds[number] not in kinds[number + 1 :]
        return sublayers if is_run else [lambda stream, held=sublayers: None]

    monkeypatch.setattr(decoder, "_sublayers_of", unless_repeated)


def serve_the_heaviest_requests(device, loaded):
    """The simulation fails if they run out of memory, or need a kernel that the start has not compiled."""
    core, limits = loaded.core, loaded.core.settings.limits
    assert len(dict(agent_scenes(device, core, 3000))) == 6
    costly = {"logprobs": MAX_LOGPROBS, "top_k": 0, "repetition_penalty": 1.1}
    streams = [sampled(text(40, seed), 12, **costly) for seed in range(limits.sequences - 1)]
    play(device, core, *streams, sampled(text(2 * limits.tokens, 0), 2, DIGITS, **costly))
    play(device, core, Request(text(limits.tokens, 1), Sampling(max_tokens=1, logprobs=MAX_LOGPROBS), score_from=1))
    longest = play(device, core, sampled(text(loaded.ready.context - 3, 2), 2))
    assert longest.outputs[0].tokens == [0, 0]


def test_a_12_gb_card_keeps_at_most_1_gib_for_neither_weights_nor_pool(tmp_path):
    with simulate(CARDS[12], values=False) as device:
        loaded = started(real_sized(tmp_path, "Qwen3-4B"))
        serve_the_heaviest_requests(device, loaded)
    model, pools = loaded.runner.model, loaded.runner.pools.values()
    weights = Footprint.of(model.config).size(model.kernels.dtype, None)
    assert 0 < CARDS[12].memory - weights - sum(pool.nbytes for pool in pools) <= GIB


@pytest.mark.parametrize(
    ("card", "shape"),
    [
        (8, "Qwen3.5-0.8B"),
        (12, "Gemma-4-E2B"),
        (24, "Qwen3-30B-A3B, a quarter of its layers"),
        (80, "Qwen3-8B"),
    ],
)
def test_a_second_start_tries_no_kernel_and_still_compiles_all(card, shape, tmp_path, repeated_layers_skipped):
    settings = real_sized(tmp_path, shape)
    for is_second in False, True:
        counted = patch.object(Chooser, "_try", autospec=True, side_effect=Chooser._try)
        with simulate(CARDS[card], values=False, cache_home=tmp_path) as device, counted as trial:
            loaded = started(settings)
            if is_second:
                serve_the_heaviest_requests(device, loaded)
            assert trial.called != is_second
            trial.reset_mock()  # Its record of calls holds tensors of the simulated card.


@pytest.fixture
def small_card(tmp_path_factory):
    """One of 12 GB, whose choices of kernels last from test to test."""
    return simulate(CARDS[12], values=False, cache_home=tmp_path_factory.getbasetemp() / "choices")


def test_a_large_block_left_over_from_loading_does_not_hide_what_graphs_need(small_card, tmp_path, monkeypatch):
    """Quantising leaves such blocks, and one that holds a weight as well cannot be given back."""
    held = []

    def leave_a_block():
        torch.cuda.empty_cache()
        torch.empty(GIB, dtype=torch.uint8, device="cuda")
        held.append(torch.empty(GIB // 16, dtype=torch.uint8, device="cuda"))

    monkeypatch.setattr(loading, "return_freed_memory", leave_a_block)
    monkeypatch.setattr(runner, "graph_layouts", lambda *given, every=runner.graph_layouts: every(*given)[-2:])
    settings = real_sized(tmp_path, "toy", intermediate_size=2**15, **_LARGE_BLOCKS)
    with small_card as device:
        core = started(replace(settings, host_cache_memory=0)).core
        play(device, core, sampled(text(2048, 0), 1))


def test_many_requests_part_from_one_block_in_one_step(small_card, tmp_path):
    """Each needs a copy of the block, and together those are larger than all that is kept back for steps."""
    sizes = _LARGE_BLOCKS | {"num_hidden_layers": 8}
    settings = replace(real_sized(tmp_path, "toy", **sizes), graphs=False, token_budget=64, host_cache_memory=0)
    with small_card as device:
        core = started(settings).core
        play(device, core, sampled(text(40, 0), 1))
        (step,) = play(device, core, *(sampled([*text(30, 0), token, 0], 1) for token in range(32))).steps
    assert len(step.plan.transfers.copies) == 32


def test_a_step_may_be_longer_than_the_context(small_card, tmp_path):
    settings = real_sized(tmp_path, "toy", max_position_embeddings=4096, intermediate_size=2**15, **_LARGE_BLOCKS)
    with small_card as device:
        core = started(replace(settings, graphs=False, token_budget=8000, host_cache_memory=0)).core
        (step,) = play(device, core, *(sampled(text(4000, seed), 1) for seed in range(2))).steps
    assert len(step.plan.sequences) == 2


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"token_budget": 10**6}, "lower --max-num-batched-tokens"),
        ({"max_model_len": 2**18}, "lower --max-model-len, or lower --max-num-batched-tokens"),
    ],
)
def test_a_start_without_room_names_a_flag_that_helps(flags, advice, small_card, tmp_path):
    settings = real_sized(tmp_path, "toy", max_position_embeddings=2**18, **_LARGE_BLOCKS | {"num_hidden_layers": 4})
    with small_card, pytest.raises(ValueError, match=f": {advice}"):
        started(replace(settings, **flags))


@pytest.mark.parametrize("streams", [1, 5])
def test_a_decode_step_is_one_graph_and_at_most_4_other_operations(streams, tmp_path, repeated_layers_skipped):
    with simulate(CARDS[24], values=False) as device:
        core = started(real_sized(tmp_path, "Qwen3-8B")).core
        for speculates, grammar in (False, None), (False, DIGITS), (True, None), (True, DIGITS):
            core.settings, before = replace(core.settings, speculation=speculates), core.counters.accepted_tokens
            scope = 10 * (2 * speculates + bool(grammar))
            requests = [sampled(text(8, scope + number), 100, grammar) for number in range(streams)]
            steps = play(device, core, *requests).steps
            # The first steps take the prompts, and a step is not overlapped if the one before may end a reply.
            decoding = [step for step in steps[1:-2] if len(step.plan.sequences) == streams][1:]
            assert len(decoding) >= 4
            assert (core.counters.accepted_tokens > before) == speculates
            for step in decoding:
                assert step.overlapped and step.operations.count("graph") == 1 and len(step.operations) <= 5, step


def test_a_warm_turn_and_a_mixed_step_run_in_a_graph(tmp_path, repeated_layers_skipped):
    with simulate(CARDS[24], values=False) as device:
        core, history = started(real_sized(tmp_path, "Qwen3-8B")).core, text(20000, 0)
        play(device, core, sampled(history, 1))
        (warm,) = play(device, core, sampled(history + text(300, 1), 1)).steps
        steps = play(device, core, sampled(text(9, 2), 100), sampled(text(6000, 3), 1)).steps
    # The first step holds no stream up, so it is as long as a step may be.
    mixed = [step for step in steps[1:] if len({one.span.is_decode for one in step.plan.sequences}) == 2]
    assert len(mixed) >= 2
    assert all(step.operations.count("graph") == 1 and len(step.operations) <= 8 for step in [warm, *mixed])


@pytest.fixture
def brief_gpu_check(monkeypatch, repeated_layers_skipped):
    """Models, pools and the timings' prompts keep their sizes. Replies are short, and graphs and runs are few."""

    def few_layouts(*arguments, all_layouts=runner.graph_layouts):
        layouts = all_layouts(*arguments)
        return [layouts[0], [layout for layout in layouts if layout.follows][-1], layouts[-1]]

    def with_short_replies(core, requests, generate=correctness.generate_together):
        cut = [replace(one.sampling, max_tokens=min(one.sampling.max_tokens, 3)) for one in requests]
        return generate(core, [replace(one, sampling=own) for one, own in zip(requests, cut, strict=True)])

    def first_layer_alone(layer, hidden, *arguments, forward=Qwen3DecoderLayer.forward, **options):
        is_skipped = layer.self_attn.layer_idx and "cu_seq_lens_q" in options  # Another pass measures every layer.
        return hidden if is_skipped else forward(layer, hidden, *arguments, **options)

    for module, name, value in (
        (Qwen3DecoderLayer, "forward", first_layer_alone),
        (runner, "graph_layouts", few_layouts),
        (correctness, "generate_together", with_short_replies),
        (correctness, "random_tokens", lambda length, *rest: timing.random_tokens(min(length, 300), *rest)),
        (delta, "_step", lambda row, rule, state: row[: rule.shape.values]),  # The reference has one for each token.
        (catalogue, "_BATCHES", {"a prompt beside streams": [(0, 20), (70, 3), (9, 1)]}),
        (timing, "_RUNS", 1),
        (timing, "_REPLY", 3),
        (timing, "BATCH_REPLY", 2),
        (peer, "BATCH_REPLY", 2),
    ):
        monkeypatch.setattr(module, name, value)
    gc.freeze()  # gpu-check collects garbage after each step, which need not look through all that is imported.
    yield
    gc.unfreeze()


@pytest.mark.parametrize("card", CARDS)
def test_gpu_check_runs_to_its_end(card, tmp_path, brief_gpu_check):
    """The timings fill the card, so each card runs them all. The checks are the same size on any, and are dealt out."""
    steps, turn = catalogue.all_steps(), list(CARDS).index(card)
    checks = sorted((step for step in steps if not step.is_timing), key=lambda step: step.kind)
    steps = [step for step in steps if step.is_timing or step in checks[turn :: len(CARDS)]]
    with simulate(CARDS[card], values=False):
        run_here(steps, report := Report(tmp_path / "report.json", steps, time.monotonic()))
    assert not {name: step["traceback"] for name, step in report.steps.items() if step.get("traceback")}
    skipped = {name for name, step in report.steps.items() if step["status"] == "skipped"}
    assert not skipped if card == 80 else "bf16/decode-128k" in skipped and "bf16/decode-1k" not in skipped


@pytest.mark.parametrize("shape", ["Qwen3-4B", "Qwen3-8B"], ids=["tied", "untied"])
def test_the_footprint_of_int8_weights_is_what_they_take(shape, tmp_path):
    config = read_config(Path(real_sized(tmp_path, shape, num_hidden_layers=1).model))
    with simulate(CARDS[24], values=False) as device, torch.inference_mode():
        kernels = Kernels(torch.device("cuda", 0), torch.bfloat16)
        model = decoder.Decoder(Builder(config, RandomWeights(None, kernels.device, kernels.dtype), kernels, True))
        device.take_back()
        assert device.memory.allocated == pytest.approx(Footprint.of(model.config).size(kernels.dtype, INT8), rel=0.06)
