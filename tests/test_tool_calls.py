"""Tool calls, reasoning and reply replay, under each family's real template."""

import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.server.chat.prompt.tools import functions_of
from hotzone.server.chat.reply.events import Content
from hotzone.server.chat.reply.parsing import ReplyParser, Syntax, message_of
from hotzone.server.chat.reply.tool_formats.source import TOKEN_SIGN
from hotzone.server.chat.types import ChatRequest, Constraints
from hotzone.server.engine.request import RequestError, Sampling
from support import agent_session, take_turn, tool

TOOLS = [tool("read", path="string", limit="integer"), tool("note", text="string", tags="array")]
TEXT = 'a "b" {é}\n  12'
CALLS = [("read", {"path": "42", "limit": 5}), ("note", {"text": TEXT, "tags": ["x", True]})]
JSON = [json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS]
OBJECTS = [f'{{"name": "{name}", "arguments": {text}}}' for (name, _), text in zip(CALLS, JSON, strict=True)]
TAGGED = "\n".join(f"<tool_call>\n{item}\n</tool_call>" for item in OBJECTS)
XML = (
    "<tool_call>\n<function=read>\n<parameter=path>\n42\n</parameter>\n<parameter=limit>\n5\n</parameter>\n</function>\n"
    f"</tool_call>\n<tool_call>\n<function=note>\n<parameter=text>\n{TEXT}\n</parameter>\n"
    '<parameter=tags>\n["x", true]\n</parameter>\n</function>\n</tool_call>'
)
GEMMA = (
    '<|tool_call>call:read{limit:5,path:<|"|>42<|"|>}<tool_call|>'
    f'<|tool_call>call:note{{tags:[<|"|>x<|"|>,true],text:<|"|>{TEXT}<|"|>}}<tool_call|>'
)
# For each template: what its models write, their end token, and the reasoning and text in that.
TURNS = {
    "smollm2": (f"Looking.\n{TAGGED}", "<|im_end|>", None, "Looking."),
    "qwen2_5": (f"Looking.\n{TAGGED}", "<|im_end|>", None, "Looking."),
    "qwen3": (f"<think>\nPondering.\n</think>\n\nLooking.\n{TAGGED}", "<|im_end|>", "Pondering.", "Looking."),
    "qwen3_5_think": (f"Pondering.\n</think>\n\nLooking.\n\n{XML}", "<|im_end|>", "Pondering.", "Looking."),
    "qwen3_coder": (f"Looking.\n\n{XML}", "<|im_end|>", None, "Looking."),
    "llama3_1": ("; ".join(OBJECTS).replace('"arguments"', '"parameters"'), "<|eot_id|>", None, ""),
    "mistral_nemo": (f"[TOOL_CALLS][{', '.join(OBJECTS)}]", "<|im_end|>", None, ""),
    "mistral_medium_3_5": (
        f"[THINK]Pondering.[/THINK]Looking.[TOOL_CALLS]read[ARGS]{JSON[0]}[TOOL_CALLS]note[ARGS]{JSON[1]}",
        "<|im_end|>",
        "Pondering.",
        "Looking.",
    ),
    "gemma4_v10": (f"<|channel>thought\nPondering.\n<channel|>{GEMMA}", "<|tool_response>", "Pondering.", ""),
}
ASK = [{"role": "user", "content": "Read it."}]
THINK = {"enable_thinking": True}


def reply_to(chat, messages, tools=TOOLS, *, sampling=None, **options):
    options = {"template_variables": THINK} | options
    turn, events = take_turn(chat, messages, tools, sampling=sampling or Sampling(max_tokens=400), **options)
    return (
        message_of(event for event in events if isinstance(event, Content)),
        events[-2].finish,
        events[-1].report,
        turn,
    )


def calls_of(message):
    return [(call.name, json.loads(call.arguments)) for call in message.tool_calls]


