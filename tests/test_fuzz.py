"""Generated input finds no crash: against the API's own description, and in the compressors."""

import json

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

from hotzone.compression.conversation import Message, ToolCall
from hotzone.compression.elisions.choice import Level
from hotzone.compression.folds.catalogue import FOLDS
from hotzone.compression.forms import Shown
from hotzone.compression.library import rough_count
from hotzone.compression.pipeline import Result, compress_result
from hotzone.compression.policy import Policy

PIECES = [
    *(
        "\n",
        "\n",
        "\n",
        "\r\n",
        "\r",
        " ",
        "\t",
        "    ",
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        '"',
        "\\",
        "/",
        "|",
        "(",
        ")",
        "<>",
    ),
    *('{"a": 1, "b": [1, 2]}', '"key": ', "null", "1e999", "-", "+", "12", "13\t", "     14\t", "\x1b[1m", "²", "٣"),
    *(
        "src/a.py",
        "src/b.py:3:",
        "def f():",
        "error",
        "@@ -1 +1 @@",
        "<html>",
        "<script>",
        "=" * 20,
        "a longer line of words",
    ),
]
TEXTS = st.lists(
    st.tuples(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from([1, 1, 5, 70])), max_size=12
)


COMMANDS = st.sampled_from(["cat -n a.py", "grep x a.py", "ls -R", "curl api", "make"]) | st.lists(
    st.sampled_from(["cd", "git", "bash", "-c", "cat", "a.py", "|", ";", "(", "'", "''", "\n", "<<", ">", "xargs"])
).map(" ".join)


@settings(max_examples=400)
@given(TEXTS, COMMANDS, st.sampled_from(Level))
def test_no_compressor_fails(parts, command, level):
    text, shown = "".join(part * times for part, times in parts), Shown()
    call = ToolCall("", "bash", json.dumps({"command": command}))
    shown.add(Message("assistant", tool_calls=(call,)), None, None)
    shown.add(Message.of("tool", text[len(text) // 3 :]), call, None)
    form = compress_result(Result(text, call, level, 2, shown.sources), Policy(added=FOLDS), rough_count)
    assert not form.failed and rough_count(form.text) <= rough_count(text)


def test_no_request_gets_a_server_error(steered):
    served = set()

    @settings(max_examples=25)
    @given(data=st.data())
    def check(operation, mode, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        if isinstance(case.body, dict):  # A random model would write until its context is full.
            case.body |= dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), 2)
        response = case.call_and_validate(checks=[schemathesis.checks.not_a_server_error])
        if response.status_code == 200:
            served.add(operation.path)

    for found in schemathesis.openapi.from_url(f"{steered.url}/openapi.json").get_all_operations():
        for mode in (
            schemathesis.GenerationMode if found.ok().method == "post" else [schemathesis.GenerationMode.POSITIVE]
        ):
            check(found.ok(), mode)
    assert served >= {"/v1/chat/completions", "/v1/messages", "/v1/responses"}, "no generated body was valid throughout"


ASKED = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
INPUT = {"input": "Hi", "max_output_tokens": 1}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", ASKED | {"tool_choice": "", "tools": [{"function": {"name": "f", "parameters": []}}]}),
        ("chat/completions", ASKED | {"messages": [{"role": "user", "tool_calls": {}, "reasoning": {"id": 1}}]}),
        ("messages", ASKED | {"thinking": {}, "tools": [{"name": "f", "input_schema": []}]}),
        ("responses", INPUT | {"tool_choice": {}, "tools": [{"type": "function", "name": "f", "parameters": []}]}),
        ("responses", INPUT | {"tools": [{"type": "custom", "name": ""}], "stream": False}),
    ],
)
def test_empty_values_of_another_type_count_as_left_out(steered, path, body):
    assert steered.http.post(f"/v1/{path}", json=body).is_success


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_choice": "any"}, "tool_choice is 'any', but must be 'auto', 'none' or 'required'"),
        ({"tool_choice": {"type": "allowed_tools", "tools": 1}}, "tool_choice.tools must be an array"),
        ({"input": [{"type": False}]}, "input[0].type must be a string"),
    ],
)
def test_of_a_unions_members_only_the_closest_is_named(steered, fields, message):
    assert steered.http.post("/v1/responses", json=INPUT | fields).json()["error"]["message"] == message
