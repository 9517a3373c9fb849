"""No client can make the server work, or hold memory, without bound."""

import json
import random
import socket
import sys
import threading
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from select import select
from unittest.mock import Mock

import httpx
import pytest
from steering import in_thread
from transformers.utils.chat_template_utils import render_jinja_template

from hotzone.compression import compress, forms
from hotzone.compression.conversation import ConversationError, parse_json
from hotzone.compression.folds.catalogue import FOLDS
from hotzone.compression.folds.floor import surviving_words
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.pacing import checkpoint
from hotzone.compression.pipeline import open_result
from hotzone.compression.policy import Policy
from hotzone.models import tokenizer as tokenizing
from hotzone.models.control_tokens import ControlTokens
from hotzone.models.loading.hub import locate
from hotzone.models.tokenizer import byte_tokenizer, encode_raw, load_tokenizer
from hotzone.server.api import connections, limits
from hotzone.server.api.access import Access
from hotzone.server.chat.prompt import limits as prompt_limits
from hotzone.server.chat.prompt.scans import with_early_exits
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.service import Chat
from hotzone.server.engine.settings import DEFAULT_MODEL
from hotzone.server.measure.sessions import SAMPLE, read_sessions
from support import SMOL, agent_session, eventually, real_template, source_file, tool

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}
SHARED = Path(__file__).parents[2] / "shared" / "sessions"
ROWS = [{"id": n, "name": f"host{n}", "up": True} for n in range(60_000)]


@pytest.mark.parametrize("indent", [None, 2])
def test_what_can_never_fit_is_refused_before_it_is_compressed(steered, monkeypatch, indent):
    monkeypatch.setattr(forms, "compress_result", lambda *_: 1 / 0)
    reply = steered.http.post(CHAT, json={"messages": agent_session(("curl api", json.dumps(ROWS, indent=indent)))})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_what_an_elision_can_make_fit_is_served(steered):
    log = "".join(f"worker {n % 7} finished job {n} in time\n" for n in range(30_000))
    body = {"messages": agent_session(("make", log)), "max_tokens": 1}
    assert [steered.http.post(CHAT, json=body | {"compression": mode}).status_code for mode in ("cache", "token")] == [
        400,
        200,
    ]


@pytest.mark.parametrize("file", [SAMPLE, *sorted(SHARED.glob("*.json"))], ids=lambda file: file.stem)
def test_the_words_that_are_counted_do_survive_every_fold(file):
    (session,) = read_sessions(file)

    def words(messages):
        results = (
            open_result(one.content, None)[0] for one in read_conversation(messages).messages if one.role == "tool"
        )
        return sum(1 for _ in surviving_words(results))

    # Lines that a reference replaces stand in another result or in a call, and a refusal takes twice the context.
    assert words(session.messages) <= 1.5 * words(compress(session.messages, folds=FOLDS))


def test_a_client_that_leaves_stops_the_preparation_of_its_request(quick_engine):
    began, stopped = threading.Event(), threading.Event()

    def endless(text):
        began.set()
        try:
            while True:
                checkpoint()
        finally:
            stopped.set()

    with in_thread(Chat(quick_engine, policy=Policy(compressor=endless))) as url:
        for path in (CHAT, f"{CHAT}/render", "/context"):
            with upload(url, path, json.dumps({"messages": agent_session(("make", "x" * 99))}).encode()):
                assert began.wait(60)
                assert httpx.post(url + CHAT, json=HELLO, timeout=60).is_success
            assert stopped.wait(60)
            began.clear(), stopped.clear()


def calls_made(work):
    """It stands for time, and is the same on every machine."""
    calls = []
    sys.setprofile(lambda *_: calls.append(1))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_file_that_is_read_again_takes_linear_work_though_all_its_lines_and_numbers_are_alike():
    def calls(lines):
        return calls_made(partial(compress, agent_session(*[("cat -n a.py", "12\tpass\n" * lines)] * 2)))

    assert calls(2000) < 4.2 * calls(500)


