"""The three dialects through their official SDKs, and what must not break the prefix."""

import json
import threading

import anthropic
import openai
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from typer.testing import CliRunner

from hotzone.server.api import streaming
from hotzone.server.cli.main import app
from support import tool

READ = tool("read", path="string", limit="integer")
WRITTEN = (
    "<think>\nPondering.\n</think>\n\nLooking.\n"
    '<tool_call>\n{"name": "read", "arguments": {"path":"é.py",  "limit": 5}}\n</tool_call>\n'
    '<tool_call>\n{"name": "read", "arguments": {"path": "b.py"}}\n</tool_call><|im_end|>'
)
ARGUMENTS = [{"path": "é.py", "limit": 5}, {"path": "b.py"}]
ASK = [{"role": "user", "content": "Read them."}]
ANTHROPIC_TOOLS = [{"name": "read", "description": "Does read.", "input_schema": READ["function"]["parameters"]}]
RESPONSES_TOOLS = [{"type": "function", "strict": False, **READ["function"]}]
BOTH = pytest.mark.parametrize("streamed", [False, True])


@BOTH
def test_chat_completions(steered, say, streamed):
    def create(messages):
        if not streamed:
            return steered.openai.chat.completions.create(model="m", messages=messages, tools=[READ])
        options = {"tools": [READ], "stream_options": {"include_usage": True}, "stream": True}
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in steered.openai.chat.completions.create(model="m", messages=messages, **options):
            state.handle_chunk(chunk)
        assert chunk.hotzone["prompt_tokens"] == chunk.usage.prompt_tokens
        return state.get_final_completion()

    say(WRITTEN, "Done.<|im_end|>")
    first = create(ASK)
    reply = first.choices[0].message
    assert (reply.reasoning_content, reply.content, first.choices[0].finish_reason) == (
        "Pondering.",
        "Looking.",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in reply.tool_calls] == ARGUMENTS
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in reply.tool_calls]
    second = create([*ASK, reply.model_dump(), *results])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


@BOTH
def test_anthropic_messages(steered, say, streamed):
    def create(messages):
        options = {"model": "m", "max_tokens": 999, "messages": messages, "tools": ANTHROPIC_TOOLS}
        if not streamed:
            return steered.anthropic.messages.create(**options)
        with steered.anthropic.messages.stream(**options) as stream:
            return stream.get_final_message()

    say(WRITTEN, "Done.<|im_end|>")
    first = create(ASK)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Pondering.", "Looking.", "tool_use")
    assert thought.signature and [call.input for call in calls] == ARGUMENTS
    counted = steered.anthropic.messages.count_tokens(model="m", messages=ASK, tools=ANTHROPIC_TOOLS)
    assert counted.input_tokens == first.usage.input_tokens

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "ok"}]} for call in calls
    ]
    second = create([*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}])
    assert second.usage.cache_read_input_tokens == first.usage.input_tokens + first.usage.output_tokens - 1
    assert second.stop_reason == "end_turn"


@BOTH
def test_responses(steered, say, streamed):
    def create(items):
        if not streamed:
            return steered.openai.responses.create(model="m", input=items, tools=RESPONSES_TOOLS)
        with steered.openai.responses.stream(model="m", input=items, tools=RESPONSES_TOOLS) as stream:
            return stream.get_final_response()

    say(WRITTEN, "Done.<|im_end|>")
    first = create(ASK)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Pondering.", "Looking.", "completed")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    second = create([*ASK, *(item.model_dump() | {"id": "another"} for item in first.output), *results])
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


def events_in(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def frames(server, path, body):
    return list(events_in(server.http.post(path, json=body | {"stream": True}).text.split("\n")))


STREAMS = [
    ("/v1/chat/completions", {"messages": ASK, "tools": [READ]}, ChatCompletionChunk),
    ("/v1/messages", {"messages": ASK, "tools": ANTHROPIC_TOOLS}, RawMessageStreamEvent),
    ("/v1/responses", {"input": ASK, "tools": RESPONSES_TOOLS}, ResponseStreamEvent),
]


@pytest.mark.parametrize(("path", "body", "specification"), STREAMS)
def test_every_event_fits_the_sdks_types_and_the_last_has_the_report(steered, say, path, body, specification):
    say(WRITTEN)
    events = frames(steered, path, body)
    for event in events:
        TypeAdapter(specification).validate_python(event)
    assert events[-1]["hotzone"]["prompt_tokens"] > 0
    assert [event.get("sequence_number", n) for n, event in enumerate(events)] == list(range(len(events)))


@pytest.mark.parametrize(("path", "body", "_"), STREAMS)
def test_a_long_prefill_is_bridged_with_real_events(steered, quick_engine, monkeypatch, path, body, _):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.02)
    runner, has_heard = quick_engine.host.loaded.runner, threading.Event()
    launch, events = runner.launch, []
    # The step lasts until the client has three events. The timeout only lets a silent stream fail the test.
    monkeypatch.setattr(runner, "launch", lambda plan: (has_heard.wait(60), launch(plan))[1])
    body = body | {"stream": True, "max_tokens": 1, "max_output_tokens": 1}
    with steered.http.stream("POST", path, json=body) as response:
        for event in events_in(response.iter_lines()):
            events.append(event)
            if len(events) == 3:
                has_heard.set()
    assert events[2].get("type") in ("ping", "response.in_progress") or events[2]["choices"][0]["delta"] == {}


