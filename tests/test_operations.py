"""A server that can be trusted: keys, origins, limits, odd input, and its end."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from steering import in_thread
from typer.testing import CliRunner

from hotzone.server.api import access, limits
from hotzone.server.api.access import Access
from hotzone.server.chat.service import Chat
from hotzone.server.cli.main import app
from support import Served, agent_session, eventually, serving

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello there. " * 40}], "max_tokens": 1}


@pytest.fixture(scope="module")
def keyed(quick_engine):
    with in_thread(Chat(quick_engine), Access(["alpha", "beta"], max_requests=2)) as url:
        yield Served(url)


def test_every_route_but_health_needs_a_key(keyed):
    paths = keyed.http.get("/openapi.json", headers={"x-api-key": "alpha"}).json()["paths"]
    for path, methods in {**paths, "/openapi.json": ["get"]}.items():
        for method in methods:
            status = keyed.http.request(method, path, headers={"authorization": "Bearer wrong"}).status_code
            assert status == (200 if path == "/health" else 401)
    assert keyed.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"


def test_keys_share_nothing_and_see_and_clear_only_their_own(keyed):
    alpha, beta = {"authorization": "Bearer alpha"}, {"x-api-key": "beta"}

    def turn(key, **body):
        report = keyed.http.post(CHAT, json=HELLO | body, headers=key).json()["hotzone"]
        return report["turn"], report["reused_tokens"] > 0

    assert turn(alpha) == ("cold", False)
    assert keyed.http.get("/cache", headers=beta).json()["tiers"]["device"]["blocks"]["cached"] == 0
    assert turn(beta) == turn(alpha, cache_salt="s") == ("cold", False)
    keyed.http.delete("/cache", headers=beta)
    assert (turn(alpha), turn(beta)) == (("warm", True), ("cold", False))
    metrics = keyed.http.get("/metrics", headers=alpha).text
    assert "alpha" not in metrics and access._owner("alpha") not in metrics


def test_too_many_requests_get_429_with_retry_after(keyed):
    endless = {
        "json": HELLO | {"max_tokens": 40000, "ignore_eos": True, "stream": True},
        "headers": {"x-api-key": "alpha"},
    }
    with keyed.http.stream("POST", CHAT, **endless), keyed.http.stream("POST", CHAT, **endless):
        refused = keyed.http.post(CHAT, **endless)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    eventually(lambda: keyed.http.post(CHAT, json=HELLO, headers={"x-api-key": "alpha"}).is_success)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://example.org"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}, 403),
        ({"host": "rebound.example.org", "origin": "http://rebound.example.org"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_pages_of_other_origins_are_refused(steered, headers, status):
    for response in (steered.http.post(CHAT, json=HELLO, headers=headers), steered.http.get("/cache", headers=headers)):
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers


def test_beyond_loopback_a_key_is_needed():
    result = CliRunner().invoke(app, ["serve", "--host", "0.0.0.0", "--port", "0"])
    assert result.exit_code == 1 and "--allow-unauthenticated" in result.stderr


def post(server, text):
    return server.http.post(CHAT, content=text, headers={"content-type": "application/json"})


def test_limits_are_refused_with_their_cause(steered, monkeypatch):
    huge_schema = {"type": "json_schema", "json_schema": {"schema": {"description": "x" * 600_000}}}
    for text, words in [
        ('{"messages": ' + "[" * 150 + "]" * 150 + "}", "nested more than 100"),
        ('{"messages": ' + "[" * 100_000, "nested more than 100"),
        (json.dumps(HELLO | {"n": 500}), "n must be between 1 and 128"),
        (json.dumps(HELLO | {"response_format": huge_schema}), "500,000 characters"),
        (json.dumps({"messages": [{"role": "user", "content": "word " * 3_000_000}]}), "(counting stopped there)"),
    ]:
        response = post(steered, text)
        assert response.status_code == 400 and words in response.json()["error"]["message"]
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 2**20)
    assert post(steered, " " * 2**21).status_code == post(steered, iter([b" " * 2**20, b"{}"])).status_code == 413


def test_size_is_judged_after_compression(steered):
    response = steered.http.post(
        CHAT, json={"messages": agent_session(("make", "the same line\n" * 40_000)), "max_tokens": 1}
    )
    assert response.json()["hotzone"]["original_tokens"] > 100_000 > 200 > response.json()["usage"]["prompt_tokens"]


def test_what_agents_really_send_is_served(steered):
    messages = agent_session(
        ("cat a", "cut \ud83d"), ("cat b", "nul\x00byte"), ("true", ""), ("true", None), ("ls", "x")
    )
    messages[-2]["tool_calls"][0]["function"]["arguments"] = '{"command": "ls \\ud83d'
    messages[-4]["tool_calls"][0]["function"]["arguments"] = '{"command": "\\ud83d"}'
    body = json.dumps({"messages": messages, "max_tokens": 1})
    assert post(steered, body).status_code == 200
    rendered = steered.http.post(f"{CHAT}/render", content=body, headers={"content-type": "application/json"}).json()
    assert "cut \ufffd" in rendered["prompt"] and "nul\x00byte" in rendered["prompt"]


def test_cache_control_marks_cover_their_prefix(steered, quick_engine):
    def marked(text, **mark):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral", **mark}}]

    steered.http.delete("/cache")
    messages = [{"role": "user", "content": marked("b " * 128)}, {"role": "user", "content": "c " * 128}]
    steered.http.post(
        "/v1/messages", json={"system": marked("a " * 100, ttl="1h"), "messages": messages, "max_tokens": 1}
    )
    quick_engine.stats()  # Its answer comes after the core has let go of the blocks.
    lifetimes = sorted(
        block.lifetime
        for block in quick_engine.host.loaded.core.cache.managers[0].pool.blocks
        if block.belongs_to(None)
    )
    assert lifetimes == [0, 0, 300, 300, 3600, 3600]


def test_sigterm_drains_and_saves(tiny_model, tmp_path):
    options = [tiny_model(), "--kv-cache-memory", "4MB", "--cache-dir", tmp_path]
    body = {"prompt": list(range(200)), "max_tokens": 800, "ignore_eos": True, "n": 8}
    with serving(*options) as server, ThreadPoolExecutor() as threads:
        reply = threads.submit(server.http.post, "/v1/completions", json=body)
        eventually(lambda: server.metric("hotzone_generated_tokens_total"))
        server.process.send_signal(signal.SIGTERM)
        assert reply.result().json()["usage"]["completion_tokens"] == 8 * 800
        assert server.process.wait(60) == 0
    with serving(*options) as server:
        usage = server.http.post("/v1/completions", json=body | {"max_tokens": 1, "n": 1}).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 199
