"""What the cache keeps and reuses, over a pretend device."""

from pathlib import Path

import pytest
import traces
from fake_runner import Bench

from hotzone.server.cache.hashing import Scope, root_hash


def test_concurrent_requests_compute_a_shared_prefix_once():
    bench, stem = Bench(64, budget=7), list(range(30))
    ids = [bench.add([*stem, 100 + n]) for n in range(4)]
    bench.drain()
    assert [bench.reply(id).finish.reused_tokens for id in ids] == [0, 30, 30, 30]
    assert bench.core.counters.computed_tokens == 30 + 4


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
    bench.step_until(lambda: bench.has_ended(short))
    assert bench.core.counters.computed_tokens == 3 * 8 and not bench.has_ended(long)


def test_root_fields_cannot_be_confused():
    scopes = [Scope(), Scope(""), Scope(None, ""), Scope("a"), Scope(None, "a"), Scope("a", "b"), Scope("ab")]
    assert len({root_hash(model, scope) for model in ("m", "ma") for scope in scopes}) == 14


def test_reuse_is_what_every_kind_of_layer_can_resume_from():
    bench = Bench(8, budget=4, window_blocks=7, slots=8)
    bench.run(range(30), points=[5, 20])
    assert [bench.cached(range(length)) for length in (4, 19, 28, 29, 40)] == [0, 5, 20, 29, 30]
    bench.run(range(100, 104))  # it takes the last block of the first, and so its end
    assert bench.cached(range(40)) == 20


def test_a_window_slides_through_a_small_pool_and_keeps_its_resume_points():
    bench = Bench(64, budget=4, window_blocks=8)
    bench.run(range(200), points=[50])
    assert [bench.cached(range(length)) for length in (50, 100, 200)] == [50, 52, 200]


def test_concurrent_requests_share_a_recurrent_state_where_they_part():
    bench, stem = Bench(64, budget=7, slots=12), list(range(30))
    ids = [bench.add([*stem, 100 + n, 0]) for n in range(4)]
    bench.drain()
    assert [bench.reply(id).finish.reused_tokens for id in ids] == [0, 30, 30, 30]


TRACES = Path(__file__).parents[2] / "shared" / "traces"


@pytest.mark.skipif(not TRACES.is_dir(), reason="the traces are not beside this checkout")
@pytest.mark.parametrize(("pool", "lru_extra"), [(131072, 0), (8192, 57505)])
def test_real_traces_cost_what_lru_does(pool, lru_extra):
    missed, _ = traces.computed_tokens(traces.read_prompts(TRACES), pool)
    assert 0 <= missed / 64 - 74199 <= 1.02 * lru_extra
