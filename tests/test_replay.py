import json

import pytest
from typer.testing import CliRunner

from hotzone.server.cli.main import app
from hotzone.server.measure.sessions import read_sessions
from support import agent_session, real_template, source_file

SESSION = [
    *agent_session(("cat a.py", source_file(3)), ("head a.py", source_file(3))),
    {"role": "assistant", "content": "total_2"},
]


@pytest.fixture
def replay(quick_model, tmp_path):
    (template := tmp_path / "template.jinja").write_text(real_template("qwen2_5"))

    def run(*arguments):
        options = ["--model", quick_model, "--kv-cache-memory", "20MB", "--chat-template", template]
        result = CliRunner().invoke(app, list(map(str, ["replay", *options, *arguments])))
        assert result.exit_code == 0, result.output
        return result

    return run


@pytest.fixture
def session_file(tmp_path):
    (file := tmp_path / "session.json").write_text(json.dumps(SESSION))
    return file


def test_the_sample_runs_in_every_mode_with_a_table_and_a_plot(replay, tmp_path):
    table = replay("--plot", tmp_path / "plot.png").stdout
    assert all(f"sample_session, {mode}" in table for mode in ("off", "cache", "token", "auto"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_injected_changes_and_cold_caches_show_in_the_figures(replay):
    result = json.loads(replay("--mode", "cache", "--change-at", 3, "--cold-at", 5, "--json").stdout)
    turns = result["sessions"][0]["modes"]["cache"]["turns"]
    assert [(turn["miss"] or {}).get("reason") for turn in turns[:6]] == [
        "new",
        None,
        "system_changed",
        None,
        "evicted",
        None,
    ]
    assert turns[4]["reused_tokens"] == 0
    assert result["total"]["cache"]["computed_tokens"] == sum(turn["computed_tokens"] for turn in turns)


def test_quality_scores_the_same_replies_with_and_without_compression(replay, session_file):
    total = json.loads(replay(session_file, "--mode", "cache", "--quality", "--json").stdout)["total"]
    assert total["off"]["reply_tokens"] == total["cache"]["reply_tokens"] > 0
    assert total["off"]["reply_nll"] != total["cache"]["reply_nll"] > 0
    assert (total["cache"]["facts"], total["cache"]["recall"]) == (1, 1)


def test_a_long_session_is_cut_with_a_note(replay):
    result = replay("--max-model-len", 2000, "--json")
    (session,) = json.loads(result.stdout)["sessions"]
    assert f"cut after {session['replayed_turns']} of 8 turns" in result.stderr
    assert {len(run["turns"]) for run in session["modes"].values()} == {session["replayed_turns"]}


def test_another_server_can_be_replayed_against(replay, server, session_file):
    total = json.loads(replay(session_file, "--url", server.url, "--mode", "cache", "--json").stdout)["total"]["cache"]
    assert total["preservation"] == total["recall"] == 1
    assert total["prompt_tokens"] < total["original_tokens"]
    assert server.metric("hotzone_chat_preserved_tokens_total") >= total["hot_tokens"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + json.dumps({"messages": SESSION}, indent=1).replace("\n", "\r\n"),
        "\n\n".join(map(json.dumps, SESSION)) + "\n",
        json.dumps({"messages": SESSION, "tools": None}) + "\r\n" + json.dumps(SESSION),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, text):
    (file := tmp_path / "s.jsonl").write_bytes(text.encode())
    assert all(session.messages == SESSION for session in read_sessions(file))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'{"role": "user"}\n\n{"role": ', "line 3: not valid JSON"),
        (b'{"role": "user"}\n{"role": "robot"}', r"line 2: messages\[1\].role"),
        (b"[\n\xff]", "line 2: not UTF-8"),
        (b'{"turns": []}', "line 1: messages must be an array"),
        (b"", "line 1: the file is empty"),
    ],
)
def test_an_unreadable_file_gets_its_name_line_and_cause(tmp_path, data, words):
    (file := tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(ValueError, match=f"bad.json, {words}"):
        read_sessions(file)