def echoed(message):
    """As clients send it back: trimmed, with its arguments serialised again, and a result for each call."""
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": json.dumps(call.values, separators=(",", ":"))}}
        for call in message.tool_calls
    ]
    reply = {
        "role": "assistant",
        "content": message.content.strip(),
        "reasoning": message.reasoning,
        "tool_calls": calls,
    }
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
    return [reply, *(results or [{"role": "user", "content": "Go on."}])]


@pytest.mark.parametrize("name", TURNS)
def test_a_turn_is_parsed_and_its_echo_loses_no_cached_token(chats, say, name):
    written, end, reasoning, text = TURNS[name]
    messages = list(ASK)
    total = None
    for _ in range(3):
        say(written + end)
        reply, finish, report, _ = reply_to(chats(name), messages)
        assert (reply.reasoning, reply.content, calls_of(reply)) == (reasoning, text, CALLS)
        assert total is None or report.hot_tokens == report.reused_tokens == total - 1
        total = finish.prompt_tokens + finish.generated_tokens
        messages += echoed(reply)
        if name.startswith("gemma"):  # after a tool's result, its prompt opens the thought itself
            written = written.removeprefix("<|channel>thought\n")


def parse(chat, pieces, in_thought=False):
    template = chat.template
    parser = ReplyParser(
        Syntax(
            template.control_tokens.ids,
            template.thinking,
            in_thought,
            template.adapter.call_format,
            functions_of(TOOLS),
        )
    )
    message = message_of([*(event for piece in pieces for event in parser.feed(piece)), *parser.feed("", last=True)])
    return message.reasoning, message.content, [(call.name, call.arguments) for call in message.tool_calls]


def as_generated(chat, text):
    return chat.template.control_tokens.pattern.sub(TOKEN_SIGN + r"\1", text)


@pytest.mark.parametrize("name", TURNS)
def test_any_cut_gives_the_same_result(chats, name):
    chat, in_thought = chats(name), name == "qwen3_5_think"
    text = as_generated(chat, TURNS[name][0])
    whole = parse(chat, [text], in_thought)
    assert [(tool_name, json.loads(arguments)) for tool_name, arguments in whole[2]] == CALLS
    assert parse(chat, list(text), in_thought) == whole
    assert all(parse(chat, [text[:cut], text[cut:]], in_thought) == whole for cut in range(len(text)))


@pytest.mark.parametrize("name", TURNS)
@settings(max_examples=60)
@given(data=st.data())
def test_mangled_replies_parse_alike_however_they_are_cut(chats, name, data):
    text = as_generated(chats(name), TURNS[name][0])
    spans = data.draw(st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 90)), max_size=5))
    mangled = text[: data.draw(st.integers(0, len(text)))] + "".join(
        text[start : start + size] for start, size in spans
    )
    assert parse(chats(name), list(mangled)) == parse(chats(name), [mangled])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", f"{TOKEN_SIGN}<tool_call> is how a call starts."),
        ("qwen2_5", f"The file says {TAGGED}"),
        ("llama3_1", '{"name": "Paris", "parameters": 3} is my answer'),
    ],
)
def test_what_is_no_call_stays_text(chats, name, text):
    assert parse(chats(name), list(text)) == (None, text.replace(TOKEN_SIGN, ""), [])


@pytest.mark.parametrize("name", TURNS)
@pytest.mark.parametrize(
    "constraints", [Constraints(calls="required"), Constraints(several_calls=False)], ids=["required", "one"]
)
def test_grammars_admit_each_familys_own_way_of_writing(chats, say, name, constraints):
    written, end, _, text = TURNS[name]
    if constraints.calls == "required" or not text:
        say(written.replace("Looking.\n\n", "").replace("Looking.\n", "").replace("Looking.", "") + end)
    else:
        say(written + end)
    if constraints.several_calls:
        assert calls_of(reply_to(chats(name), ASK, constraints=constraints)[0]) == CALLS
    elif name == "mistral_nemo":  # A list has to be closed, so the grammar ends it.
        with pytest.raises(RuntimeError, match="grammar forbids"):
            reply_to(chats(name), ASK, constraints=constraints)
    else:
        reply, finish, _, _ = reply_to(chats(name), ASK, constraints=constraints)
        assert (calls_of(reply), finish.reason, finish.stop_string) == (CALLS[:1], "stop", None)
        turn = chats(name).prepare(
            ChatRequest(read_conversation([*ASK, *echoed(reply)], TOOLS), template_variables=THINK)
        )
        assert "{é}" not in chats(name).engine.tokenizer.decode(list(turn.prompt.tokens))


SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "inner": {"$ref": "#/$defs/inner"},
    },
    "required": ["colour", "inner"],
    "additionalProperties": False,
    "$defs": {
        "inner": {"type": "object", "properties": {"on": {"type": ["boolean", "null"]}}, "additionalProperties": False}
    },
}
PAINT = {
    "type": "function",
    "function": {"name": "paint", "description": "Paints.", "parameters": SCHEMA, "strict": True},
}


@pytest.mark.parametrize("name", [name for name in TURNS if name not in ("qwen3_5_think", "mistral_medium_3_5")])
def test_even_random_weights_make_the_forced_call_and_follow_the_schema(chats, name):
    chat, quiet = chats(name), {"enable_thinking": False}
    for seed in range(3):
        options = {"sampling": Sampling(max_tokens=300, seed=seed), "template_variables": quiet}
        forced = Constraints("required", ("paint",), several_calls=False)
        ((called, arguments),) = calls_of(reply_to(chat, ASK, [*TOOLS, PAINT], constraints=forced, **options)[0])
        answer = reply_to(chat, ASK, None, constraints=Constraints(schema=SCHEMA, strict=True), **options)[0].content
        assert called == "paint" and "  " not in answer and "\n" not in answer
        jsonschema.validate(arguments, SCHEMA)
        jsonschema.validate(json.loads(answer), SCHEMA)


def test_tool_choice_none_keeps_the_prompt_and_forbids_calls(chats, say):
    say("Hello<|im_end|>", TAGGED)
    chat, none = chats("qwen2_5"), Constraints(calls="none")
    assert (
        reply_to(chat, ASK, constraints=none)[3].prompt
        == chat.prepare(ChatRequest(read_conversation(ASK, TOOLS))).prompt
    )
    with pytest.raises(RuntimeError, match="grammar forbids token 0"):
        reply_to(chat, ASK, constraints=none)


@pytest.mark.parametrize(
    ("constraints", "words"),
    [
        (Constraints("required", ("ghost",)), "'ghost'"),
        (Constraints(schema={"type": "colour"}), "schema cannot be enforced"),
    ],
)
def test_demands_that_cannot_be_met_are_refused(chats, constraints, words):
    with pytest.raises(RequestError, match=words):
        reply_to(chats("qwen2_5"), ASK, constraints=constraints)


@pytest.mark.parametrize("name", [*TURNS, "gemma", "gemma3", "mistral", "mistral_7b_v0_3", "llama3", "llama3_2"])
def test_every_template_gets_every_message_in_place(chats, name):
    messages = agent_session(("ls", "W2"), system="W0", task="W1")
    messages += [
        {"role": role, "content": f"W{n}"}
        for n, role in enumerate(["user", "developer", "user", "assistant", "assistant", "user"], 3)
    ]
    prompt = chats(name).prepare(ChatRequest(read_conversation(messages, TOOLS))).prompt.text
    places = [prompt.index(f"W{n}") for n in range(1, 9)]
    assert places == sorted(places) and "W0" in prompt and "Does note." in prompt and "ls" in prompt


def test_an_edited_reply_is_used_as_edited(chats, say):
    say("Reading about Paris.<|im_end|>")
    reply_to(chats("qwen2_5"), ASK)
    messages = [*ASK, {"role": "assistant", "content": "Reading about Rome."}, *ASK]
    _, _, report, turn = reply_to(chats("qwen2_5"), messages, sampling=Sampling(max_tokens=1))
    assert list(turn.prompt.tokens) == chats("qwen2_5").engine.tokenizer.encode(turn.prompt.text)
    assert "Rome" in turn.prompt.text and report.turn == "warm"


