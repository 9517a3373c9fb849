"""`hotzone context`, `hotzone chat`, and `hotzone serve --record`."""

import json
import re
import shutil
import stat

import pytest
from steering import in_thread
from test_cli import run

from hotzone.server.chat.service import Chat
from hotzone.server.inspect.recording import SessionRecorder
from hotzone.server.measure.sessions import read_sessions
from support import Served, agent_session, numbered, real_template, source_file, tool

TOOLS = [tool("bash", command="string"), tool("search", query="string", limit="integer")]
FILE = ("cat -n a.py", numbered(source_file(20)))
REQUEST = {"messages": agent_session(FILE, system="It is Monday."), "tools": TOOLS}


@pytest.fixture
def context(quick_model, tmp_path):
    """Runs the command on files of these requests, with a model that has no weights."""
    model = shutil.copytree(quick_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (model / "chat_template.jinja").write_text(real_template("qwen3"))

    def command(*requests, flags=("--json",)):
        files = [tmp_path / f"request{number}.json" for number in range(len(requests))]
        for file, request in zip(files, requests, strict=True):
            file.write_text(request if isinstance(request, str) else json.dumps(request), encoding="utf-8")
        result = run("context", *files, "--model", model, *flags)
        return json.loads(result.stdout) if "--json" in flags and not result.exit_code else result.output

    return command


def test_the_breakdown_is_the_servers_and_adds_up_to_the_prompt(context, steered):
    shown, rendered = context(REQUEST), steered.http.post("/v1/chat/completions/render", json=REQUEST).json()
    served = steered.http.post("/context", json=REQUEST).json()
    assert (shown["kinds"], shown["parts"]) == (served["kinds"], served["parts"])
    assert sum(kind["tokens"] for kind in shown["kinds"]) == len(rendered["token_ids"])

    def without(tools):
        return len(
            steered.http.post("/v1/chat/completions/render", json=REQUEST | {"tools": tools}).json()["token_ids"]
        )

    assert shown["parts"][1]["tokens"] == shown["prompt_tokens"] - without(TOOLS[:1])
    result = shown["parts"][-1]
    assert result["original_tokens"] - result["tokens"] == pytest.approx(
        context(REQUEST | {"compression": "off"})["prompt_tokens"] - shown["prompt_tokens"], abs=2
    )


def test_reasoning_counts_only_while_the_template_keeps_it(context):
    reply = {"role": "assistant", "content": "Done.", "reasoning": "Let me think. " * 50}
    messages = [{"role": "user", "content": "Go."}, reply]
    kept, dropped = (context(messages + more)["parts"][1]["tokens"] for more in ([], messages[:1]))
    assert kept > 150 > 5 > dropped


def test_every_dialect_and_way_of_saving_gives_the_same(context):
    schema, result = TOOLS[0]["function"], {"type": "tool_result", "tool_use_id": "c0", "content": FILE[1]}
    call = {"type": "tool_use", "id": "c0", "name": "bash", "input": {"command": FILE[0]}}
    chat = REQUEST | {"tools": TOOLS[:1]}
    anthropic = {
        "system": "It is Monday.",
        "tools": [{"name": "bash", "description": schema["description"], "input_schema": schema["parameters"]}],
        "messages": [
            chat["messages"][1],
            {"role": "assistant", "content": [{"type": "text", "text": "Step 0."}, call]},
            {"role": "user", "content": [result]},
        ],
    }
    responses = {
        "instructions": "It is Monday.",
        "tools": [{"type": "function", **schema}],
        "input": [
            chat["messages"][1],
            {"role": "assistant", "content": "Step 0."},
            {"type": "function_call", "call_id": "c0", "name": "bash", "arguments": json.dumps(call["input"])},
            {"type": "function_call_output", "call_id": "c0", "output": FILE[1]},
        ],
    }
    from_windows = "\ufeff\r\n" + json.dumps(chat, indent=1).replace("\n", "\r\n")
    assert context(chat) == context(anthropic) == context(responses) == context(from_windows)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"messages": agent_session(FILE, ("ls", "a.py"), system="It is Monday.")}, None),
        ({"tools": TOOLS[::-1]}, None),
        ({"messages": agent_session(FILE, system="It is Tuesday.")}, "system_changed"),
        ({"tools": TOOLS[:1]}, "tools_changed"),
        ({"messages": agent_session(("ls", "a.py"), system="It is Monday.")}, "message_changed"),
        ({"cache_salt": "other"}, "new"),
    ],
)
def test_a_second_request_misses_where_it_does_on_the_server(context, steered, change, reason):
    (comparison,) = context(REQUEST, REQUEST | change)["comparisons"]
    steered.http.delete("/cache")
    for body in (REQUEST, REQUEST | change):
        report = steered.http.post("/v1/chat/completions", json=body | {"max_tokens": 1}).json()["hotzone"]
    assert comparison["reused_tokens"] == report["reused_tokens"]
    assert (comparison["miss"] and comparison["miss"]["reason"]) == reason


