"""The cache beyond the device's pool: host memory, disk, restarts and lifetimes."""

import errno
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from steering import Steering

from hotzone.compression.modes import Mode
from hotzone.kernels.backend import select_kernels
from hotzone.kernels.parameters import Rope
from hotzone.kernels.spans import Span
from hotzone.kernels.trials import Heads, attention_metadata
from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import Scope
from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Request, Sampling
from hotzone.server.engine.scheduling.costs import Costs
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.testing.oracle import Oracle
from support import (
    agent_session,
    eventually,
    joined,
    random_tokens,
    real_template,
    source_file,
    take_turn,
    tool,
)

BLOCK_BYTES = 2**15
PROMPT = random_tokens(300)


@pytest.fixture
def start(tiny_model, monkeypatch):
    monkeypatch.setattr(Engine, "costs", lambda self: None)
    monkeypatch.setattr(Costs, "prefill", lambda self, context: 1.0)  # a tiny model computes faster than any disk reads

    def started(model=None, blocks=6, **settings):
        return Engine(
            EngineSettings(
                str(model or tiny_model()), dtype="float32", kv_cache_memory=blocks * BLOCK_BYTES, **settings
            )
        )

    return started


@pytest.fixture
def reused(tiny_model):
    """Runs a prompt, checks its answer against transformers, and says how much was reused."""
    oracle = Oracle(tiny_model())

    def run(engine, prompt=PROMPT, **request):
        reply = joined(engine.generate(Request(prompt, Sampling(max_tokens=3, logprobs=3, seed=0), **request)))
        assert oracle.errors(prompt, reply.logprobs).max() < 1e-3
        return reply.finish.reused_tokens

    return run


def sweep(engine, prompts=3):
    for seed in range(prompts):
        list(engine.generate(Request([seed, *random_tokens(150, seed + 1)], Sampling(max_tokens=1))))


def block_files(folder):
    return sorted((folder / "blocks-v1").iterdir())


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_prompt_comes_back_to_the_token(start, reused, tmp_path, tier):
    with start(**({"host_cache_memory": 2**22} if tier == "host" else {"cache_dir": tmp_path})) as engine:
        reused(engine)
        sweep(engine)
        assert reused(engine, [*PROMPT[:290], 1, 2]) == 290
        assert engine.stats().tiers[tier].hits == 5
        assert all(occupancy.in_use == 0 for occupancy in engine.stats().tiers.values())


def test_tiers_stay_right_under_preemption_and_within_their_sizes(start, tiny_model, tmp_path):
    engine = start(host_cache_memory=5 * BLOCK_BYTES, cache_dir=tmp_path, disk_cache_size=14 * BLOCK_BYTES)
    prompts = [[*random_tokens(120, n % 5), *random_tokens(n * 3 % 50, n)] for n in range(30)]
    streams = [engine.generate(Request(prompt, Sampling(max_tokens=40, logprobs=2))) for prompt in prompts]
    with engine, ThreadPoolExecutor(6) as threads:
        replies, oracle = list(threads.map(joined, streams)), Oracle(tiny_model())
        stats = engine.stats()
    assert all(
        oracle.errors(prompt, reply.logprobs).max() < 1e-3 for prompt, reply in zip(prompts, replies, strict=True)
    )
    assert stats.preemptions and stats.tiers["host"].hits and stats.tiers["disk"].evictions
    assert sum(file.stat().st_size for file in block_files(tmp_path)) <= 14 * BLOCK_BYTES


def test_blocks_are_computed_when_that_is_quicker(start, reused, monkeypatch):
    with start(host_cache_memory=2**22) as engine:
        reused(engine)
        sweep(engine, 8)
        engine.host.loaded.core.planner.meter.costs = Costs(1, 1, 0, 0)
        engine.host.loaded.core.cache.tiers[0].seconds_per_block = 1000
        assert reused(engine) == 0


def test_a_restart_is_warm_and_only_its_user_can_read_the_files(start, reused, tmp_path):
    for expected in (0, 299):
        with start(cache_dir=tmp_path / "cache") as engine:
            assert reused(engine) == expected
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*"))


def flip(file):
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda file: os.truncate(file, 5000),
        lambda file: file.write_text("{}"),
        lambda file: shutil.copy(max(file.parent.iterdir()), file),
    ],
    ids=["a flipped bit", "cut short", "not safetensors", "another block"],
)
def test_a_damaged_file_costs_a_miss_and_a_log_line(start, reused, tmp_path, caplog, damage):
    with start(cache_dir=tmp_path) as engine:
        reused(engine)
    damage(block_files(tmp_path)[0])
    with start(cache_dir=tmp_path) as engine:
        assert reused(engine) < 299
    assert "damaged" in caplog.text
    with start(cache_dir=tmp_path) as engine:
        assert reused(engine) == 299


def test_changed_weights_under_the_same_name_and_time_are_not_trusted(start, tiny_model, tmp_path):
    weights = Path(shutil.copytree(tiny_model(), tmp_path / "model"), "model.safetensors")
    for _ in range(2):
        with start(weights.parent, cache_dir=tmp_path / "cache") as engine:
            assert joined(engine.generate(Request(PROMPT, Sampling(max_tokens=1)))).finish.reused_tokens == 0
        before = weights.stat()
        flip(weights)
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(block_files(tmp_path / "cache")) == 10