@pytest.mark.parametrize(
    ("name", "written", "stop", "wanted"),
    [
        ("qwen2_5", "Reading together SECRET<|im_end|>", ["her SECRET"], "assistant\nReading toget<|im_end|>"),
        ("qwen2_5", "Reading<|im_start|> on<|im_end|>", [], "assistant\nReading on<|im_end|>"),
        ("qwen3", "<think>\nSECRET\n</think>\n\nReading.<|im_end|>", [], "assistant\nReading.<|im_end|>"),
    ],
    ids=["past a stop string", "a stray control token", "reasoning that the template drops"],
)
def test_replay_restores_nothing_that_should_not_be_there(chats, say, name, written, stop, wanted):
    say(written)
    reply = reply_to(chats(name), ASK, sampling=Sampling(stop=stop))[0]
    turn = chats(name).prepare(ChatRequest(read_conversation([*ASK, *echoed(reply)], TOOLS), template_variables=THINK))
    assert wanted in turn.prompt.text == chats(name).engine.tokenizer.decode(list(turn.prompt.tokens))


LOG = "\n".join(f"step {n} took {random.Random(n).choice('abcdefgh')} turns" for n in range(400))
LONG = agent_session(("make", LOG))


def retrieve(identifier="1.21"):
    return f'<tool_call>\n{{"name": "hotzone_retrieve", "arguments": {{"id": "{identifier}"}}}}\n</tool_call>'


def test_retrieval_is_answered_within_the_turn_and_the_next_turn_is_warm(chats, say):
    chat = chats("qwen2_5")
    say(
        f"Checking.\n{retrieve('9.9')}<|im_end|>", f"{retrieve()}<|im_end|>", "It took long.<|im_end|>", "Bye<|im_end|>"
    )
    reply, finish, first, turn = reply_to(chat, LONG, mode=Mode.AUTO)
    assert "step 200 " not in turn.prompt.text
    assert (reply.content, reply.tool_calls) == ("Checking.\n\nIt took long.", ())
    assert finish.prompt_tokens > first.prompt_tokens + 2000

    _, _, second, turn = reply_to(chat, [*LONG, *echoed(reply)], mode=Mode.AUTO)
    assert "step 200 " in turn.prompt.text and "No omitted lines have that id" in turn.prompt.text
    assert second.hot_tokens == second.reused_tokens == finish.prompt_tokens + finish.generated_tokens - 1


def test_a_clients_call_beside_a_retrieval_is_delivered(chats, say):
    chat = chats("qwen2_5")
    say(f"<tool_call>\n{OBJECTS[0]}\n</tool_call>\n{retrieve()}<|im_end|>", "Bye<|im_end|>")
    reply, finish, _, _ = reply_to(chat, LONG, mode=Mode.AUTO)
    assert calls_of(reply) == CALLS[:1]
    _, _, second, turn = reply_to(chat, [*LONG, *echoed(reply)], mode=Mode.AUTO)
    assert turn.prompt.text.index("<tool_response>\nok") < turn.prompt.text.index("step 200 ")
    assert second.reused_tokens == finish.prompt_tokens + finish.generated_tokens - 1


def test_a_fourth_retrieval_is_ruled_out(chats, say):
    say(*[f"{retrieve('0.0')}<|im_end|>"] * 4)
    with pytest.raises(RuntimeError, match="grammar forbids"):
        reply_to(chats("qwen2_5"), LONG, mode=Mode.TOKEN)


@pytest.mark.parametrize(
    "constraints", [Constraints(calls="none"), Constraints(calls="required"), Constraints(schema={})]
)
def test_nothing_new_is_elided_where_retrieval_is_ruled_out(chats, constraints):
    messages = agent_session(("make", LOG), task="Not seen before.")
    turn = chats("qwen2_5").prepare(
        ChatRequest(read_conversation(messages, TOOLS), mode=Mode.TOKEN, constraints=constraints)
    )
    assert "lines omitted:" not in turn.prompt.text and "hotzone_retrieve" in turn.prompt.text