def test_the_dialects_make_the_same_prompt(steered):
    sizes = {
        frames(steered, path, body | {"max_tokens": 1, "max_output_tokens": 1})[-1]["hotzone"]["prompt_tokens"]
        for path, body, _ in STREAMS
    }
    assert len(sizes) == 1


def test_custom_and_namespaced_tools_of_responses(steered, say):
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "files", "description": "", "tools": RESPONSES_TOOLS},
    ]
    calls = ['{"name": "patch", "arguments": {"input": "a\\nb"}}', '{"name": "files.read", "arguments": {}}']
    say("\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) + "<|im_end|>", "Done.<|im_end|>")
    with steered.openai.responses.stream(model="m", input="Go.", tools=tools) as stream:
        first = stream.get_final_response()
    patch, read = first.output
    assert (patch.type, patch.input, read.name, read.namespace) == ("custom_tool_call", "a\nb", "read", "files")
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in first.output]
    items = [{"role": "user", "content": "Go."}, *(item.model_dump() for item in first.output), *results]
    second = steered.openai.responses.create(model="m", input=items, tools=tools)
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_each_dialect_has_its_own_errors(steered):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="only text is supported") as caught:
        steered.anthropic.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": [image]}])
    assert caught.value.body["type"] == "error"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 49151 maximum"):
        steered.anthropic.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": "a " * 50000}])
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        steered.openai.responses.create(model="m", input="Hi", previous_response_id="resp_1")


def test_a_real_model_fills_a_schema_a_forced_call_and_a_prefilled_reply(server):
    class Capital(BaseModel):
        city: str

    question = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"model": "m", "temperature": 0}
    assert (
        server.openai.chat.completions.parse(messages=question, response_format=Capital, **options)
        .choices[0]
        .message.parsed.city
        == "Paris"
    )
    assert server.openai.responses.parse(input=question, text_format=Capital, **options).output_parsed.city == "Paris"

    schema = Capital.model_json_schema() | {"additionalProperties": False}
    tools = [{"name": "answer", "input_schema": schema, "strict": True}]
    options = {"model": "m", "max_tokens": 60, "extra_body": {"temperature": 0}}
    forced = server.anthropic.messages.create(messages=question, tools=tools, tool_choice={"type": "any"}, **options)
    assert forced.content[0].input.keys() == {"city"}
    begun = [*question, {"role": "assistant", "content": "The capital of France is"}]
    assert server.anthropic.messages.create(messages=begun, stop_sequences=["."], **options).content[0].text == " Paris"


def text_block(text, marked=False):
    return {"type": "text", "text": text} | ({"cache_control": {"type": "ephemeral"}} if marked else {})


LATER = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More."}]
OTHER = {"name": "other", "input_schema": {"type": "object"}}
REORDERED = {
    "input_schema": {
        "properties": dict(reversed(READ["function"]["parameters"]["properties"].items())),
        "type": "object",
    },
    "description": "Does read.",
    "name": "read",
}


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (
            {"system": [text_block("x-anthropic-billing-header: cch=1"), text_block("Rules.")]},
            {"system": [text_block("x-anthropic-billing-header: cch=2"), text_block("Rules.")]},
            None,
        ),
        (
            {"messages": [{"role": "user", "content": [text_block("Read them.", marked=True)]}]},
            {"tools": [ANTHROPIC_TOOLS[0] | {"cache_control": {"type": "ephemeral"}}]},
            None,
        ),
        ({}, {"messages": [*ASK, LATER[0], {"role": "system", "content": "A reminder."}, LATER[1]]}, None),
        ({"tools": [*ANTHROPIC_TOOLS, OTHER]}, {"tools": [OTHER, REORDERED]}, None),
        ({"system": "Today is Monday."}, {"system": "Today is Tuesday."}, "system_changed"),
        ({}, {"tools": [*ANTHROPIC_TOOLS, OTHER]}, "tools_changed"),
    ],
    ids=["billing header", "moving marks", "later system message", "order of tools and keys", "date", "added tool"],
)
def test_what_does_and_does_not_break_the_prefix(steered, first, second, reason):
    def send(body):
        return steered.http.post("/v1/messages", json={"max_tokens": 1, "tools": ANTHROPIC_TOOLS} | body).json()[
            "hotzone"
        ]

    steered.http.delete("/cache")
    before = send({"messages": ASK} | first)
    send({"system": "Write a title.", "messages": ASK, "tools": []})  # such requests arrive between turns
    after = send({"messages": [*ASK, *LATER]} | second)
    assert (after["miss"] or {}).get("reason") == reason
    assert (after["reused_tokens"] >= before["prompt_tokens"]) == (reason is None)


@pytest.mark.parametrize(
    ("client", "fits"), [("pi", True), ("codex", False), ("opencode", False), ("claude-code", False)]
)
def test_connect_gives_the_servers_model_and_context(server, client, fits):
    text = CliRunner().invoke(app, ["connect", client, "--url", server.url]).stdout
    assert server.url in text and "SmolLM2-135M" in text and "4096" in text
    assert ("cannot fit" in text) != fits