def upload(url, path, body, length=None):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", httpx.URL(url).port))
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    client.sendall(f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body)
    client.settimeout(60)
    return client


def test_stalled_uploads_keep_no_one_out_and_are_ended(quick_engine, monkeypatch):
    with in_thread(Chat(quick_engine), Access(max_requests=2)) as url:
        with ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(upload(url, CHAT, b"{", length=99))
            assert httpx.post(url + CHAT, json=HELLO, timeout=60).is_success
        monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
        with upload(url, CHAT, b"{", length=99) as stalled:
            assert stalled.recv(99).startswith(b"HTTP/1.1 408")
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60) as silent:
            assert silent.recv(99) == b""


def test_a_stream_that_is_never_read_is_ended(steered, quick_engine, monkeypatch):
    cancelled = 'hotzone_requests_total{outcome="cancelled",route="/v1/completions"}'
    before, body = steered.metric(cancelled), {"prompt": "Hi", "max_tokens": 40_000, "n": 16, "logprobs": 20}
    monkeypatch.setattr(connections, "STALL_SECONDS", 1)
    with upload(steered.url, "/v1/completions", json.dumps(body | {"stream": True, "ignore_eos": True}).encode()):
        eventually(lambda: steered.metric(cancelled) > before and not quick_engine.stats().running)


def test_large_bodies_share_one_allowance_which_small_ones_do_not_need(steered, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_BODY_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 9000)
    large = HELLO | {"padding": "x" * 8000}
    with upload(steered.url, CHAT, b" " * 8000, length=8001):
        assert steered.http.post(CHAT, json=large).is_success
    with steered.http.stream("POST", CHAT, json=large | {"max_tokens": 40_000, "ignore_eos": True, "stream": True}):
        assert steered.http.post(CHAT, json=large).status_code == 429
        assert steered.http.post(CHAT, json=HELLO).is_success
    eventually(lambda: steered.http.post(CHAT, json=large).is_success)


