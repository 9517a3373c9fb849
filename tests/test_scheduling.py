"""Who goes first, counted in the tokens that the device computes meanwhile."""

import random

import pytest
from fake_runner import Bench


def fresh(length):
    return [random.Random(f"{length}/{next(fresh.numbers)}").randrange(10**9), *[0] * (length - 1)]


fresh.numbers = iter(range(10**9))


def tokens_until_it_ends(bench, id, meanwhile=lambda: None):
    before = bench.core.counters.computed_tokens
    bench.step_until(lambda: meanwhile() or bench.has_ended(id))
    return bench.core.counters.computed_tokens - before


class BusyClients:
    """Each sends its next prompt as soon as it has its answer."""

    def __init__(self, bench, prompts):
        self.bench, self.prompts = bench, prompts
        self.open = [bench.add(prompt()) for prompt in prompts]

    def __call__(self):
        for number, id in enumerate(self.open):
            if self.bench.has_ended(id):
                self.open[number] = self.bench.add(self.prompts[number]())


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


@pytest.mark.parametrize("new", [5, 60, 390, 700])
def test_a_warm_turn_of_any_size_passes_a_long_cold_prefill(new):
    bench, stem = Bench(5000, budget=51), fresh(200)
    bench.run(stem)
    cold = bench.add(fresh(500))
    bench.step_until(lambda: bench.core.counters.computed_tokens > 300)
    assert tokens_until_it_ends(bench, bench.add(stem + fresh(new))) <= new + 2 * 51
    assert not bench.has_ended(cold)


def test_a_warm_turn_passes_a_cold_prompt_that_waits_for_room_but_not_for_ever():
    bench, stem = Bench(100, budget=16), fresh(20)
    bench.run(stem)
    running, blocked = bench.add(fresh(240), generate=40), bench.add(fresh(380))
    assert tokens_until_it_ends(bench, bench.add(stem + fresh(8))) < 50
    assert not bench.has_ended(running)
    assert tokens_until_it_ends(bench, blocked, BusyClients(bench, [lambda: stem + fresh(30)] * 3)) < 1500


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
