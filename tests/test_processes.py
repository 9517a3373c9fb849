"""`hotzone serve` is two processes, and neither outlives the other."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import eventually, serving

ENDLESS = {"prompt": [1], "max_tokens": 1000, "ignore_eos": True, "n": 128, "stream": True}


@pytest.fixture
def serve(tiny_model):
    def started(setup="", **options):
        """`setup` is Python that runs in the HTTP process first."""
        program = f"import sys; sys.path[:0] = {sys.path}\n{setup}\nfrom hotzone.server.cli.main import app; app()"
        return serving(tiny_model(), "--kv-cache-memory", "4MB", command=[sys.executable, "-c", program], **options)

    return started


def core_of(server):
    (core,) = psutil.Process(server.process.pid).children()
    return core


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def last_words_of_a_stream(server, meanwhile):
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(server.http.post, "/v1/completions", json=ENDLESS)
        eventually(lambda: server.metric("hotzone_generated_tokens_total"))
        meanwhile()
        return stream.result().text[-300:]


def test_if_the_core_is_killed_requests_get_an_error_and_the_server_ends_with_one(serve):
    with serve() as server:
        core = core_of(server)
        libraries = [{one.path for one in process.memory_maps()} for process in (core.parent(), core)]
        assert [any("libtorch" in path for path in own) for own in libraries] == [False, True]
        assert "killed by SIGKILL" in last_words_of_a_stream(server, core.kill)
        assert server.process.wait(60) == 1
        said = server.log.read_text()
    assert said.endswith("hotzone: the engine died: its process was killed by SIGKILL\n") and "Traceback" not in said


def test_if_the_http_process_is_killed_the_core_ends(serve):
    with serve() as server:
        core = core_of(server)
        server.process.kill()
        eventually(lambda: has_ended(core))


def test_a_core_that_alone_is_told_to_end_takes_the_server_with_it(serve):
    with serve() as server:
        (core := core_of(server)).terminate()
        assert server.process.wait(60) == 1 and has_ended(core)


def load_with_a_device_that_gets_lost(settings):
    from hotzone.server.engine.loading import load

    loaded = load(settings)
    forward = loaded.runner.model.forward

    def failing(batch, *rest):
        if 7 in batch.tokens:
            loaded.runner.model.forward = lambda *_: 1 / 0
        return forward(batch, *rest)

    loaded.runner.model.forward = failing
    return loaded


def test_if_every_forward_pass_fails_both_processes_end_with_an_error(serve):
    setup = (
        "import functools, test_processes; from hotzone.server.engine import hosts\n"
        "loader = test_processes.load_with_a_device_that_gets_lost\n"
        "hosts.CoreProcess = functools.partial(hosts.CoreProcess, loader=loader)"
    )
    with serve(setup) as server:
        core, reply = core_of(server), server.http.post("/v1/completions", json={"prompt": [7], "max_tokens": 9})
        assert reply.status_code == 500 and "division by zero" in reply.text
        assert server.process.wait(60) == 1 and has_ended(core)


def test_when_the_time_after_sigterm_runs_out_clients_are_told_and_the_log_gets_one_line(serve):
    with serve("from hotzone.server.api import connections; connections.DRAIN_SECONDS = 0") as server:
        core = core_of(server)

        def stop_as_a_supervisor_does():
            core.send_signal(signal.SIGSTOP)  # However fast the machine is, the reply cannot end first.
            for process in (server.process.pid, core.pid):
                os.kill(process, signal.SIGTERM)

        assert "the server is shutting down" in last_words_of_a_stream(server, stop_as_a_supervisor_does)
        core.resume()
        assert server.process.wait(60) == 0 and has_ended(core)
        said = server.log.read_text()
    assert said.count("still in progress") == 1 and "Traceback" not in said


def test_a_second_ctrl_c_ends_the_requests_at_once_and_without_a_traceback(serve):
    with serve("from hotzone.server.api import connections; connections.DRAIN_SECONDS = 9999") as server:
        core = core_of(server)

        def press_twice():
            core.send_signal(signal.SIGSTOP)
            server.process.send_signal(signal.SIGINT)
            eventually(lambda: "Ctrl-C again" in server.log.read_text())
            server.process.send_signal(signal.SIGINT)

        assert "the server is shutting down" in last_words_of_a_stream(server, press_twice)
        core.resume()
        server.process.wait(60)
        assert has_ended(core) and "Traceback" not in server.log.read_text()
