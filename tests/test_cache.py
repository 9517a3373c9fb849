"""The production cache and scheduler, over a pretend device that remembers what each slot was computed from."""

from collections import Counter
from pathlib import Path

import pytest
import traces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import Scope, root_key
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.managers.attention import AttentionManager
from hotzone.server.cache.managers.recurrent import RecurrentManager
from hotzone.server.engine.scheduling.scheduler import Job, Scheduler

BLOCK, WINDOW = 4, 6
TOKENS = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=14)
SCOPES = st.sampled_from([Scope(), Scope(), Scope("key"), Scope(None, "key")])


class Bench:
    def __init__(self, blocks, budget=16, max_running=4, window_blocks=0, slots=0):
        self.pool, self.snapshots = BlockPool(blocks), slots and RecurrentManager(BlockPool(slots), BLOCK)
        self.windows = {AttentionManager(self.pool, BLOCK): 1000}
        if window_blocks:
            self.windows[AttentionManager(BlockPool(window_blocks), BLOCK, (), WINDOW, budget)] = WINDOW
        self.managers = [*self.windows, *filter(None, [self.snapshots])]
        self.cache = KVCache(self.managers, BLOCK)
        self.scheduler = Scheduler(self.cache, budget, max_running)
        self.budget = budget
        self.memory = {manager: [[None] * BLOCK for _ in range(manager.pool.size)] for manager in self.managers}
        self.final_length = {}
        self.computed = 0

    def add(self, tokens, generate=1, scope=Scope(), points=()):  # noqa: B008
        job = Job(self.cache.chain(tokens, scope))
        job.chain.resume_points |= {*points, len(tokens)}
        self.final_length[job] = len(tokens) + generate
        self.scheduler.add(job)
        return job

    def step(self):
        chunks = self.scheduler.schedule()
        assert 0 < sum(chunk.tokens for chunk in chunks) <= self.budget
        for manager, memory in self.memory.items():
            for target, states in [(target, list(memory[source])) for source, target in manager.copies]:
                memory[target] = states
            manager.copies.clear()
        for job, tokens in chunks:
            for manager, window in self.windows.items():
                self.attend(manager, window, job.chain, job.computed, job.computed + tokens)
            if self.snapshots:
                self.recur(job.chain, job.computed, job.computed + tokens)
        for job, tokens in chunks:
            self.computed += tokens
            self.scheduler.advance(job, tokens)
            if not job.pending:
                job.chain.tokens.append(sum(job.chain.tokens[-3:]) % 2)
                if len(job.chain) == self.final_length[job]:
                    self.scheduler.remove(job)

    def attend(self, manager, window, chain, start, stop):
        numbers, memory = manager.place(chain, start, stop), self.memory[manager]
        for position in range(max(0, start + 1 - window), stop):
            number, state = numbers[position // BLOCK], (chain.scope, chain.tokens[: position + 1])
            assert number in manager.held(chain)
            if position < start:
                assert memory[number][position % BLOCK] == state, "a state was evicted or overwritten"
            else:
                assert manager.pool.blocks[number].users == 1, "a shared block was written"
                memory[number][position % BLOCK] = state

    def recur(self, chain, start, stop):
        slots, memory = self.snapshots.place(chain, start, stop), self.memory[self.snapshots]
        assert not start or memory[slots.pop(start)] == (chain.scope, chain.tokens[:start])
        assert stop in slots
        for position, slot in slots.items():
            assert not self.snapshots.pool.blocks[slot].tokens, "a snapshot was written"
            memory[slot] = chain.scope, chain.tokens[:position]

    def drain(self):
        for _ in range(2000):
            if not self.scheduler.busy:
                return
            self.step()
        pytest.fail("a request never ended")

    def run(self, tokens, generate=1, points=()):
        job = self.add(tokens, generate, points=points)
        self.drain()
        return job

    def cached(self, tokens, scope=Scope()):  # noqa: B008
        return self.cache.resumable(self.cache.chain(tokens, scope), len(tokens))


class Traffic(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(6, 14),
        budget=st.integers(1, 20),
        max_running=st.integers(1, 6),
        spare=st.none() | st.integers(0, 6),
        slots=st.just(0) | st.integers(3, 14),
    )
    def start(self, blocks, budget, max_running, spare, slots):
        window_blocks = 0 if spare is None else min(6, -(-(WINDOW + budget) // BLOCK) + 1) + spare
        self.bench = Bench(blocks, budget, max_running, window_blocks, slots)
        self.scheduler = self.bench.scheduler

    @rule(tokens=TOKENS, generate=st.integers(1, 10), scope=SCOPES, points=st.sets(st.integers(1, 14), max_size=3))
    def arrive(self, tokens, generate, scope, points):
        self.bench.add(tokens, generate, scope, points)

    @precondition(lambda self: self.bench.final_length)
    @rule(data=st.data(), cut=st.integers(1, 24), tail=TOKENS, generate=st.integers(1, 6))
    def fork(self, data, cut, tail, generate):
        parent = data.draw(st.sampled_from(list(self.bench.final_length)))
        self.bench.add([*parent.chain.tokens[:cut], *tail[1:]][:18], generate, parent.chain.scope)

    @precondition(lambda self: self.scheduler.busy)
    @rule(steps=st.integers(1, 8))
    def step(self, steps):
        for _ in range(steps):
            if self.scheduler.busy:
                self.bench.step()

    @precondition(lambda self: self.scheduler.busy)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.remove(data.draw(st.sampled_from([*self.scheduler.running, *self.scheduler.waiting])))

    @rule()
    def clear_one_key(self):
        self.bench.cache.clear("key")
        assert all(block.scope != Scope("key") for manager in self.bench.managers for block in manager.pool.blocks)

    @invariant()
    def every_block_is_accounted_for(self):
        for manager in self.bench.managers:
            pool, held = manager.pool, Counter(n for job in self.scheduler.running for n in manager.held(job.chain))
            assert held == {block.number: block.users for block in pool.blocks if block.users}
            assert pool.available == pool.size - len(held)
            assert Counter({key: own.total() for key, own in pool.cached_by.items()}) == Counter(
                block.api_key for block in pool.blocks if block.tokens and not block.users
            )

    @invariant()
    def published_blocks_are_written_and_reachable(self):
        for block in self.bench.pool.blocks:
            if block.tokens:
                scope, prefix = self.bench.memory[self.bench.managers[0]][block.number][len(block.tokens) // 4 - 1]
                assert scope == block.scope
                assert prefix.tobytes().endswith(block.tokens)
                assert self.bench.managers[0].resumable(self.bench.cache.chain(prefix, scope), len(prefix)) == len(
                    prefix
                )

    def teardown(self):
        if hasattr(self, "bench"):
            self.bench.drain()
            assert all(manager.pool.available == manager.pool.size for manager in self.bench.managers)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=300, stateful_step_count=40)


def test_concurrent_requests_compute_a_shared_prefix_once():
    bench, stem = Bench(64, budget=7), list(range(30))
    jobs = [bench.add([*stem, 100 + n]) for n in range(4)]
    bench.drain()
    assert [job.reused for job in jobs] == [0, 30, 30, 30]
    assert bench.computed == 30 + 4


def test_eviction_takes_the_oldest_tail_first():
    bench, old, recent = Bench(6), list(range(12)), list(range(100, 108))
    bench.run(old)
    bench.run(recent)
    bench.run(range(200, 208))
    assert (bench.cached(old), bench.cached(recent)) == (8, 8)


def test_repeats_and_continuations_leave_no_spare_copies():
    bench = Bench(64)
    for length in (6, 6, 6, 7, 8, 8, 10):
        bench.run(range(length))
    assert bench.pool.cached == 3


def test_a_short_request_is_not_held_up_by_a_long_prefill():
    bench = Bench(64, budget=8)
    long, short = bench.add(range(100)), bench.add([500, 501], generate=3)
    for _ in range(3):
        bench.step()
    assert bench.scheduler.running == [long]
    assert len(short.chain) == 5


def test_root_fields_cannot_be_confused():
    scopes = [Scope(), Scope(""), Scope(None, ""), Scope("a"), Scope(None, "a"), Scope("a", "b"), Scope("ab")]
    assert len({root_key(model, scope) for model in ("m", "ma") for scope in scopes}) == 14


def test_reuse_is_what_every_kind_of_layer_can_resume_from():
    bench = Bench(8, budget=4, window_blocks=7, slots=8)
    bench.run(range(30), points=[5, 20])
    assert [bench.cached(range(length)) for length in (4, 19, 29, 40)] == [0, 5, 20, 30]
    bench.run(range(100, 104))  # it takes the last block of the first, and so its end
    assert bench.cached(range(40)) == 20


def test_a_window_slides_through_a_small_pool_and_keeps_its_resume_points():
    bench = Bench(64, budget=4, window_blocks=8)
    bench.run(range(200), points=[50])
    assert [bench.cached(range(length)) for length in (50, 100, 200)] == [50, 52, 200]


def test_concurrent_requests_share_a_recurrent_state_where_they_part():
    bench, stem = Bench(64, budget=7, slots=12), list(range(30))
    jobs = [bench.add([*stem, 100 + n, 0]) for n in range(4)]
    bench.drain()
    assert [job.reused for job in jobs] == [0, 30, 30, 30]


TRACES = Path(__file__).parents[2] / "shared" / "traces"


@pytest.mark.skipif(not TRACES.is_dir(), reason="the traces are not beside this checkout")
@pytest.mark.parametrize(("pool", "lru_extra"), [(131072, 0), (8192, 57505)])
def test_real_traces_cost_what_lru_does(pool, lru_extra):
    missed, _ = traces.computed_tokens(traces.read_prompts(TRACES), pool)
    assert 0 <= missed / 64 - 74199 <= 1.02 * lru_extra
