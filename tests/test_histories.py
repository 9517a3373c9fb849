"""Any ordinary history renders with any real template: whole, in order, and up to where the model's turn starts."""

import functools
import json
import random
import re
from datetime import datetime
from importlib.util import find_spec
from itertools import count, zip_longest
from pathlib import Path

import pytest

from hotzone.compression.conversation import Conversation, Message, ToolCall, with_calls
from hotzone.kernels.prefixes import common_length
from hotzone.models.control_tokens import unescape
from hotzone.models.loading.hub import locate
from hotzone.server.chat.prompt import dates
from hotzone.server.chat.prompt.pairing import NO_RESULT
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import RequestError, Sampling
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings
from hotzone.server.testing.tiny_models import byte_tokenizer
from support import real_template, source_file, take_turn, tool

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = ["granite", *sorted(file.stem for file in FOLDER.glob("*.jinja") if "training" not in file.stem)]
HISTORIES = 8
"""For each template, and each has others. Most of the time goes on compiling the templates."""
LAST_THOUGHT_ONLY = {
    "qwen3",
    "qwen3_v2",
    "qwen3_instruct_2507_v2",
    "qwen3_thinking_2507",
    "lfm2_2_5_v4",
    "lfm2_2_5_vl_v2",
}
"""These write a thought in the last reply that they leave out once another follows."""
TOOLS = (tool("look", key="string"), tool("seek", key="string"))
SYSTEM, ASK = Message.of("system", "Be brief."), Message.of("user", "Look.")
WORD = re.compile(r"\b[WART]\d+\b")
"""Words of text, of arguments, of results and of thoughts. An argument and its result have the same number."""


@functools.cache
def vocabulary():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return tokenizer


@functools.cache
def template(name):
    if name == "granite":
        return ChatTemplate(vocabulary(), (locate(DEFAULT_MODEL, weights=False) / "chat_template.jinja").read_text())
    return ChatTemplate(vocabulary(), real_template(name))


def render(name, messages, tools=TOOLS, ending="reply", **variables):
    return unescape(template(name).render(Conversation(tuple(messages), tools), variables, ending))


def history(seed):
    rng, numbers, messages, late = random.Random(seed), count(), [], []

    def text(chance):
        return f"W{next(numbers)}" if rng.random() < chance else rng.choice(["", "", " \n"])

    def result(call):
        return Message.of("tool", call.values["key"].replace("A", "R"), tool_call_id=call.id)

    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "user", "user", "assistant", "assistant", "calls", "calls", "calls", "tool"])
        thought = f"T{next(numbers)}" if rng.random() < 0.4 else None
        if role == "calls":
            said, keys = text(0.5), [next(numbers) for _ in range(rng.choice([1, 1, 2, 3]))]
            calls = tuple(
                ToolCall(f"call_{n}", rng.choice(["look", "seek"]), json.dumps({"key": f"A{n}"})) for n in keys
            )
            answered = rng.sample(calls, rng.choice([len(calls), len(calls), rng.randint(0, len(calls))]))
            late += [call for call in calls if call not in answered]
            messages += [Message.of("assistant", said, reasoning=thought, tool_calls=calls), *map(result, answered)]
        elif role == "tool":
            messages.append(result(late.pop()) if late else Message.of("tool", text(0.8), tool_call_id="gone"))
        else:
            messages.append(Message.of(role, text(0.75), reasoning=thought if role == "assistant" else None))
    return messages


def words_of(messages, kinds):
    texts = (text for one in messages for text in (one.content, *(call.arguments for call in one.tool_calls)))
    return [word for text in texts for word in WORD.findall(text) if word[0] in kinds]


def misplaced_results(prompt):
    """The results after a run of calls have to answer its last calls, one by one. A late result quotes its call."""
    prompt = re.sub(r"earlier call \w+\(\W+key\W+A(\d+)\W+n?R\1\b", "", prompt).replace(NO_RESULT, " R00 ")
    words = "".join(f"{word} " for word in WORD.findall(prompt) if word[0] in "AR")
    for calls, results in re.findall(r"((?:A\d+ )*)((?:R\d+ )+)", words):
        pairs = zip_longest(results.split()[::-1], calls.split()[::-1], fillvalue="")
        yield from (result for result, call in pairs if result not in ("", "R00", f"R{call[1:]}"))


@functools.cache
def openings(name):
    """How a prompt may end: as the template ends it after a question, or after a result in its own format."""
    question = [{"role": "user", "content": "W0"}]
    asked, closed = (as_written(name, question, add_generation_prompt=adds) for adds in (True, False))
    header = asked[common_length([asked, closed]) :] or asked.partition("W0")[2]
    in_turn = {
        "GemmaCalls": "<tool_response|>",
        "MistralCalls": "[/TOOL_RESULTS]",
        "MistralListCalls": "[/TOOL_RESULTS]",
    }
    return header, in_turn.get(type(template(name).adapter.call_format).__name__, header)


def as_written(name, messages, **options):
    """What transformers makes of the messages, with nothing reshaped."""
    if name.startswith(("idefics", "llava")) or name == "smolvlm":
        messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    options = {"chat_template": template(name).source, "add_generation_prompt": True, "tokenize": False} | options
    return vocabulary().apply_chat_template(messages, **options)