def test_a_full_disk_and_a_second_server_only_cost_misses(start, reused, tmp_path, caplog, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with start(cache_dir=tmp_path) as first, start(cache_dir=tmp_path) as second:
        for engine in (first, second):
            reused(engine)
            sweep(engine)
            assert reused(engine) == 0
    assert "No space left" in caplog.text and "Another server" in caplog.text
    assert block_files(tmp_path) == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_stored_block_keeps_nothing_of_its_last_owner(dtype):
    kernels, heads = select_kernels("cpu", dtype), Heads(2, 1, 16)
    qkv, rotations = torch.ones(37, 64, dtype=kernels.dtype), torch.ones(64, 16)
    clean, used = kernels.zeros(1, 1, 2, 64, 16), kernels.zeros(1, 1, 2, 64, 16).fill_(7)
    for kv in (clean, used):
        kernels.rope_and_store(
            qkv.clone(),
            Rope(2, rotations, 8),
            kv,
            attention_metadata(kernels.tile_sizes(heads.shape), [Span([0] * 37, 0, [0])], kernels.device),
        )
    kernels.erase_after(used, 37)
    assert torch.equal(clean, used)


def test_a_marked_prefix_outlasts_a_sweep_but_blocks_nothing(start, reused):
    other = random_tokens(100, 99)
    with start(blocks=9, host_cache_memory=2**22) as engine:
        reused(engine, lifetimes={300: 200})
        reused(engine, other)
        sweep(engine, 6)
        assert (
            engine.host.loaded.core.cache.resumable(engine.host.loaded.core.cache.hashed(PROMPT, Scope()), 300) == 256
        )
        assert reused(engine, other) == 99 and engine.stats().tiers["host"].hits == 2
        assert reused(engine, [9, *random_tokens(560, 7)]) == 0  # the whole pool


def test_a_mark_lapses():
    now = [0.0]
    pool = BlockPool(3, lambda: now[0])
    for now[0], lifetime in ((0, 3600), (1, 300), (400, 0)):
        block = pool.allocate()
        pool.commit(block, Scope(), bytes([block.id]), b"abcd", None)
        block.lifetime = lifetime
        pool.release(block)
    assert [pool.allocate().id for _ in range(3)] == [1, 2, 0]


def test_a_key_clears_only_its_own_in_every_tier(start, reused, tmp_path):
    with start(host_cache_memory=2**22, cache_dir=tmp_path) as engine:
        assert [reused(engine, scope=Scope(key)) for key in "ab"] == [0, 0]
        eventually(lambda: len(block_files(tmp_path)) == 10)
        engine.clear_cache("a")
        assert len(block_files(tmp_path)) == 5
        assert all(occupancy.cached == 0 for occupancy in engine.stats(["a"]).tiers.values())
        assert [reused(engine, scope=Scope(key)) for key in "ba"] == [299, 0]


WORK = [("cat a.py", source_file(20)), *((f"echo {n}", f"done {n}") for n in range(4))]


def test_a_restart_keeps_rewritten_history_replies_and_the_order_of_tools(start, quick_model, tmp_path):
    tools, messages = [tool("bash", command="string"), tool("other")], agent_session(*WORK)
    with start(quick_model, 40, cache_dir=tmp_path) as engine:
        spelt_oddly = [token for letter in "Reading" for token in engine.tokenizer.encode(letter)]
        with Steering(engine, lambda prompt: [*spelt_oddly, 2]):
            turn, _ = take_turn(
                Chat(engine, real_template("qwen2_5")), messages, tools, sampling=Sampling(), mode=Mode.AUTO
            )
        assert "lines omitted:" in turn.prompt.text
    with start(quick_model, 40, cache_dir=tmp_path) as engine:
        messages += [{"role": "assistant", "content": "Reading"}, {"role": "user", "content": "Go on."}]
        report = take_turn(Chat(engine, real_template("qwen2_5")), messages, tools[::-1], mode=Mode.AUTO)[1][-1].report
    assert (report.turn, report.hot_tokens, report.reused_tokens) == ("warm", *[len(turn.prompt.tokens) + 7] * 2)


def test_expiry_empties_every_tier_and_the_records_and_is_reported(start, quick_model, tmp_path):
    def on_disk():
        try:
            return b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
        except FileNotFoundError:
            return b"Does secret"

    with start(quick_model, 40, host_cache_memory=2**22, cache_dir=tmp_path, cache_ttl=0.5) as engine:
        chat, tools = Chat(engine, real_template("qwen2_5")), [tool("secret")]
        take_turn(chat, agent_session(*WORK[:1]), tools)
        time.sleep(0.5)
        eventually(lambda: not any(tier.cached for tier in engine.stats().tiers.values()) and not block_files(tmp_path))
        eventually(lambda: b"Does secret" not in on_disk() and not chat.store.memos.sizes.total())
        report = take_turn(chat, agent_session(*WORK[:2]), tools)[1][-1].report
    assert (report.turn, report.miss.reason, report.reused_tokens) == ("cold", "expired", 0)
