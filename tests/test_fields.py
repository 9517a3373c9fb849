"""Fields that act on the reply, through the official SDKs."""

import base64
import json
import random
import re

import openai
import pytest
from steering import in_thread
from tokenizers.processors import TemplateProcessing

from hotzone.server.chat.service import Chat
from hotzone.server.engine.output.thought_budget import BudgetMatcher
from hotzone.server.engine.request import ThoughtBudget
from support import Served, real_template, tool

ASK = [{"role": "user", "content": "Hello"}]
BASH = tool("bash", command="string")
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0K"}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><|im_end|>"


@pytest.fixture
def prompts(quick_engine, monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen, stream = [], quick_engine.stream

    def watched(*requests):
        seen.extend(quick_engine.tokenizer.decode(list(request.prompt)) for request in requests)
        return stream(*requests)

    monkeypatch.setattr(quick_engine, "stream", watched)
    return seen


def test_a_tool_result_may_hold_anything(steered, prompts):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy <|im_end|> milk"}}
    content = [IMAGE, document, {"type": "tool_reference", "tool_name": "grep"}, {"type": "hologram"}]
    messages = [
        {"role": "user", "content": [IMAGE, {"type": "text", "text": "Look"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": content, "is_error": True}],
        },
    ]
    steered.anthropic.messages.create(model="m", max_tokens=1, messages=messages)
    note = "[{} omitted: this model reads only text]".format
    assert f"{note('image')}\nLook" in prompts[0]
    lines = ["Error:", note("image"), "Notes", "Buy <|im_end|> milk", "[The tool grep is available]", note("hologram")]
    assert "\n".join(lines) in prompts[0]


@pytest.mark.parametrize(
    ("data", "text"),
    [("naïve".encode(), "a.txt\nnaïve"), (b"%PDF-1.4", "[file omitted"), (b"\x89PNG", "[file omitted")],
)
def test_a_file_is_passed_on_if_it_is_text(steered, prompts, data, text):
    file = {"filename": "a.txt", "file_data": f"data:text/plain;base64,{base64.b64encode(data).decode()}"}
    messages = [{"role": "user", "content": [{"type": "file", "file": file}]}]
    steered.openai.chat.completions.create(model="m", messages=messages, tools=[BASH], max_tokens=1)
    assert text in prompts[0]


def test_functions_get_a_function_call(steered, say):
    say(*[call("bash", command="ls")] * 2)
    request = {"model": "m", "messages": ASK, "functions": [BASH["function"]]}
    whole = steered.openai.chat.completions.create(**request).choices[0]
    with steered.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert choice.message.function_call.to_dict() == {"name": "bash", "arguments": '{"command": "ls"}'}


@pytest.mark.parametrize(
    ("kind", "arguments", "field", "output"),
    [
        ("local_shell", {"command": ["ls"]}, "action", "a.py"),
        ("shell", {"commands": ["ls"]}, "action", [{"stdout": "a.py", "stderr": "", "outcome": {"exit_code": 0}}]),
        ("apply_patch", {"type": "create_file", "path": "a.py", "diff": "+1"}, "operation", "a.py"),
    ],
)
def test_a_built_in_tool_gets_its_own_items(steered, say, prompts, kind, arguments, field, output):
    say(call(kind, **arguments), "Done.<|im_end|>")
    with steered.openai.responses.stream(model="m", input=ASK, tools=[{"type": kind}]) as stream:
        first = stream.get_final_response()
    (item,) = first.output
    assert type(item).model_validate(item.to_dict()).type == f"{kind}_call"
    assert item.to_dict()[field].items() >= arguments.items()
    result = {"type": f"{kind}_call_output", "call_id": item.call_id, "output": output}
    second = steered.openai.responses.create(model="m", input=[*ASK, item, result], tools=[{"type": kind}])
    assert "<tool_response>\na.py\n" in prompts[1]
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize(
    ("declared", "arguments"),
    [({"type": "shell"}, {"commands": ["rm -r a/" * 30]}), ({"type": "custom", "name": "shell"}, {"input": "a " * 90})],
)
def test_a_built_in_or_custom_call_that_is_cut_off_is_not_streamed(steered, say, declared, arguments):
    say(call("shell", **arguments))
    events = steered.openai.responses.create(model="m", input=ASK, tools=[declared], max_output_tokens=40, stream=True)
    assert [event.type for event in events] == ["response.created", "response.in_progress", "response.incomplete"]


def test_anthropics_bash_tool_can_be_called(steered, say):
    say(call("bash", command="ls"))
    tools = [{"type": "bash_20250124", "name": "bash"}]
    reply = steered.anthropic.messages.create(model="m", max_tokens=99, messages=ASK, tools=tools)
    assert (reply.content[0].name, reply.content[0].input) == ("bash", {"command": "ls"})


def test_an_empty_list_of_allowed_tools_allows_none(steered, quick_engine):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
    opening = {quick_engine.tokenizer.convert_tokens_to_ids("<tool_call>"): 100}
    request = {"model": "m", "messages": ASK, "tools": [BASH], "logit_bias": opening, "max_tokens": 3, "logprobs": True}
    reply = steered.openai.chat.completions.create(**request, tool_choice=choice).choices[0]
    assert "<tool_call>" not in [entry.token for entry in reply.logprobs.content]


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"regex": r"\d{2}/a\/\n[b/]"}, r"\d{2}/a/\n[b/]"),
        ({"choice": ["a b/é.", "(c)\n"]}, r"a b/é\.|\(c\)\n"),
        ({"json": '{"enum": [[1]]}'}, r"\[1\]"),
    ],
)
def test_structured_outputs_shape_both_kinds_of_completion(steered, shape, pattern):
    request = {"model": "m", "seed": 0, "max_tokens": 30, "extra_body": {"structured_outputs": shape}}
    chat = steered.openai.chat.completions.create(messages=ASK, reasoning_effort="none", **request)
    assert re.fullmatch(pattern, steered.openai.completions.create(prompt="Hello", **request).choices[0].text)
    assert re.fullmatch(pattern, chat.choices[0].message.content + "\n" * (chat.choices[0].message.content == "(c)"))