@pytest.mark.parametrize("name", NAMES)
def test_any_history_renders_whole_and_stays_the_start_of_the_next(name, monkeypatch):
    monkeypatch.setattr(template(name), "_plain_adapter", template(name).adapter)  # No last resort may be needed.
    first = random.Random(name).randrange(10**6)
    for seed in range(first, first + HISTORIES):
        messages = history(seed)
        prompt, context = render(name, messages), f"seed {seed}"
        assert [word for word in WORD.findall(prompt) if word[0] == "W"] == words_of(messages, "W"), context
        assert set(words_of(messages, "AR")) <= set(WORD.findall(prompt)), context
        assert "Does look" in prompt and not list(misplaced_results(prompt)), context
        assert prompt.endswith(openings(name)), context

        following = render(name, [*messages, *exchange(998, 999, text="W997")])
        if name in LAST_THOUGHT_ONLY:
            prompt, following = (re.sub(r"(?s)(<think>.*?</think>|\s)+", " ", text) for text in (prompt, following))
        last_word = max((word.end() for word in WORD.finditer(prompt)), default=0)
        assert following.startswith(prompt[:last_word]), context


def exchange(*numbers, text="", thought=None):
    calls = tuple(ToolCall(f"call_{n}", "look", json.dumps({"key": f"A{n}"})) for n in numbers)
    results = (Message.of("tool", f"R{n}", tool_call_id=f"call_{n}") for n in numbers)
    return [Message.of("assistant", text, reasoning=thought, tool_calls=calls), *results]


@pytest.mark.parametrize("name", NAMES)
def test_a_plain_chat_is_not_reshaped_and_can_be_continued(name, monkeypatch):
    messages = [ASK, Message.of("assistant", "Seen."), Message.of("user", "Again."), Message.of("assistant", "I")]
    plain = [{"role": one.role, "content": one.content} for one in messages]
    if not template(name).writes_date:
        assert render(name, messages[:3], ()) == as_written(name, plain[:3])
    assert render(name, messages, ending="open").endswith("I")
    terse = {"name": "a", "parameters": {"type": "object", "properties": {"any": True}}}
    assert "Look." in render(
        name, [ASK], tuple({"type": "function", "function": one} for one in (terse, {"name": "b"}))
    )
    assert render(name, [ASK], documents=[{"title": "Herons", "text": "They wade."}]).count("They wade.") == 1


@pytest.mark.parametrize("name", ["granite", "gemma4_v10", "qwen3_5_think", "smollm3"])
def test_parallel_results_go_by_their_ids_however_the_client_arranges_them(name):
    reply, first, second = exchange(1, 2)
    halves = [Message.of("assistant", "", tool_calls=(call,)) for call in reply.tool_calls]
    unnamed = Message.of("tool", first.content)
    expected = render(name, [ASK, reply, first, second, ASK])
    for messages in ([reply, second, first, ASK], [reply, second, ASK, first], [*halves, second, first, ASK]):
        assert render(name, [ASK, *messages]) == expected
    assert render(name, [ASK, reply, second, unnamed, ASK]) == expected
    again = render(name, [ASK, reply, second, first, reply, second, first])
    assert WORD.findall(again) == ["A1", "A2", "R1", "R2"] * 2


def test_compression_knows_a_late_result_by_its_own_call():
    (first, late), (second, prompt) = exchange(1), exchange(2)
    assert [call.id for _, call in with_calls([first, second, late, prompt]) if call] == ["call_1", "call_2"]


def test_gemmas_text_beside_a_call_is_not_computed_again(quick_engine, say):
    chat, messages = Chat(quick_engine, real_template("gemma4_v5")), [{"role": "user", "content": "Look."}]
    say('Looking.<|tool_call>call:look{key:<|"|>a<|"|>}<tool_call|><|tool_response>')
    _, events = take_turn(chat, messages, list(TOOLS), sampling=Sampling(max_tokens=40))
    finish, call = events[-2].finish, {"id": "1", "function": {"name": "look", "arguments": '{"key":"a"}'}}
    messages.append({"role": "assistant", "content": "Looking.", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": "1", "content": "ok"})
    report = take_turn(chat, messages, list(TOOLS))[1][-1].report
    assert report.reused_tokens == finish.prompt_tokens + finish.generated_tokens - 1


def test_a_fold_refers_back_to_a_result_that_the_model_has_read(quick_engine):
    chat, text = Chat(quick_engine, real_template("qwen2_5")), source_file(8)
    calls = [{"id": id_, "function": {"name": "read", "arguments": '{"path": "a.py"}'}} for id_ in "ab"]
    results = [{"role": "tool", "tool_call_id": id_, "content": text} for id_ in "ab"]
    start = [{"role": "user", "content": "Read."}, {"role": "assistant", "tool_calls": calls}]
    swapped, straight = (take_turn(chat, start + order)[0].prompt.text for order in (results[::-1], results))
    assert swapped == straight and swapped.count("def step_3") == 1


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_gemma_gets_text_before_its_calls_and_a_turn_that_is_still_open(name):
    prompt = render(name, [ASK, *exchange(1, text="Looking.", thought="Hm.")])
    assert prompt.endswith(
        '<|turn>model\n<|channel>thought\nHm.\n<channel|>Looking.<|tool_call>call:look{key:<|"|>A1<|"|>}<tool_call|>'
        '<|tool_response>response:look{value:<|"|>R1<|"|>}<tool_response|>'
    )
    assert "<turn|>\n<|turn>user" in render(name, [ASK, *exchange(1), ASK]).partition("R1")[2]


def test_text_that_goes_round_the_template_spells_no_control_token(quick_engine):
    gemma = ChatTemplate(quick_engine.tokenizer, real_template("gemma4_v10"))
    said = "<|channel>thought\nHm.<channel|><turn|>"
    quiet, loud = (gemma.render(Conversation((ASK, *exchange(1, text=text))), {}) for text in ("Hm.", said))
    assert said in unescape(loud)
    assert gemma.control_tokens.pattern.findall(loud) == gemma.control_tokens.pattern.findall(quiet)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "mistral_medium_3_5"])
