"""A cache directory keeps what it is given, for several models, under one limit."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import httpx
import pytest
from steering import in_thread

from hotzone.server.cache.hashing import Scope
from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Request, Sampling
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.inspect.recording import SessionRecorder
from support import eventually, joined, random_tokens, take_turn

FILE_BYTES = 2**15 + 4096
HELLO = [{"role": "user", "content": "Hello. " * 20}]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(tiny_model, cache):
    def started(model=None, **settings):
        settings = {"dtype": "float32", "kv_cache_memory": 2**21, "cache_dir": cache} | settings
        return Engine(EngineSettings(str(model or tiny_model()), **settings))

    return started


@pytest.fixture
def visit(start):
    """Starts an engine for one prompt of four blocks, and says how much of it was reused."""

    def reused(model=None, seed=0, key=None, **settings):
        with start(model, **settings) as engine:
            request = Request(random_tokens(256, seed), Sampling(max_tokens=1), Scope(key))
            return joined(engine.generate(request)).finish.reused_tokens

    return reused


def block_files(cache):
    return sorted(cache.glob("*/*.safetensors"))


def test_a_model_is_known_by_its_content_which_is_read_once(visit, tiny_model, tmp_path, monkeypatch):
    model, reads, file_digest = Path(shutil.copytree(tiny_model(), tmp_path / "model")), [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(1) or file_digest(*given))
    assert (visit(model), visit(model), len(reads)) == (0, 255, 1)
    (model / "model.safetensors").chmod(0o400)
    assert visit(model) == 255
    os.link(model / "model.safetensors", tmp_path / "link")
    assert visit(model) == 255
    config = json.dumps(json.loads((model / "config.json").read_bytes()) | {"transformers_version": "9"}, indent=7)
    (model / "config.json").write_text(config)
    assert visit(model) == visit(shutil.copytree(model, tmp_path / "copy")) == 255


def test_models_and_settings_share_a_directory(visit, tiny_model):
    others = [{}, {"quantization": "int8"}, {"dtype": "bfloat16"}, {"model": tiny_model("qwen3_5_text")}]
    assert [visit(**one) for one in others * 2] == [0] * 4 + [255] * 4


def test_the_least_recently_used_model_gives_way_under_the_one_limit(visit, cache):
    limit = {"disk_cache_size": 10 * FILE_BYTES}
    visit(seed=1, **limit), visit(quantization="int8", **limit), visit(seed=2, **limit)
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) <= 10 * FILE_BYTES
    assert (visit(quantization="int8", **limit), visit(seed=2, **limit)) == (255, 255)
    assert visit(seed=1, **limit) < 255


def test_a_small_limit_deletes_nothing_at_the_start_and_is_reached_as_blocks_are_written(start, visit, cache):
    for seed in range(8):
        visit(seed=seed)
    before, small = block_files(cache), {"disk_cache_size": 5 * FILE_BYTES}
    start(**small).close()
    assert visit(**small) == 255 and block_files(cache) == before
    visit(seed=8, disk_cache_size=1000)
    assert block_files(cache) == before
    for seed in range(8, 12):
        visit(seed=seed, **small)
    assert len(block_files(cache)) <= 5


def test_what_is_not_ours_is_left_alone(visit, start, cache, tmp_path):
    visit()
    strangers = [cache / "blocks-v1" / "lora.safetensors", cache / "windows-v1" / "a.part", cache / "x.safetensors"]
    for file in strangers:
        file.write_text("mine")
    (cache / "blocks-v1" / f"{'0' * 64}.safetensors").symlink_to(tmp_path / "nowhere")
    (tmp_path / "link").symlink_to(tmp_path / "not yet")
    assert (visit(), visit(cache_dir=tmp_path / "link")) == (255, 0)
    with start() as engine:
        Chat(engine).clear()
    assert all(file.read_text() == "mine" for file in strangers)


def test_a_key_clears_its_files_of_every_model_and_expiry_takes_them_too(visit, start, cache):
    visit(key="a"), visit(key="b")
    with start(quantization="int8") as engine:
        engine.clear_cache("a")
        assert len(block_files(cache)) == 4
    assert (visit(key="b"), visit(key="a")) == (255, 0)
    with start(quantization="int8", cache_ttl=0.01):
        eventually(lambda: not block_files(cache))


def test_a_clear_that_the_disk_refuses_is_an_error_until_it_works(start, cache, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    with start() as engine, in_thread(Chat(engine)) as url:
        httpx.post(f"{url}/v1/completions", json={"prompt": random_tokens(256), "max_tokens": 1})
        eventually(lambda: len(block_files(cache)) == 4)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "unlink", read_only)
            for _ in range(2):
                refused = httpx.delete(f"{url}/cache")
                assert refused.status_code == 500 and "Read-only file system" in refused.text
        assert httpx.delete(f"{url}/cache").is_success and not block_files(cache)


def test_folders_that_are_deleted_are_made_again(start, cache, tmp_path):
    other = [{"role": "user", "content": "Something else. " * 20}]
    with start() as engine:
        chat = Chat(engine)
        chat.observers.append(SessionRecorder(tmp_path / "recorded"))
        take_turn(chat, HELLO)
        eventually(lambda: len(block_files(cache)) == 3)
        for folder in (cache, tmp_path / "recorded"):
            shutil.rmtree(folder)
        take_turn(chat, other)
    assert len(list((tmp_path / "recorded").iterdir())) == 1
    with start() as engine:
        report = take_turn(Chat(engine), other)[1][-1].report
    assert (report.turn, report.computed_tokens) == ("warm", 1)


def test_a_damaged_database_costs_its_records_and_nothing_else(start, cache, caplog):
    reports = []
    for damage in (True, False, False):
        with start() as engine:
            reports.append(take_turn(Chat(engine), HELLO)[1][-1].report)
        if damage:
            (cache / "records-v2.sqlite3").write_bytes(b"not a database" * 999)
    assert [(report.turn, report.computed_tokens == 1) for report in reports[1:]] == [("cold", True), ("warm", True)]
    assert "damaged" in caplog.text


def test_a_stored_block_that_a_longer_one_covers_leaves_no_file_behind(start, cache):
    prompt, aside = random_tokens(30), cache.with_name("aside")
    for length in (20, 30):
        with start() as engine:
            joined(engine.generate(Request(prompt[:length], Sampling(max_tokens=1), Scope("key"))))
        shutil.copytree(cache, aside) if length == 20 else shutil.copytree(aside, cache, dirs_exist_ok=True)
    assert len(block_files(cache)) == 2
    with start() as engine:
        engine.clear_cache("key")
    assert not block_files(cache)
