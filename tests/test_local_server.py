"""What people expect of a local server: browser clients, sampling defaults, a version, and a trace of refusals."""

import json
import re
import socket
from collections import Counter
from dataclasses import replace
from importlib.metadata import version

import httpx
import pytest
from steering import in_thread
from typer.testing import CliRunner

from hotzone.server.api.access import Access
from hotzone.server.chat.service import Chat
from hotzone.server.cli.json_flags import read_generation_config, read_origins
from hotzone.server.cli.main import app
from support import Served

PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def guarded(quick_engine):
    origins = read_origins([json.dumps([PAGE + "/", "HTTPS://chat.example:443"]), "vscode-webview://*,http://[::1]:5"])
    with in_thread(Chat(quick_engine), Access(["key"], origins=origins)) as url:
        yield Served(url)


@pytest.mark.parametrize("origin", [PAGE, "https://chat.example", "vscode-webview://abc", "http://[::1]:5"])
def test_a_page_of_an_allowed_origin_can_read_replies_and_errors(guarded, origin):
    page = {"origin": origin, "sec-fetch-site": "cross-site", "sec-fetch-mode": "cors"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    replies = [
        guarded.http.options("/v1/chat/completions", headers=page | asking),
        guarded.http.get("/v1/models", headers=page | {"authorization": "Bearer key"}),
        guarded.http.get("/v1/models", headers=page),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {origin}


@pytest.mark.parametrize("origin", [PAGE + "0", "https://chat.example.org", "null"])
def test_any_other_page_is_told_how_to_allow_it(guarded, origin):
    reply = guarded.http.get("/v1/models", headers={"origin": origin, "authorization": "Bearer key"})
    assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers
    assert f"--allowed-origins {origin}" in reply.text


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--allowed-origins", "localhost:3000", "such as http://localhost:3000"),
        ("--allowed-origins", '["http://a/path"]', "http://a/path"),
        ("--allowed-origins", "[*]", "not valid JSON"),
        ("--override-generation-config", "[]", "a JSON object"),
        ("--override-generation-config", '{"num_beams": 2}', "num_beams"),
        ("--override-generation-config", '{"top_k": 0.5}', "top_k must be a whole number"),
        ("--override-generation-config", '{"top_p": 2}', "top_p must be between 0 and 1"),
    ],
)
def test_a_bad_value_is_named_before_a_model_is_loaded(flag, value, cause):
    result = CliRunner().invoke(app, ["serve", "no/model", "--port", "0", flag, value])
    assert result.exit_code == 1 and flag in result.output and cause in result.output


def test_overrides_are_defaults_and_max_new_tokens_a_limit(steered, quick_engine, monkeypatch):
    overrides = read_generation_config('{"temperature": 0, "max_new_tokens": 4}')
    monkeypatch.setattr(quick_engine, "defaults", replace(quick_engine.defaults, **overrides))

    def texts(**fields):
        reply = steered.openai.completions.create(model="m", prompt="Hello", n=2, seed=0, max_tokens=50, **fields)
        assert reply.usage.completion_tokens == 8
        return {choice.text for choice in reply.choices}

    assert (len(texts()), len(texts(temperature=1))) == (1, 2)


def test_a_model_that_states_no_sampling_is_kept_from_the_long_tail(quick_engine):
    assert (quick_engine.defaults.temperature, quick_engine.defaults.min_p) == (0.8, 0.05)


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"hotzone {version('hotzone')}\n"


def test_every_refusal_is_logged_and_counted(guarded, quick_engine, caplog, monkeypatch):
    monkeypatch.setattr(quick_engine, "context", 20)
    key = {"authorization": "Bearer key"}

    def counts():
        samples = re.findall(
            r'hotzone_refusals_total{status="(\d+)"} (\S+)', guarded.http.get("/metrics", headers=key).text
        )
        return Counter({int(status): float(count) for status, count in samples})

    before = counts()
    long = {"messages": [{"role": "user", "content": "word " * 20}]}
    guarded.http.post("/v1/chat/completions", json=long, headers=key | {"x-session-id": "mine"})
    guarded.http.get("/v1/models")
    guarded.http.get("/v1/models", headers={"origin": "http://other"})
    guarded.http.get("/no%0Awhere%1B[2J", headers=key)
    with socket.create_connection(("127.0.0.1", httpx.URL(guarded.url).port)) as client:
        client.sendall(b"nonsense\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 400")
    assert counts() - before == {400: 2, 401: 1, 403: 1, 404: 1}
    lines = [record.getMessage() for record in caplog.records if record.name == "hotzone"]
    assert len(lines) == 5 and all(line.isprintable() for line in lines)
    assert re.fullmatch(r"POST \S+ refused with 400: prompt is too long.*; conversation \w{8}; session mine", lines[0])


@pytest.mark.parametrize("client", ["claude-code", "codex", "opencode", "pi"])
def test_connect_gives_each_client_a_session_of_its_own(steered, client):
    texts = [CliRunner().invoke(app, ["connect", client, "--url", steered.url]).stdout for _ in range(2)]
    assert len({re.search(r"X-Session-ID\W+(hotzone-\w+)", text)[1] for text in texts}) == 2


def test_a_star_that_ends_a_host_lets_in_no_other_domain():
    access = Access(origins=["http://localhost*", "http://10.0.*.*:3000", "https://*.example.com"])
    assert all(map(access.allows, ["http://localhost:81", "http://10.0.1.2:3000", "https://a.b.example.com"]))
    assert not any(map(access.allows, ["http://localhost.example.org", "http://10.0.example.org:3000"]))


def test_a_pattern_with_the_default_port_lets_in_no_other_port():
    access = Access(origins=read_origins(["http://*:80", "https://[::1]:443"]))
    assert all(map(access.allows, ["http://example.org", "https://[::1]"]))
    assert not any(map(access.allows, ["http://example.org:81", "https://example.org", "https://[::1]:80"]))