def test_unfinished_uploads_count_towards_the_memory_for_bodies(steered, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES_OF_A_KEY", 9000)
    with (
        upload(steered.url, CHAT, b" " * 5000, length=9999) as one,
        upload(steered.url, CHAT, b" " * 5000, length=9999) as other,
    ):
        (refused, *_), _, _ = select([one, other], [], [], 60)
        assert refused.recv(99).startswith(b"HTTP/1.1 429")


def test_a_client_is_cut_off_only_when_it_has_read_nothing_since_the_last_look():
    protocol = connections.TimedProtocol.__new__(connections.TimedProtocol)
    protocol.loop, protocol.transport, protocol.flow = Mock(), Mock(), Mock()
    protocol.transport.get_write_buffer_size.side_effect = [900, 500, 499, 499]
    protocol.pause_writing()
    for _ in range(3):
        protocol.transport.abort.assert_not_called()
        _, look, *arguments = protocol.loop.call_later.call_args.args
        look(*arguments)
    protocol.transport.abort.assert_called_once()


def test_a_prompt_that_fits_is_served_though_its_original_is_too_long_to_count(steered, monkeypatch):
    monkeypatch.setattr(prompt_limits, "MAX_TOKENS", 3000)
    reply = steered.http.post(CHAT, json=HELLO | {"messages": agent_session(("make", "the same line\n" * 999))})
    assert reply.json()["hotzone"]["original_tokens"] == 3000


@pytest.mark.parametrize("limit", ["MAX_CHARACTERS", "MAX_TOKENS"])
def test_every_route_that_tokenises_has_its_limits(steered, monkeypatch, limit):
    monkeypatch.setattr(prompt_limits, limit, 500)
    messages = [{"role": "user", "content": "word " * 999}]
    for path in (f"{CHAT}/render", "/context", "/tokenize", "/v1/messages/count_tokens"):
        for body in [{"messages": messages}] + [{"prompt": "word " * 999}] * (path == "/tokenize"):
            reply = steered.http.post(path, json=body)
            assert reply.status_code == 400 and "more than 500" in reply.text


def test_json_with_too_many_values_is_refused_but_brackets_in_strings_are_none():
    assert len(parse_json(json.dumps(['"[{,\\' * 3_000_000]))[0]) == 15_000_000
    for text in ("[" + "{}," * 300_000 + "0]", "[" + "0," * 3_000_000 + "0]"):
        with pytest.raises(ConversationError, match="200,000 objects and arrays, or 2,000,000 values"):
            parse_json(text)
    with pytest.raises(ConversationError, match="200,000 strings in arrays"):
        parse_json(json.dumps([{"content": [""] * 5000}] * 50))


def test_a_long_body_is_read_and_refused_as_a_short_one_is(steered):
    for body in (HELLO, HELLO | {"n": []}):
        short, long = (steered.http.post(CHAT, json=body | {"padding": "x" * size}).json() for size in (1, 2**19))
        assert (short.keys(), short.get("error")) == (long.keys(), long.get("error"))


@pytest.mark.parametrize("model", [SMOL, DEFAULT_MODEL])
def test_text_that_is_tokenised_in_pieces_gets_the_tokens_of_the_whole(model, monkeypatch):
    tokenizer, rng = load_tokenizer(locate(model, weights=False)), random.Random(0)
    pieces = [
        source_file(1),
        json.dumps(ROWS[:9], separators=",:"),
        "月曜日、火曜日。",
        " " * 40,
        "\n\n\n",
        "don't ",
        "123456789",
    ]
    text = "".join(rng.choices(pieces, k=1500))
    monkeypatch.setattr(tokenizing, "_PIECE", 700)
    parts = list(ControlTokens(tokenizer).pieces(text, True))
    assert len(parts) > 100 and list(chain(*parts)) == tokenizer.encode(text, add_special_tokens=False, verbose=False)
    marked = text.replace("don't", tokenizer.eos_token)
    assert list(chain(*encode_raw(tokenizer, marked, add_special_tokens=True))) == tokenizer.encode(
        marked, verbose=False
    )


def conversation_of(exchanges):
    messages = agent_session(*((f"echo {n}", "done") for n in range(exchanges)))
    messages[6:6] = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "More."}]
    return read_conversation(messages, [tool("bash", command="string")])


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v10"])
def test_gemmas_template_renders_the_same_text_in_linear_work(name, monkeypatch):
    template = ChatTemplate(byte_tokenizer(), real_template(name))

    def calls_in_rendering(exchanges):
        return calls_made(partial(template.render, conversation_of(exchanges), {}))

    assert calls_in_rendering(200) < 4.2 * calls_in_rendering(50)
    ours = template.render(conversation_of(9), {})
    monkeypatch.setattr(template, "_program", template.source)
    assert ours == template.render(conversation_of(9), {})


@pytest.mark.parametrize(
    "body",
    [
        "{% if not ns.done %}{% set ns.done = true %}{% endif %}{{ m }}",
        "{% if not ns.done %}{% set ns.done = true %}{% else %}{{ m }}{% endif %}",
        "{% if ns.done %}{{ m }}{% else %}{% set ns.done = true %}{% endif %}",
        "{% if loop.first %}{% else %}{{ m }}{% endif %}",
        "{% if not m.skip %}{{ m }}{% endif %}",
    ],
)
def test_a_loop_that_still_does_something_is_not_cut_short(body):
    source = "{% set ns = namespace(done=false) %}{% for m in messages %}" + body + "{% endfor %}"
    texts = [
        render_jinja_template([[{"skip": 1}, {}, {}]], chat_template=one)[0]
        for one in (source, with_early_exits(source))
    ]
    assert texts[0] == texts[1] != [""]


@pytest.mark.parametrize(("limit", "words"), [("MAX_MESSAGES", "3 messages"), ("MAX_LINES", "3 lines of tool results")])
def test_messages_and_lines_have_limits(steered, monkeypatch, limit, words):
    monkeypatch.setattr(prompt_limits, limit, 3)
    reply = steered.http.post(f"{CHAT}/render", json={"messages": agent_session(("ls", "a\n" * 4))})
    assert reply.status_code == 400 and f"more than {words}" in reply.text