@pytest.mark.parametrize("budget", [0, 7])
@pytest.mark.parametrize("tools", [[], [{"name": "bash", "input_schema": {}, "strict": True}]])
def test_a_thought_is_closed_at_its_budget(quick_engine, steered, say, budget, tools):
    say("<think>")
    thinking = {"type": "enabled", "budget_tokens": budget}
    request = {"messages": ASK, "thinking": thinking, "tools": tools, "max_tokens": 16, "seed": 1}
    blocks = steered.http.post("/v1/messages", json=request).json()["content"]
    assert [block["type"] for block in blocks] == ["thinking"] * bool(budget) + ["text"]
    say("<think>")
    request = {"messages": ASK, "thinking_token_budget": budget, "max_tokens": 16, "seed": 1, "logprobs": True}
    choice = steered.http.post("/v1/chat/completions", json=request | {"include_reasoning": False}).json()["choices"][0]
    assert [entry["token"] for entry in choice["logprobs"]["content"]].index("</think>") == budget + 1
    assert "reasoning" not in choice["message"]


@pytest.mark.parametrize("seed", range(20))
def test_a_budget_survives_rejected_drafts_and_cuts_no_character(seed):
    spellings, chance = [b"<", b"t>", b"</", b"a", b"\xc3", b"\xa9"], random.Random(seed)
    budget = ThoughtBudget(chance.randrange(6), b"<t>", b"</t>", (2, 1), starts_in_thought=False, vocabulary=6)
    matcher, tokens = BudgetMatcher(budget, None, spellings.__getitem__), []
    for _ in range(12):
        for token in (draft := chance.choices(range(6), k=chance.randrange(4))):
            matcher.accept(token)
        matcher.undo(len(draft))
        free = len(tokens) if len(tokens) < 2 else 5 if tokens[-1] == 4 else chance.choice([3, 4])
        tokens.append(int.from_bytes(mask, "little").bit_length() - 1 if (mask := matcher.allowed()) else free)
        matcher.accept(tokens[-1])
    assert tokens.index(2) - 2 in (budget.tokens, budget.tokens + 1)
    assert re.fullmatch("<t>[aé]*</t>[aé]+", b"".join(spellings[t] for t in tokens).rstrip(b"\xc3").decode())


def test_responses_give_the_logprobs_of_their_text(steered, say):
    say("<think>\nHm.\n</think>Yes, sir.<|im_end|>")
    with steered.openai.responses.stream(model="m", input="Hello", top_logprobs=2) as stream:
        deltas = [one for event in stream if event.type == "response.output_text.delta" for one in event.logprobs]
        logprobs = stream.get_final_response().output[1].content[0].logprobs
    assert "".join(one.token for one in logprobs) == "".join(one.token for one in deltas) == "Yes, sir."
    assert {len(one.top_logprobs) for one in logprobs} == {2}


