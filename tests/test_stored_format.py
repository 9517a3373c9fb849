"""A cache directory written by an earlier release still opens, whole."""

import shutil
from pathlib import Path

from steering import Steering

from hotzone.server.cache.hashing import Scope
from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.measure.sessions import read_sessions
from support import take_turn, tool

STORED = Path(__file__).parent / "data" / "cache_v1"
HYBRID = STORED.with_name("cache_v1_hybrid")
TOOLS = [tool("a"), tool("b")]
ASK = [{"role": "user", "content": "Hello."}]


def start(cache, model=STORED):
    return Engine(EngineSettings(str(model), "cpu", "float32", "dummy", kv_cache_memory=2**20, cache_dir=cache))


def test_version_1(tmp_path):
    with start(shutil.copytree(STORED / "cache", tmp_path / "cache")) as engine:
        messages = [*ASK, {"role": "assistant", "content": "Hi."}, *ASK]
        turn, events = take_turn(Chat(engine), messages, TOOLS[::-1])
    report = events[-1].report
    assert report.turn == "warm" and report.reused_tokens == report.hot_tokens > 300
    assert turn.builder.ours


def test_version_1_with_snapshots_a_key_a_salt_and_a_tool_call(tmp_path):
    (session,) = read_sessions(HYBRID / "recordings")
    with start(shutil.copytree(HYBRID / "cache", tmp_path / "cache"), HYBRID) as engine:
        turn, events = take_turn(Chat(engine), [*session.messages, *ASK], TOOLS[::-1], scope=Scope("key", "salt"))
    report = events[-1].report
    assert (report.turn, report.reused_tokens, report.hot_tokens) == ("warm", 435, 435)
    assert len(turn.builder.ours) == 2


def test_the_default_model_leaves_another_models_directory_whole(tmp_path, caplog):
    cache = shutil.copytree(STORED / "cache", tmp_path / "cache")
    before = sorted(cache.rglob("*.safetensors"))
    with Engine(EngineSettings(kv_cache_memory=2**24, cache_dir=cache)) as engine:
        take_turn(Chat(engine), ASK)
    assert sorted(cache.rglob("*.safetensors")) == before and "another model's cache" in caplog.text


if __name__ == "__main__":  # how the files were made
    with start(STORED / "cache") as first, Steering(first.core, lambda prompt: list(b"Hi.")):
        take_turn(Chat(first), ASK, TOOLS, sampling=Sampling(max_tokens=3))
