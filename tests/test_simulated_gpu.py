"""The whole engine on a simulated card with real values, and mistakes that the simulation has to catch."""

from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from simulated_cuda import CARDS, TOY_CARD, Fault, simulate
from simulated_cuda.workload import agent_scenes, play, push_off_the_device, real_sized, sampled, started, text, tiny

from hotzone.kernels.gpu import GpuKernels
from hotzone.kernels.reference import Kernels
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.execution import budgets, graphs, pending_step, runner
from hotzone.server.engine.execution.copy_stream import CopyStream
from hotzone.server.engine.loading import load
from hotzone.server.testing.driver import generate_together
from hotzone.server.testing.oracle import Oracle
from support import joined

LIMIT = 1e-4
"""Of a log-probability's distance from transformers'."""


@pytest.fixture(autouse=True)
def few_graphs(monkeypatch):
    """The interpreter runs each graph once at the start. A step of more than 32 tokens now has none."""
    monkeypatch.setattr(graphs, "_MIXED_TOKENS", (32,))
    monkeypatch.setattr(budgets, "_FEWEST_DRAWS", 8)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return replace(tiny(tmp_path_factory.mktemp("one_layer"), "qwen3", num_hidden_layers=1), token_budget=32)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """Its starts share their choices of kernels, so that the interpreter tries each kernel only once."""
    return partial(simulate, TOY_CARD, values=True, cache_home=tmp_path_factory.mktemp("cache_home"))


def largest_error(settings, requests, outputs):
    oracle, pairs = Oracle(settings.model), zip(requests, outputs, strict=True)
    return torch.cat([oracle.errors(request.prompt, output.logprobs) for request, output in pairs]).max().item()


# Between them, these families have full attention, windows, recurrent layers, dense networks and experts.
@pytest.mark.parametrize(("family", "side_streams_first"), [("gemma3_text", True), ("qwen3_5_moe_text", False)])
def test_an_agents_requests_agree_with_transformers(family, side_streams_first, machine, tmp_path):
    settings = tiny(tmp_path, family)
    with machine(side_streams_first=side_streams_first) as device:
        core = started(settings).core
        scenes = dict(agent_scenes(device, core, 70, logprobs=3))
    requests = [request for scene in scenes.values() for request in scene.requests]
    outputs = [output for scene in scenes.values() for output in scene.outputs]
    assert largest_error(settings, requests, outputs) < LIMIT

    # Which tokens are drawn, under masks and penalties, is held against the reference in plain steps.
    plain = load(replace(settings, device="cpu", speculation=False), Kernels(torch.device("cpu"), torch.float32)).core
    assert [output.tokens for output in outputs] == [output.tokens for output in generate_together(plain, requests)]

    # Each scene has taken the path that it is named for.
    assert not [verdicts for verdicts in core.runner.model.kernels.chooser.verdicts.values() if passed_over(verdicts)]
    assert {"graph" in step.operations for step in scenes["plain"].steps} == {True, False}
    assert all(any(step.overlapped for step in scenes[name].steps) for name in ("plain", "grammar", "drafts"))
    assert 0 < core.counters.accepted_tokens < core.counters.drafted_tokens
    assert any(len({one.span.is_decode for one in step.plan.sequences}) == 2 for step in scenes["mixed"].steps)
    assert all(scenes[name].outputs[0].finish.reused_tokens >= 64 for name in ("warm turn", "host tier"))
    assert any(step.plan.transfers.loads for step in scenes["host tier"].steps)


def passed_over(verdicts):
    return any(isinstance(verdict, str) for verdict in verdicts.values())


def test_an_engine_serves_from_its_own_thread_and_from_the_disk(one_layer, machine, tmp_path):
    settings, request = replace(one_layer, cache_dir=tmp_path / "cache"), sampled(text(70, 0), 3, logprobs=3)
    replies = []
    for _ in range(2):
        with machine(), Engine(settings) as engine:
            replies.append(joined(engine.generate(request)))
    assert [reply.finish.reused_tokens >= 64 for reply in replies] == [False, True]
    assert largest_error(settings, [request] * 2, replies) < LIMIT


def leave_an_index_on_the_host(patch):
    patch.setattr(pending_step, "upload", lambda data, device: torch.tensor(data))


def upload_with_a_wait(patch):
    patch.setattr(runner, "upload_into", lambda target, data: target.copy_(torch.from_numpy(data)))


def leave_the_sampler_cold(patch):
    """At a start whose kernels are known to be right, no trial compiles them either."""
    patch.setattr(GpuKernels, "_check", lambda kernels, *trial: kernels._fused)
    patch.setattr(runner.ModelRunner, "try_draws", lambda runner, logits: None)


def reserve_half_of_what_steps_need(patch):
    working_bytes = budgets._working_bytes
    patch.setattr(budgets, "_working_bytes", lambda *args, **kwargs: working_bytes(*args, **kwargs) // 2)


def read_a_download_at_once(patch):
    patch.setattr(pending_step, "download", lambda tensor: tensor.to("cpu", non_blocking=True).tolist)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (leave_an_index_on_the_host, "has tensors on the host and on the device, at server/engine/execution/pending"),
        (upload_with_a_wait, "a blocking copy must not wait while a step is launched"),
        (leave_the_sampler_cold, "sample, .* must not compile after the warm-up, at kernels/gpu/"),
        (reserve_half_of_what_steps_need, "must not run out of memory after the warm-up"),
        (read_a_download_at_once, "a download is read before the host has waited for it"),
    ],
)
def test_a_planted_mistake_is_a_fault(plant, message, monkeypatch, tmp_path):
    settings = replace(real_sized(tmp_path, "Qwen3-8B", num_hidden_layers=1), host_cache_memory=0)
    plant(monkeypatch)
    with pytest.raises(Fault, match=message), simulate(CARDS[24], values=False) as device:
        play(device, started(settings).core, sampled(text(5000, 0), 3, logprobs=1, presence_penalty=1))


def test_a_graph_whose_input_has_moved_is_a_fault(one_layer, machine):
    with pytest.raises(Fault, match="failed on the device with IndexError"), machine() as device:
        core = started(one_layer).core
        core.runner._input = torch.zeros_like(core.runner._input)
        play(device, core, sampled(text(3, 0), 1))


def test_a_missing_wait_between_streams_gives_a_wrong_answer(one_layer, machine, monkeypatch):
    def error_after_a_restore(seed):
        request = sampled(text(66, seed), 1, logprobs=3)
        play(device, core, request)
        push_off_the_device(core)
        play(device, core, sampled([1], 1))
        return largest_error(one_layer, [request], play(device, core, request).outputs)

    with machine() as device:
        core = started(one_layer).core
        assert error_after_a_restore(0) < LIMIT
        monkeypatch.setattr(CopyStream, "await_loads", lambda stream: None)
        assert error_after_a_restore(1) > 100 * LIMIT