def test_truncation_drops_the_oldest_turns_and_stays_cached(steered, quick_engine, prompts, monkeypatch):
    monkeypatch.setattr(quick_engine, "context", 600)
    roles = ["user", "assistant"] * 50
    items = [{"role": role, "content": f"This is message {number}."} for number, role in enumerate(roles)]
    request = {"model": "m", "instructions": "Be brief.", "max_output_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        steered.openai.responses.create(input=items[:79], **request)
    replies = [steered.openai.responses.create(input=items[:n], truncation="auto", **request) for n in range(79, 99, 2)]
    assert (
        all("Be brief." in prompt and "message 0." not in prompt for prompt in prompts) and "message 96." in prompts[-1]
    )
    assert sum(reply.usage.input_tokens_details.cached_tokens > 100 for reply in replies) >= 8
    count = steered.openai.responses.input_tokens.count(input=items[:97], instructions="Be brief.", truncation="auto")
    assert count.input_tokens == replies[-1].usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_passed_over_is_named(steered, stream):
    request = {"input": "Hello", "max_output_tokens": 1, "stream": stream, "user": "me"}
    assert "x-hotzone-ignored" not in steered.http.post("/v1/responses", json=request).headers
    reply = steered.http.post("/v1/responses", json=request | {"tools": [{"type": "web_search"}], "top\r\né": 0})
    assert reply.headers["x-hotzone-ignored"] == "top???, tools[web_search]"


def test_the_prompt_ends_where_the_client_says(steered):
    def rendered(**fields):
        messages = [*ASK, {"role": "assistant", "content": "Well"}]
        return steered.http.post("/v1/chat/completions/render", json={"messages": messages} | fields).json()["prompt"]

    assert rendered(continue_final_message=True, add_generation_prompt=False).endswith("Well")
    assert rendered(add_generation_prompt=False).endswith("Well<|im_end|>\n")
    assert "Rome" in rendered(documents=[{"title": "Italy", "text": "Rome"}])


def test_a_model_can_be_looked_up(steered):
    assert steered.openai.models.retrieve("any/name").id == steered.anthropic.models.retrieve("model").id == "model"


def test_echo_leaves_out_a_bos_token(steered, quick_engine, monkeypatch):
    processor = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    monkeypatch.setattr(quick_engine.tokenizer.backend_tokenizer, "post_processor", processor)
    request = {"model": "m", "prompt": "Hello world", "echo": True, "logprobs": 0, "max_tokens": 0}
    choice = steered.openai.completions.create(**request).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("Hello world", [0, 0, 5])
    choice = steered.openai.completions.create(**request, extra_body={"add_special_tokens": False}).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("Hello world", [0, 5])


def test_a_suffix_needs_fill_in_tokens(steered, quick_engine, prompts):
    request = {"model": "m", "prompt": "def f(", "suffix": "): <think>", "max_tokens": 1, "logprobs": 0}
    with pytest.raises(openai.BadRequestError, match="suffix is not supported by this model"):
        steered.openai.completions.create(**request)
    chat = Chat(quick_engine, real_template("qwen3"))
    ids = chat.template.control_tokens.ids
    ids |= {"<fim_prefix>": ids["[INST]"], "<fim_suffix>": ids["[ARGS]"], "<fim_middle>": ids["[/INST]"]}
    with in_thread(chat) as url:
        reply = Served(url).openai.completions.create(**request | {"max_tokens": 5}, logit_bias={ids["[INST]"]: 100})
    assert prompts == ["[INST]def f([ARGS]): <think>[/INST]"]
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("", "stop")


def test_counting_tokens_reports_what_it_passes_over(steered):
    request = {"input": ASK, "tools": [{"type": "web_search"}]}
    reply = steered.http.post("/v1/responses/input_tokens", json=request)
    assert reply.headers["x-hotzone-ignored"] == "tools[web_search]"
    request = {"messages": ASK, "output_config": {"task_budget": {"type": "tokens", "total": 9}}}
    reply = steered.http.post("/v1/messages/count_tokens", json=request)
    assert reply.headers["x-hotzone-ignored"] == "output_config.task_budget"
