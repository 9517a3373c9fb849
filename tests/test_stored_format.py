"""What an earlier release stored still opens, whole.

The directories in `data` were written by the release that first had version 1. Their models have random weights
that come from the config alone, and the replies in them were dictated.
"""

import hashlib
import shutil
from pathlib import Path

import pytest

from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.tiers.identity import Fingerprint, stamp
from hotzone.server.chat.service import Chat
from hotzone.server.engine import loading
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.measure.sessions import read_sessions
from support import generate, random_tokens, take_turn, tool

PLAIN = Path(__file__).parent / "data" / "cache_v1"
HYBRID = PLAIN.with_name("cache_v1_hybrid")
TOOLS = [tool("a"), tool("b")]
ASK = [{"role": "user", "content": "Hello."}]


def start(model, cache, load_format="dummy"):
    return Engine(EngineSettings(str(model), "cpu", "float32", load_format, kv_cache_memory=2**20, cache_dir=cache))


@pytest.fixture(params=[False, True], ids=["at once", "after another model"])
def copy_of(request, tmp_path, tiny_model):
    def copy(stored):
        cache = shutil.copytree(stored / "cache", tmp_path / "cache")
        if request.param:
            with start(tiny_model(), cache, "auto") as engine:
                take_turn(Chat(engine), ASK, TOOLS)
        return cache

    return copy


def test_version_1(copy_of):
    with start(PLAIN, cache := copy_of(PLAIN)) as engine:
        turn, events = take_turn(Chat(engine), [*ASK, {"role": "assistant", "content": "Hi."}, *ASK], TOOLS[::-1])
    report = events[-1].report
    assert report.turn == "warm" and report.reused_tokens == report.hot_tokens > 300
    assert turn.builder.ours and not (cache / "records-v1").exists()


def test_version_1_with_snapshots_a_key_a_salt_and_a_recording(copy_of):
    (session,) = read_sessions(HYBRID / "recordings")
    with start(HYBRID, copy_of(HYBRID)) as engine:
        turn, events = take_turn(Chat(engine), [*session.messages, *ASK], TOOLS[::-1], scope=Scope("key", "salt"))
    report = events[-1].report
    assert (report.turn, report.reused_tokens, report.hot_tokens) == ("warm", 435, 435)
    assert (len(turn.builder.ours), turn.plan.hot_messages) == (2, 3)


def test_blocks_that_version_1_filed_under_the_weights_inodes_follow_a_copy_of_them(tiny_model, tmp_path, monkeypatch):
    model = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    stat, config = (model / "model.safetensors").stat(), (model / "config.json").read_text()
    files = f"[({stat.st_ino}, {stat.st_size}, {stat.st_mtime_ns}, {stat.st_ctime_ns})]"
    identity = f"('{files}', 'torch.float32', False, 'CpuKernels', {config!r})"
    stamps = {file: stamp(file) for file in model.glob("*.safetensors")}
    assert Fingerprint(stamps, "torch.float32", False, "CpuKernels", config).version_1 == identity

    def reused(folder):
        with start(folder, tmp_path / "cache", "auto") as engine:
            assert engine.info.stored_cache.model == hashlib.sha256(identity.encode()).hexdigest()
            return generate(engine, random_tokens(200), max_tokens=1).finish.reused_tokens

    with monkeypatch.context() as patch:
        patch.setattr(loading, "identify", lambda *_: identity)
        assert reused(model) == 0
    assert reused(model) == reused(tiny_model()) == 199
