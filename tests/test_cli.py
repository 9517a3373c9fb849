import json
import os
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import pytest
from huggingface_hub.errors import GatedRepoError
from typer.testing import CliRunner

from hotzone.server.cli.main import app
from hotzone.server.sizes import parse_size

SMALL_BENCH = ["--context", "70", "--tokens", "3", "--streams", "2", "--runs", "1", "--json"]


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), **options)


@pytest.mark.parametrize(("text", "size"), [("512MB", 512 * 10**6), ("4GiB", 2**32), ("1.5 kib", 1536), ("70", 70)])
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_busy_port_named_in_the_environment_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", env={"HOTZONE_PORT": str(taken.getsockname()[1])})
    assert result.exit_code == 1
    assert result.stderr.count("\n") == 1 and "already in use" in result.stderr


def test_a_missing_model_gets_one_line():
    result = run("serve", "/no/such/folder", "--port", "0")
    assert result.stderr == "hotzone: /no/such/folder is neither a folder nor a model on huggingface.co\n"


def test_help_imports_nothing_heavy():
    script = (
        "import sys, hotzone.server.cli.main; assert not {'torch', 'fastapi', 'numpy', 'asyncio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_bench_measures_a_url_and_an_engine(server, tiny_model):
    for target in (["--url", f"{server.url}/v1"], [tiny_model(), "--kv-cache-memory", "4MB"]):
        (speed,) = json.loads(run("bench", *target, *SMALL_BENCH).stdout)
        assert speed["context"] == 70 and min(speed.values()) > 0


def test_the_start_says_what_is_served_and_what_to_try(server):
    said = server.log.read_text()
    for words in (
        "SmolLM2-135M",
        "cpu, in float32",
        "5,824 tokens in 255.9 MiB",
        f"{server.url}/#secret=",
        f"chat --url {server.url}",
    ):
        assert words in said


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-cache-memory", "1KB"], "raise --kv-cache-memory"),
        (["--kv-cache-memory", "900TB"], "are free beside the weights"),
        (["--record", "/dev/null/x"], "cannot record to /dev/null/x"),
        (["--gpu-memory-utilization", "90"], "such as 0.9, not 90"),
        (["--gpu-memory-utilization", "0"], "above 0"),
        (["--gpu-memory-utilization", "nan"], "above 0"),
        (["--max-num-seqs", "9", "--max-num-batched-tokens", "8"], "cannot exceed"),
    ],
)
def test_flags_that_cannot_be_served_get_one_line(tiny_model, flags, cause):
    result = run("serve", tiny_model(), "--port", "0", *flags)
    assert result.exit_code == 1 and result.stderr.count("\n") == 1 and cause in result.stderr


def test_vllms_flags_reach_the_engine(monkeypatch):
    def refuse(settings):
        raise ValueError(settings.graphs, settings.max_running, settings.token_budget, settings.gpu_memory_utilization)

    monkeypatch.setattr("hotzone.server.engine.hosts.CoreProcess", refuse)
    flags = "--enforce-eager --max-num-seqs 4 --max-num-batched-tokens 64 --gpu-memory-utilization 0.5"
    assert "(False, 4, 64, 0.5)" in run("serve", "--port", "0", *flags.split()).stderr
    assert "(True, None, None, None)" in run("serve", "--port", "0").stderr


def test_a_gated_model_gets_one_line(monkeypatch):
    def gated(*_, **__):
        raise GatedRepoError("gated", response=httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr("hotzone.models.loading.hub.snapshot_download", gated)
    result = run("bench", "owner/model")
    assert result.stderr.count("\n") == 1 and "owner/model is gated: accept its licence" in result.stderr


def test_the_hub_is_reached_with_a_timeout_of_years(tmp_path):
    script = "import hotzone.models.loading.hub, huggingface_hub; huggingface_hub.hf_hub_download('owner/model', 'a')"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as empty_hub:
        threading.Thread(target=empty_hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{empty_hub.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_ETAG_TIMEOUT": str(10**9), "HF_HUB_OFFLINE": "0"}
        result = subprocess.run([sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True)
        empty_hub.shutdown()
    assert "404" in result.stderr and "OverflowError" not in result.stderr


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (" \n", "is empty"),
        ("{{ x }}\n{% if %}", "has an error on line 2"),
        ("{{ x | shout }}", "No filter named 'shout'"),
    ],
)
def test_a_template_that_can_serve_nothing_is_refused_at_the_start(tiny_model, tmp_path, source, cause):
    (file := tmp_path / "template.jinja").write_text(source)
    result = run("serve", tiny_model(), "--port", "0", "--chat-template", file)
    assert (
        result.exit_code == 1
        and result.stderr.count("\n") == 1
        and cause in result.stderr
        and file.name in result.stderr
    )
