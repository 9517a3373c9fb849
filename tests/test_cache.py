"""The production cache and scheduler, over a pretend device that remembers what each slot was computed from."""

from collections import Counter
from pathlib import Path

import pytest
import traces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hotzone.server.cache.chain import Scope, root_key
from hotzone.server.cache.coordinator import KVCache
from hotzone.server.cache.full_attention import FullAttentionKeeper
from hotzone.server.cache.pool import BlockPool
from hotzone.server.engine.scheduler import Job, Scheduler

BLOCK = 4
TOKENS = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=14)
SCOPES = st.sampled_from([Scope(), Scope(), Scope("key"), Scope(None, "key")])


class Bench:
    def __init__(self, blocks, budget=16, max_running=4):
        self.pool = BlockPool(blocks)
        self.keeper = FullAttentionKeeper(self.pool, BLOCK)
        self.cache = KVCache([self.keeper], BLOCK)
        self.scheduler = Scheduler(self.cache, budget, max_running)
        self.budget = budget
        self.memory = [[None] * BLOCK for _ in range(blocks)]
        self.final_length = {}
        self.computed = 0

    def add(self, tokens, generate=1, scope=Scope()):  # noqa: B008
        job = Job(self.cache.chain(tokens, scope))
        self.final_length[job] = len(tokens) + generate
        self.scheduler.add(job)
        return job

    def step(self):
        chunks = self.scheduler.schedule()
        assert 0 < sum(chunk.tokens for chunk in chunks) <= self.budget
        for target, states in [(target, list(self.memory[source])) for source, target in self.keeper.take_copies()]:
            self.memory[target] = states
        for job, tokens in chunks:
            numbers = self.keeper.block_numbers(job.chain)
            for position in range(job.computed + tokens):
                number, state = numbers[position // BLOCK], (job.chain.scope, job.chain.tokens[: position + 1])
                if position < job.computed:
                    assert self.memory[number][position % BLOCK] == state, "a state was evicted or overwritten"
                else:
                    assert self.pool.blocks[number].users == 1, "a shared block was written"
                    self.memory[number][position % BLOCK] = state
        for job, tokens in chunks:
            self.computed += tokens
            self.scheduler.advance(job, tokens)
            if not job.pending:
                job.chain.tokens.append(sum(job.chain.tokens[-3:]) % 2)
                if len(job.chain) == self.final_length[job]:
                    self.scheduler.remove(job)

    def drain(self):
        for _ in range(2000):
            if not self.scheduler.busy:
                return
            self.step()
        pytest.fail("a request never ended")

    def run(self, tokens, generate=1):
        job = self.add(tokens, generate)
        self.drain()
        return job

    def cached(self, tokens, scope=Scope()):  # noqa: B008
        return self.cache.resumable(self.cache.chain(tokens, scope), len(tokens))


class Traffic(RuleBasedStateMachine):
    @initialize(blocks=st.integers(6, 14), budget=st.integers(1, 20), max_running=st.integers(1, 6))
    def start(self, blocks, budget, max_running):
        self.bench = Bench(blocks, budget, max_running)
        self.scheduler = self.bench.scheduler

    @rule(tokens=TOKENS, generate=st.integers(1, 10), scope=SCOPES)
    def arrive(self, tokens, generate, scope):
        self.bench.add(tokens, generate, scope)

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
        assert all(block.scope != Scope("key") for block in self.bench.pool.blocks)

    @invariant()
    def every_block_is_accounted_for(self):
        pool = self.bench.pool
        held = Counter(n for job in self.scheduler.running for n in self.bench.keeper.block_numbers(job.chain))
        assert held == {block.number: block.users for block in pool.blocks if block.users}
        assert pool.available == len(pool.blocks) - len(held)

    @invariant()
    def published_blocks_are_written_and_reachable(self):
        for block in self.bench.pool.blocks:
            if block.tokens:
                scope, prefix = self.bench.memory[block.number][len(block.tokens) // 4 - 1]
                assert scope == block.scope
                assert prefix.tobytes().endswith(block.tokens)
                assert self.bench.cached(prefix, scope) == len(prefix)

    def teardown(self):
        if hasattr(self, "bench"):
            self.bench.drain()
            assert self.bench.pool.available == len(self.bench.pool.blocks)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=200, stateful_step_count=40)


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
    class Snapshots:
        def __init__(self, *positions):
            self.positions = positions

        def resumable(self, chain, limit):
            return max(position for position in (0, *self.positions) if position <= limit)

    bench = Bench(8)
    bench.run(range(14))
    cache = KVCache([bench.keeper, Snapshots(5, 9, 13, 17), Snapshots(5, 10, 12, 17)], BLOCK)
    assert cache.resumable(cache.chain(range(20), Scope()), 19) == 5


TRACES = Path(__file__).parents[2] / "shared" / "traces"


@pytest.mark.skipif(not TRACES.is_dir(), reason="the traces are not beside this checkout")
@pytest.mark.parametrize(("pool", "lru_extra"), [(131072, 0), (8192, 57505)])
def test_real_traces_cost_what_lru_does(pool, lru_extra):
    missed, _ = traces.computed_tokens(traces.read_prompts(TRACES), pool)
    assert 0 <= missed / 64 - 74199 <= 1.02 * lru_extra
