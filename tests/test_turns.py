"""Compression in front of the real engine, and the report on each turn."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from hotzone.compression import pipeline
from hotzone.compression.memos import MemoStore
from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.policy import Policy
from hotzone.kernels.spans import Span
from hotzone.server.chat.reply.events import Text
from hotzone.server.chat.service import Chat
from hotzone.server.chat.types import ChatRequest
from hotzone.server.engine.request import Sampling
from hotzone.server.engine.scheduling.costs import CostMeter, Costs
from hotzone.server.measure.sessions import SAMPLE, read_sessions
from support import agent_session, numbered, real_template, source_file, take_turn, tool

SHARED = Path(__file__).parents[2] / "shared" / "sessions"
WORK = [("cat a.py", source_file(20)), *((f"echo {n}", f"done {n}") for n in range(5))]
TOOLS = [tool("bash", command="string")]


@pytest.fixture
def chat(quick_engine, monkeypatch):
    quick_engine.clear_cache()
    monkeypatch.setattr(quick_engine, "costs", lambda: None)
    return Chat(quick_engine, real_template("qwen2_5"))


def report(chat, messages, tools=TOOLS, **options):
    return take_turn(chat, messages, tools, **options)[1][-1].report


def work(steps, **options):
    return agent_session(*WORK[:steps], **options)


def test_a_first_turn_is_new_and_the_next_is_warm(chat):
    first, second = report(chat, work(1)), report(chat, work(2))
    assert (first.turn, first.miss.reason, first.hot_tokens) == ("cold", "new", 0)
    assert (second.turn, second.miss, second.hot_tokens) == ("warm", None, first.prompt_tokens)
    assert second.reused_tokens == second.prompt_tokens - second.computed_tokens == first.prompt_tokens
    assert second.reused_bytes == second.reused_tokens * 2 * 32 * 4


def test_an_echoed_reply_is_part_of_the_hot_zone(chat):
    word = chat.engine.tokenizer.encode(" go")[0]
    _, events = take_turn(chat, work(0), sampling=Sampling(max_tokens=5, logit_bias={word: 100}))
    reply = {"role": "assistant", "content": "".join(event.text for event in events if isinstance(event, Text))}
    following = report(chat, [*work(0), reply, {"role": "user", "content": "More."}], None)
    assert following.hot_tokens == following.reused_tokens == events[-1].report.prompt_tokens + 4


def edited(messages, index):
    return [{**message, "content": "Something else."} if n == index else message for n, message in enumerate(messages)]


@pytest.mark.parametrize(
    ("messages", "tools", "reason", "index", "words"),
    [
        (work(4), [*TOOLS, tool("web_search")], "tools_changed", None, "tool web_search was added: "),
        (edited(work(4), 0), TOOLS, "system_changed", 0, "system prompt"),
        (edited(work(4), 1), TOOLS, "message_changed", 1, "message 1 (user)"),
        (edited(work(4), 3), TOOLS, "message_changed", 3, "message 3 (tool)"),
        (edited(work(4), 7), TOOLS, "message_changed", 7, "message 7 (tool)"),
    ],
)
def test_a_change_by_the_client_is_named(chat, messages, tools, reason, index, words):
    before = [report(chat, work(steps)) for steps in range(4)][-1]
    after = report(chat, messages, tools)
    assert (after.turn, after.miss.reason, after.miss.message) == ("changed", reason, index)
    assert after.reused_tokens < after.hot_tokens == min(before.prompt_tokens, after.prompt_tokens - 1)
    assert words in after.miss.detail


def test_a_template_that_drops_reasoning_is_named(quick_engine):
    chat, messages = Chat(quick_engine, real_template("qwen3")), work(1)
    messages[2]["reasoning_content"] = "I should read the file."
    report(chat, messages)
    after = report(chat, [*messages, {"role": "assistant", "content": "Done."}, {"role": "user", "content": "Next."}])
    assert (after.turn, after.miss.reason) == ("changed", "template_rewrote")


def test_other_folds_after_a_restart_are_named(chat):
    exchanges = [("cat -n a.py", numbered(source_file(9))), ("pwd", "/")]
    report(chat, agent_session(exchanges[0]))
    restarted = Chat(chat.engine, real_template("qwen2_5"), policy=Policy(added=["gutters"]))
    restarted.store.database = chat.store.database
    miss = report(restarted, agent_session(*exchanges)).miss
    assert miss.reason == "recompacted" and "folds" in miss.detail


@pytest.mark.parametrize("mode", [Mode.TOKEN, Mode.AUTO])
def test_a_chat_without_tools_is_not_offered_retrieval(chat, mode):
    def prompt(messages, tools, mode):
        return take_turn(chat, messages, tools, mode=mode)[0].prompt.text

    assert prompt(work(0), None, mode) == prompt(work(0), None, Mode.OFF)
    assert "hotzone_retrieve" in prompt(work(0), TOOLS, mode) and "hotzone_retrieve" in prompt(work(1), None, mode)


def test_token_mode_recompacts(chat):
    reports = [report(chat, work(steps), mode=Mode.TOKEN) for steps in range(1, 5)]
    assert [(r.miss.reason, r.miss.message) for r in reports[1:] if r.miss] == [("recompacted", 3)]
    assert reports[-1].prompt_tokens < reports[-2].prompt_tokens


def test_auto_rewrites_only_once_the_cache_is_cold_and_then_keeps_that_form(chat):
    warm = [report(chat, work(steps), mode=Mode.AUTO) for steps in range(1, 5)]
    assert [r.turn for r in warm[1:]] == ["warm"] * 3
    chat.engine.clear_cache()
    cold, following = (report(chat, work(steps), mode=Mode.AUTO) for steps in (5, 6))
    assert (cold.turn, cold.miss.reason) == ("cold", "evicted")
    assert cold.prompt_tokens < warm[-1].prompt_tokens
    assert (following.turn, following.reused_tokens) == ("warm", cold.prompt_tokens)


@pytest.mark.parametrize("pressure", ["decoding is dear", "it would not fit"])
def test_auto_gives_up_a_warm_cache_when_that_pays(chat, monkeypatch, pressure):
    before = [report(chat, work(steps), mode=Mode.AUTO) for steps in range(1, 4)][-1]
    if pressure == "decoding is dear":
        monkeypatch.setattr(chat.engine, "costs", lambda: Costs(0, token=1e-4, pair=0, carried=1e-5))
    else:
        monkeypatch.setattr(chat.engine, "context", before.prompt_tokens)
    after = report(chat, work(4), mode=Mode.AUTO)
    assert after.miss.reason == "recompacted" and after.prompt_tokens < before.prompt_tokens


def test_the_cost_meter_recovers_the_costs_of_its_steps(fixed_costs):
    meter, observe = CostMeter(), fixed_costs
    for context in range(0, 9000, 300):
        for count in (64, 512):
            observe(meter, [Span([0] * count, context, [])], 0.01 + count * (1e-3 + 2e-7 * (context + count / 2)))
        observe(meter, [Span([0], context, [])], 0.011 + 1e-6 * context)
    assert meter.costs == pytest.approx(Costs(0.01, 1e-3, 2e-7, 1e-6), rel=0.01)


def test_branches_and_interleaved_conversations_stay_warm(chat):
    for steps in (1, 2):
        report(chat, work(steps))
        report(chat, work(steps, system="Be kind."))
    branch = agent_session(WORK[0], ("pwd", "/"))
    for messages in (branch, work(3, system="Be kind."), work(3), agent_session(WORK[0], ("pwd", "/"), ("id", "0"))):
        turn = report(chat, messages)
        assert turn.turn == "warm" and turn.reused_tokens >= turn.hot_tokens > 1000
    assert report(chat, work(0, task="Another task.")).miss.reason == "new"


def test_parallel_results_are_matched_to_their_calls_in_any_order(chat):
    data = json.dumps([{"name": f"file {n}", "size": n} for n in range(9)], indent=2)
    messages = agent_session(("cat a.json", data), ("curl api", data.replace("name", "key")))
    messages[2]["tool_calls"] += messages[4]["tool_calls"]
    prompt = take_turn(chat, [*messages[:3], messages[5], messages[3]])[0].prompt.text
    assert data in prompt and '{"key":"file 3","size":3}' in prompt


@pytest.mark.parametrize("file", [SAMPLE, *sorted(SHARED.glob("*-01.json"))], ids=lambda file: file.stem)
def test_in_cache_mode_each_prompt_extends_the_last_even_across_restarts(chat, file):
    (session,) = read_sessions(file)
    last = []
    for number, end in enumerate(session.turns()):
        if number % 3 == 2:
            chat.store.clear(None)
        turn, events = take_turn(chat, session.messages[:end], session.tools)
        assert list(turn.prompt.tokens[: len(last)]) == last
        assert events[-1].report.reused_tokens >= len(last)
        last = list(turn.prompt.tokens)
    assert (
        len(last)
        < turn.original_tokens
        == report(chat, session.messages[:end], session.tools, mode=Mode.OFF).prompt_tokens
    )


def test_a_warm_turn_tokenises_and_compresses_only_what_is_new(chat, monkeypatch):
    report(chat, work(1))
    seen, encode = [], chat.template.control_tokens.pieces
    monkeypatch.setattr(
        chat.template.control_tokens, "pieces", lambda text, *rest: seen.append(text) or encode(text, *rest)
    )
    monkeypatch.setattr(pipeline, "open_result", lambda text, call: seen.append(text))
    report(chat, work(2))
    assert seen and not any("step_3" in text for text in seen)


def test_rendering_makes_no_record(chat):
    chat.prepare(ChatRequest(read_conversation(work(2))), read_only=True)
    assert not chat.store.memos.sizes.total() and not chat.store.database.select("SELECT * FROM records")


def test_a_compressor_that_fails_leaves_the_text_and_is_counted(chat, monkeypatch):
    monkeypatch.setattr(pipeline, "open_result", lambda *_: 1 / 0)
    turn, _ = take_turn(chat, agent_session(("make", "cc\n" * 99)))
    assert "cc\n" * 99 in turn.prompt.text and chat.preparer.compressor_failures == 1


def test_each_owners_memos_are_bounded_and_kept_apart():
    store = MemoStore(quota=20_000)
    store.of("b").put(0, value="kept", size=1000)
    for number in range(100):
        store.of("a").put(number, value=number, size=1000)
    assert store.sizes["a"] <= 20_000
    assert [store.of(owner).get(key) for owner in "ab" for key in (0, 99)] == [None, 99, "kept", None]


def test_the_library_needs_no_torch():
    script = "import sys; from hotzone.compression import compress; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_observer_that_fails_does_not_cost_the_reply(chat, caplog):
    seen = []
    chat.observers += [lambda finished: 1 / 0, seen.append]
    assert report(chat, work(0)) == seen[0].report and "ZeroDivisionError" in caplog.text
