"""Who goes first, counted in the tokens that the device computes meanwhile."""

import random

import pytest
from fake_runner import Bench

from hotzone.server.engine.request import Request, Sampling


def fresh(length):
    return [random.Random(f"{length}/{next(fresh.numbers)}").randrange(10**9), *[0] * (length - 1)]


fresh.numbers = iter(range(10**9))


def tokens_until_it_ends(bench, id, meanwhile=lambda: None):
    before = bench.core.counters.computed_tokens
    bench.step_until(lambda: meanwhile() or bench.has_ended(id))
    return bench.core.counters.computed_tokens - before


class BusyClients:
    """Each sends its next prompt as soon as it has its answer."""

    def __init__(self, bench, prompts, generate=1, steps_apart=0):
        self.bench, self.prompts, self.generate, self.open = bench, prompts, generate, []
        for prompt in prompts:
            self.open.append(bench.add(prompt(), generate))
            for _ in range(steps_apart):
                bench.core.step()

    def __call__(self):
        for number, id in enumerate(self.open):
            if self.bench.has_ended(id):
                self.open[number] = self.bench.add(self.prompts[number](), self.generate)


@pytest.mark.parametrize("clients", [1, 8, 12])
@pytest.mark.parametrize("length", [5, 45, 140])
def test_a_long_prompt_among_busy_clients_gets_its_even_share(clients, length):
    bench = Bench(5000, budget=51, max_running=64)
    busy = BusyClients(bench, [lambda: fresh(length)] * clients)
    for _ in range(40):
        bench.core.step(), busy()
    assert tokens_until_it_ends(bench, bench.add(fresh(150)), busy) <= (150 + length) * (clients + 1) + 2 * 51


def test_endless_warm_turns_do_not_starve_a_cold_prompt():
    bench, stem = Bench(5000, budget=51, max_running=64), fresh(60)
    bench.run(stem)
    busy = BusyClients(bench, [lambda: stem + fresh(45)] * 8)
    assert tokens_until_it_ends(bench, bench.add(fresh(150)), busy) <= 12 * 150


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("new", [5, 60, 390, 700])
def test_a_warm_turn_of_any_size_passes_a_long_cold_prefill(new, choices):
    bench, stem = Bench(5000, budget=51), fresh(200)
    bench.run(stem)
    cold = bench.add(fresh(500), n=choices)
    bench.step_until(lambda: bench.core.counters.computed_tokens > 300)
    assert tokens_until_it_ends(bench, bench.add(stem + fresh(new))) <= new + 2 * 51
    assert not bench.has_ended(cold)


def test_a_warm_turn_passes_a_cold_prompt_that_waits_for_room_but_not_for_ever():
    bench, stem = Bench(100, budget=16), fresh(20)
    bench.run(stem)
    running, blocked = bench.add(fresh(240), generate=40), bench.add(fresh(380))
    assert tokens_until_it_ends(bench, bench.add(stem + fresh(8))) < 50
    assert not bench.has_ended(running)
    # The running prompt is one of four and has its patience, 40 decoding steps follow, and then four displacements.
    fair = 5 * 240 + 40 * 16 + 380 + 4 * 150
    assert tokens_until_it_ends(bench, blocked, BusyClients(bench, [lambda: stem + fresh(30)] * 3)) < 1.15 * fair


@pytest.mark.parametrize("limit", [{"max_running": 8}, {"max_running": 64, "slots": 24}], ids=["slots", "snapshots"])
def test_one_request_with_many_choices_cannot_take_every_slot(limit):
    bench = Bench(5000, budget=64, **limit)
    many = bench.add(fresh(10), generate=100, n=20)
    bench.step_until(lambda: len(bench.scheduler.running) == 8)
    assert tokens_until_it_ends(bench, bench.add(fresh(3))) < 30
    bench.drain()
    assert {len(bench.reply(many, choice).tokens) for choice in range(20)} == {100}


def test_whoever_waits_for_a_shared_prefix_does_not_wait_for_the_rest_of_that_prompt():
    bench, stem = Bench(5000, budget=16, max_running=64), fresh(32)
    busy = BusyClients(bench, [lambda: fresh(20)] * 2)
    bench.add(stem + fresh(900))
    follower = bench.add(stem + fresh(4))
    assert tokens_until_it_ends(bench, follower, busy) < 200
    assert bench.reply(follower).finish.reused_tokens == 32


@pytest.mark.parametrize("slots", [0, 30], ids=["scored", "no snapshot"])
def test_a_warm_turn_does_not_wait_for_another_prompt_to_compute_what_is_cached(slots):
    bench, stem = Bench(5000, budget=32, slots=slots), fresh(600)
    bench.run(stem)
    branch = [token + 10 for token in stem[:550] + fresh(300)]
    bench.submit(Request(branch, Sampling(max_tokens=1), score_from=None if slots else 1))
    bench.core.step()
    assert tokens_until_it_ends(bench, bench.add(stem + fresh(5))) <= 2 * 32


@pytest.mark.parametrize("max_running", [10, 64])
def test_choices_are_not_displaced_for_a_prompt_that_would_still_not_fit_and_do_not_keep_it_out(max_running):
    bench = Bench(300, budget=64, max_running=max_running)
    bench.add(fresh(400), generate=20, n=20)
    bench.step_until(lambda: len(bench.scheduler.running) == min(20, max_running))
    assert tokens_until_it_ends(bench, bench.add(fresh(850))) <= 850 + 20 * min(20, max_running)
    assert not bench.scheduler.preemptions


def test_warm_turns_with_long_replies_do_not_keep_a_cold_prompt_out():
    bench, stem = Bench(100, budget=16, max_running=64), fresh(60)
    bench.run(stem)
    busy = BusyClients(bench, [lambda: stem + fresh(1)] * 3, generate=30, steps_apart=20)
    assert tokens_until_it_ends(bench, bench.add(fresh(350)), busy) <= 350 + (2 + 4) * 3 * 31


def test_a_cold_prefill_gives_its_room_to_a_warm_turn_a_few_times_and_keeps_what_it_has_computed():
    bench, stem = Bench(250, budget=16), fresh(60)
    bench.run(stem)
    cold = bench.add(fresh(920))
    bench.step_until(lambda: bench.core.counters.computed_tokens > 150)
    assert tokens_until_it_ends(bench, bench.add(stem + fresh(40))) <= 40 + 16
    agent = BusyClients(bench, [lambda: stem + fresh(40)], generate=5)
    assert tokens_until_it_ends(bench, cold, agent) <= 920 + 4 * 45