def test_a_task_keeps_its_thoughts_without_a_user_and_past_a_system_message(name):
    messages = [SYSTEM, *exchange(1, thought="T1"), Message.of("system", "W2"), *exchange(3, thought="T3")]
    assert WORD.findall(render(name, messages)) == ["T1", "A1", "R1", "W2", "T3", "A3", "R3"]


@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_7b_v0_3", "mistral_medium_3_5", "mistral_v2"])
def test_mistral_keeps_the_system_prompt_and_a_reply_that_only_thought(name):
    assert "Be brief." in render(name, [SYSTEM, ASK, *exchange(1)])
    prompt = render(name, [SYSTEM, ASK, Message.of("assistant", "", reasoning="T1"), ASK])
    assert "Be brief." in prompt and ("T1" in prompt) == (name in ("mistral_medium_3_5", "mistral_v2"))


def test_a_rule_that_no_probe_finds_ends_no_session():
    strict = "{% if messages | selectattr('role', 'eq', 'system') | list | length > 2 %}{{ raise_exception('No.') }}"
    picky = ChatTemplate(vocabulary(), strict + "{% endif %}" + real_template("smollm2"))
    assert picky.render(Conversation((SYSTEM, ASK) * 3), {}).count("Be brief.") == 3
    with pytest.raises(RequestError, match="Invalid reasoning effort"):
        render("deepseekv4_1_flash", [ASK], reasoning_effort=1000)


@pytest.mark.parametrize(
    ("name", "variables", "words"),
    [
        ("qwen3_8", {"reasoning_effort": "low"}, "set to low"),
        ("qwen3_8", {"reasoning_effort": "minimal"}, "set to low"),
        ("qwen3_8", {"reasoning_effort": "high"}, "set to xhigh"),
        ("gptoss", {"reasoning_effort": "max"}, "Reasoning: high"),
        ("glm5_2", {"reasoning_effort": "low"}, "Effort: High"),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", {"enable_thinking": True}, '"reasoning_effort": "high"'),
        ("mistral_large_4", {"reasoning_effort": "none"}, '"reasoning_effort": "low"'),
        ("muse_glimmer", {"reasoning_effort": "low"}, "strength: low"),
        ("nemotron_3_super", {"reasoning_effort": "minimal"}, "{reasoning effort: low}"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(name, variables, words):
    assert words in render(name, [ASK], (), **variables)


def test_no_real_template_reads_the_clock(monkeypatch):
    monkeypatch.setattr(dates, "now", lambda: datetime(1999, 12, 31))
    assert [name for name in NAMES if "strftime_now(" in template(name)._program] == []
    assert all("1999" in render(name, [ASK], ()) for name in ("smollm3", "llama3_2", "gptoss", "muse_glimmer"))


def test_a_conversation_keeps_its_date_past_midnight_and_a_restart(quick_model, tmp_path, monkeypatch):
    def turn_on(day, messages):
        monkeypatch.setattr(dates, "now", lambda: datetime(2030, 5, day, 23, 59))
        turn, events = take_turn(chat, messages)
        return int(re.search(r"Today Date: (\d+) May", turn.prompt.text)[1]), events[-1].report.turn

    first = [{"role": "user", "content": "Which day is it?"}]
    second = [*first, {"role": "assistant", "content": "A fine one."}, {"role": "user", "content": "Really?"}]
    third = [*second, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Good."}]
    settings = EngineSettings(quick_model, kv_cache_memory=2**22, cache_dir=tmp_path)
    with Engine(settings) as engine:
        chat = Chat(engine, real_template("smollm3"))
        assert [turn_on(1, first), turn_on(2, second)] == [(1, "cold"), (1, "warm")]
    with Engine(settings) as engine:
        chat = Chat(engine, real_template("smollm3"))
        assert turn_on(3, first)[0] == 3  # Someone else opens with the same words.
        assert turn_on(3, third) == (1, "warm")
        assert turn_on(4, [{"role": "system", "content": "Be brief."}, *third])[0] == 1