def test_the_terminal_gets_words_a_warning_and_no_control_codes(context):
    second = {"messages": agent_session(FILE, system="It is \x1b[2JTuesday [bold]."), "tools": TOOLS}
    text = context(REQUEST, second, flags=("--max-model-len", "2000"))
    for words in ("  search", "Tool results", "Warning", "the system prompt changed", "Monday", "[2JTuesday [bold]"):
        assert words in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "line 1: not valid JSON"), ({"prompt": "x"}, "messages: Field required"), ([{"role": "x"}], "role is 'x'")],
)
def test_a_bad_file_gets_one_line(context, content, cause):
    text = context(content)
    assert text.count("\n") == 1 and "request0.json" in text and cause in text


def test_chat(steered, say):
    say("<think>\nHm.\n</think>\n\nFirst \x1b[2J reply.<|im_end|>", "Second.<|im_end|>", "Third.<|im_end|>")
    lines = ["/context", "Hello", "More", "/context", "/oops", "word " * 50_000, "/new", "Other"]
    result = run("chat", "--url", steered.url, input="\n".join(lines))
    assert result.exit_code == 0 and "\x1b" not in result.output
    expected = [
        "The context is empty",
        r"Hm\.\s+First \\x1b\[2J reply.\n\[cache cold: 0 of",
        r"Second.\n\[cache warm: [1-9]\d* of \d+ tokens reused",
        r"This conversation: \d+ tokens.*User.*Assistant",
        "/new starts again",
        "hotzone: [^\n]*400: prompt is too long",
        r"Third.\n\[cache cold",
    ]
    assert re.search(".*".join(expected), result.output, re.DOTALL), result.output


def test_recordings_hold_every_branch_as_sent_and_replay(quick_engine, quick_model, say, tmp_path):
    chat, folder = Chat(quick_engine, real_template("qwen3")), tmp_path / "recorded"
    chat.observers.append(SessionRecorder(folder))
    say(*[f"Reply {number}.<|im_end|>" for number in range(4)])
    requests = [agent_session(), agent_session(FILE), agent_session(FILE, ("ls", "é")), agent_session(("ls", "b"))]
    with in_thread(chat) as url:
        for messages in requests:
            Served(url).openai.chat.completions.create(model="any", messages=messages, tools=TOOLS)
    sessions = sorted(read_sessions(folder), key=lambda session: -len(session.messages))
    assert [(session.messages, session.tools) for session in sessions] == [
        ([*requests[number], {"role": "assistant", "content": f"Reply {number}."}], TOOLS) for number in (2, 3)
    ]
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir()))
    result = run("replay", folder, "--model", quick_model, "--kv-cache-memory", "8MB", "--mode", "cache", "--json")
    assert sorted(session["replayed_turns"] for session in json.loads(result.stdout)["sessions"]) == [2, 3]
