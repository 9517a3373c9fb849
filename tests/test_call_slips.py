"""Calls as real models write them: held by the default grammar, and read as they were meant."""

import functools
import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotzone.compression.openai_format import read_conversation
from hotzone.server.chat.prompt.tools import functions_of
from hotzone.server.chat.reply.events import Content
from hotzone.server.chat.reply.parsing import ReplyParser, Syntax, message_of
from hotzone.server.chat.reply.tool_formats.base import Function
from hotzone.server.chat.reply.tool_formats.lark import Lark
from hotzone.server.chat.reply.tool_formats.source import TOKEN_SIGN
from hotzone.server.chat.reply.tool_formats.values import repaired
from hotzone.server.chat.service import Chat
from hotzone.server.chat.types import ChatRequest, Constraints
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import RequestError, Sampling
from hotzone.server.engine.settings import EngineSettings
from support import real_template, take_turn, tool

BASH = tool("bash", command="string", limit="integer")
TOOLS = [BASH, tool("note", text="string", tags="array")]
ASK = [{"role": "user", "content": "Do it."}]
# For each template: what comes before and after a call's arguments.
AROUND = {
    "qwen2_5": ('<tool_call>\n{"name": "bash", "arguments": ', "}\n</tool_call>"),
    "llama3_1": ('{"name": "bash", "parameters": ', "}"),
    "mistral_nemo": ('[TOOL_CALLS][{"name": "bash", "arguments": ', "}]"),
    "mistral_medium_3_5": ("[TOOL_CALLS]bash[ARGS]", ""),
    "gemma4_v10": ("<|tool_call>call:bash", "<tool_call|>"),
    "qwen3_coder": ("<tool_call>\n<function=bash>\n", "</function>\n</tool_call>"),
}
JSON_FORMATS = list(AROUND)[:4]
LS = [("bash", {"command": "ls"})]


def call(name, arguments):
    return arguments.join(AROUND[name])


OBJECT = '{"name": "bash", "arguments": {"command": "ls"}}'
TAGGED = call("qwen2_5", '{"command": "ls"}')
GHOST = TAGGED.replace("bash", "ghost")
FUNCTION = "<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>"
XML = f"<tool_call>\n{FUNCTION}\n</tool_call>"
GEMMA = call("gemma4_v10", '{command:<|"|>ls<|"|>}')


@pytest.fixture
def heard(chats, say):
    """The reply and its finish, when the engine is made to say a text. It raises if a grammar forbids the text."""

    def hear(name, written, tools=TOOLS, *, stop=(), max_tokens=300, think=True, **options):
        say(written + "<|im_end|>")
        options |= {"sampling": Sampling(max_tokens=max_tokens, stop=stop)}
        _, events = take_turn(chats(name), ASK, tools, template_variables={"enable_thinking": think}, **options)
        return message_of(event for event in events if isinstance(event, Content)), events[-2].finish

    return hear


def summary(message):
    return message.reasoning, message.content, [(one.name, json.loads(one.arguments)) for one in message.tool_calls]


def parsed(chat, text, *, piece, in_thought=False, stop=()):
    template = chat.template
    text = template.control_tokens.pattern.sub(TOKEN_SIGN + r"\1", text)
    form, ids = template.adapter.call_format, template.control_tokens.ids
    parser = ReplyParser(Syntax(ids, template.thinking, in_thought, form, functions_of(TOOLS)), 0, stop)
    events = [event for start in range(0, len(text), piece) for event in parser.feed(text[start : start + piece])]
    return message_of(events + parser.feed("", last=True)), parser


def check(chats, heard, name, written, wanted, **options):
    """Through the engine and its grammar, and then in the parser alone, whole and a character at a time."""
    reply, finish = heard(name, written, **options)
    assert (summary(reply), finish.reason) == (wanted, "stop")
    for piece in (1, 10_000):
        message, _ = parsed(chats(name), written, piece=piece, in_thought=name == "qwen3_5_think", **options)
        assert summary(message) == wanted


UNESCAPED = [
    r"find . -exec grep -l '\d+' {} \;",
    r"grep '\bword\b\s' C:\users",
    "cat <<EOF\n\tone\nEOF",
    'echo "hi there" > "a b"',
    """python -c 'print("a", "b".split(","))'""",
    """echo '{"a": "x", "b": ["y"]}'""",
    "cd C:\\Windows\\",
    r"copy C:\Program Files\nodejs\test.js d:\temp\new\data",
]


@pytest.mark.parametrize("name", JSON_FORMATS)
def test_a_value_that_was_not_escaped_reaches_the_tool_as_written(chats, heard, name):
    for command in UNESCAPED:
        wanted = None, "", [("bash", {"limit": 2, "command": command})]
        check(chats, heard, name, call(name, f'{{"limit": 2, "command": "{command}"}}'), wanted)


@pytest.mark.parametrize("name", JSON_FORMATS)
@pytest.mark.parametrize("strict", [False, True])
def test_a_backslash_is_kept_under_any_grammar(heard, name, strict):
    tools = [{"type": "function", "function": BASH["function"] | {"strict": strict}}]
    written = call(name, f'{{"command": "{UNESCAPED[0]}", "limit": 1}}')
    reply, _ = heard(name, written, tools, think=False, constraints=Constraints("required"))
    assert summary(reply)[2] == [("bash", {"command": UNESCAPED[0], "limit": 1})]


def xml(body):
    return "qwen3_coder", call("qwen3_coder", body)


def gemma(body):
    return "gemma4_v10", call("gemma4_v10", body)


SLIPS = {
    "other order": ("qwen2_5", '<tool_call>{"arguments":{"command":"ls"},"name":"bash"}</tool_call>', {}),
    "no outer brace": ("qwen2_5", TAGGED.replace("}}", "}"), {}),
    "no closing tag": ("qwen2_5", TAGGED.removesuffix("</tool_call>"), {}),
    "no opening tag": ("qwen2_5", TAGGED.removeprefix("<tool_call>\n"), {}),
    "no tags": ("qwen2_5", OBJECT, {}),
    "no closing quote": ("qwen2_5", TAGGED.replace('ls"', "ls"), {}),
    "arguments in a string": ("qwen2_5", call("qwen2_5", json.dumps('{"command": "ls"}')), {}),
    "Python": ("qwen2_5", call("qwen2_5", '{"command": "ls", "a": None, "b": .5,}'), {"a": None, "b": 0.5}),
    "no float": ("qwen2_5", call("qwen2_5", '{"command": "ls", "at": 12e4567}'), {"at": "12e4567"}),
    "a last backslash": ("qwen2_5", call("qwen2_5", r'{"in": "C:\", "command": "ls"}'), {"in": "C:\\"}),
    "a lone quote": ("qwen2_5", call("qwen2_5", '{"a": "5" disk", "command": "ls"}'), {"a": '5" disk'}),
    "no path": ("qwen2_5", call("qwen2_5", r'{"a": "A:\nb\nc \d", "command": "ls"}'), {"a": "A:\nb\nc \\d"}),
    "a fraction": ("qwen2_5", call("qwen2_5", '{"command": "ls", "limit": 1/2}'), {"limit": "1/2"}),
    "markers in a value": (
        "qwen2_5",
        call("qwen2_5", '{"command": "a <think> </tool_call> b"}'),
        {"command": "a <think> </tool_call> b"},
    ),
    "Llama's type": ("llama3_1", '{"type": "function", "name": "bash", "parameters": {"command": "ls"}}', {}),
    "XML with no opening tag": ("qwen3_coder", XML.removeprefix("<tool_call>\n"), {}),
    "XML with no tags": ("qwen3_coder", FUNCTION, {}),
    "no </parameter>": (*xml("<parameter=command>\nls\n<parameter=limit>\n5\n"), {"limit": 5}),
    "no >": (*xml("<parameter=limit\n5\n</parameter\n<parameter=command\nls\n</parameter>\n"), {"limit": 5}),
    "no </function>": ("qwen3_coder", XML.replace("</function>\n", ""), {}),
    "an empty integer": (*xml("<parameter=limit>\n\n</parameter>\n<parameter=command>\nls\n</parameter>\n"), {}),
    "</parameter> in a value": (
        *xml("<parameter=command>\ngrep '</parameter>' a\n</parameter>\nb\n</parameter>\n"),
        {"command": "grep '</parameter>' a\n</parameter>\nb"},
    ),
    "plain quotes": (*gemma("""{command:"ls a, b}",x:'c'}"""), {"command": "ls a, b}", "x": "c"}),
    "key=value": (*gemma('{command=<|"|>ls<|"|>, limit=5}'), {"limit": 5}),
    "mixed quotes": (*gemma('{command:<|"|>ls"}'), {}),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_slips_are_recovered(chats, heard, slip):
    name, written, arguments = SLIPS[slip]
    check(chats, heard, name, written, (None, "", [("bash", {"command": "ls"} | arguments)]))


THOUGHTS = {
    "never closed": ("qwen3_5_think", f"So.\n\n{XML}\n{XML}", ("So.", "", LS * 2)),
    "never closed, in JSON": ("qwen3", f"<think>\nSo.\n{TAGGED}", ("So.", "", LS)),
    "never closed, in Gemma": ("gemma4_v10", f"<|channel>thought\nSo.{GEMMA}", ("So.", "", LS)),
    "a draft": ("qwen3_5_think", f"So.\n{XML}\n</think>\n\nNo.", (f"So.\n{XML}", "No.", [])),
    "half a draft": (
        "qwen3",
        f'<think>\n<tool_call>\n{{"name": "x\n</think>\n{TAGGED}',
        ('<tool_call>\n{"name": "x', "", LS),
    ),
    "a draft and then the call": ("qwen3_5_think", f"{XML}\nYes.\n{XML}", (f"{XML}\nYes.", "", LS)),
    "a draft that is dropped": ("qwen3_5_think", f"{XML}\nNo.", (f"{XML}\nNo.", "", [])),
    "after text": ("gemma4_v10", f"Well.<|channel>thought\nSo.\n<channel|>{GEMMA}", ("So.", "Well.", LS)),
    "between texts": ("qwen3", "Well.\n<think>\nSo.\n</think>\n\nYes.", ("So.", "Well.\nYes.", [])),
    "a stray closing": ("gemma4_v10", "Well.<channel|>", (None, "Well.", [])),
}


@pytest.mark.parametrize("case", THOUGHTS)
def test_thoughts_are_told_from_calls_and_text(chats, heard, case):
    check(chats, heard, *THOUGHTS[case])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "Calls go between <tool_call> and </tool_call>, and `<think>` or </think> mark a thought."),
        ("qwen2_5", f"Like this:\n```xml\n{TAGGED}\n```"),
        ("qwen2_5", 'Like this:\n```\n<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>\n```\nSee?'),
        ("qwen2_5", f"Write `<tool_call>{OBJECT}</tool_call>` for that."),
        ("qwen2_5", f"It would be:\n{OBJECT}"),
        ("qwen2_5", '{"name": "Ada", "arguments": {}}'),
        ("qwen2_5", '{"name": "bash", "version": "5.2"}'),
        ("llama3_1", '{"name": "bash", "description": "A shell.", "parameters": {"type": "object"}}'),
        ("qwen2_5", f"Write `it {TAGGED.replace(chr(10), '')}` for that."),
        ("qwen2_5", f"```xml\n{TAGGED}\n```\nThat is how it looks."),
        ("qwen2_5", f"```\n{GHOST}\n```"),
        ("qwen2_5", f"Like this:\n~~~\n{GHOST}\n~~~"),
        ("qwen2_5", f"1. Write:\n    ```\n    {GHOST}\n    ```"),
        ("qwen2_5", f"Like this:\n````\n```\n{GHOST}\n```\n````"),
        ("qwen3_coder", f"Like this:\n```\n{FUNCTION}\n```"),
        ("qwen3_coder", f"{FUNCTION}\nis how it looks."),
        ("qwen3_coder", "Start with <function=bash> or\n<function=other>\n</function>"),
    ],
)
def test_prose_about_a_call_is_neither_a_call_nor_bent(chats, heard, name, text):
    check(chats, heard, name, text, (None, text, []))


def test_a_call_after_code_or_wrapped_in_a_fence_is_a_call(chats, heard):
    check(chats, heard, "qwen2_5", f"```ls```\n{TAGGED}\nDone.", (None, "```ls```\nDone.", LS))
    check(chats, heard, "qwen2_5", f"```\n{TAGGED}\n```", (None, "``````", LS))


def test_an_answer_under_a_schema_is_no_call(heard):
    reply, _ = heard("qwen2_5", OBJECT, constraints=Constraints(schema={"type": "object"}))
    assert summary(reply) == (None, OBJECT, [])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        *((name, call(name, "{}").replace("bash", "ghost")) for name in AROUND if name != "llama3_1"),
        *((name, call(name, '{"command": oops}')) for name in JSON_FORMATS),
        *((name, AROUND[name][0]) for name in AROUND),
        ("qwen2_5", f"{TAGGED}\n<tool_call>\nbash(ls)"),
        ("qwen3", "<think>\nSo.\n</think>\n\n<tool_call>\nbash(ls)"),
        ("llama3_1", call("llama3_1", "{}") + "; " + call("llama3_1", '{"a": [1}')),
        ("mistral_nemo", f'[TOOL_CALLS][{OBJECT}, {{"name": "ghost"}}]'),
    ],
)
def test_the_default_grammar_rules_out_what_cannot_be_read(heard, name, written):
    with pytest.raises(RuntimeError, match="grammar forbids"):
        heard(name, written)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('ab"\\\b\n{}[],:é '),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"\\}:', max_size=3), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60)
@given(values=st.lists(JSON_VALUES, max_size=3), style=st.sampled_from([{}, {"indent": 1}, {"separators": (",", ":")}]))
def test_a_call_that_was_right_passes_the_grammar_and_comes_through_to_the_letter(chats, quick_engine, values, style):
    arguments = json.dumps(dict(zip("abc", values, strict=False)), **style)
    message, _ = parsed(chats("qwen2_5"), call("qwen2_5", arguments), piece=3)
    assert [one.arguments for one in message.tool_calls] == [arguments] == [repaired(arguments)]
    matcher = default_matcher(chats("qwen2_5"))
    for token in quick_engine.tokenizer.encode(call("qwen2_5", arguments) + "<|im_end|>"):
        assert allows(matcher.allowed(), token)
        matcher.accept(token)


def test_valid_escapes_after_a_drive_letter_are_no_path(chats):
    arguments = json.dumps({"a": "C:\té", "b": "d:\nb\\c"})
    assert parsed(chats("qwen2_5"), call("qwen2_5", arguments), piece=1)[0].tool_calls[0].arguments == arguments


@functools.cache
def _compiled(chat):

    turn = chat.prepare(ChatRequest(read_conversation(ASK, TOOLS)))
    request, _ = chat._requests.request(turn, turn.prompt)
    return chat.engine.host.loaded.core._compile_grammar(request.grammar)


def default_matcher(chat):
    return _compiled(chat).fork()


def allows(mask, token):
    return not mask or mask[token // 8] >> token % 8 & 1


def test_text_has_no_mask_and_a_draft_may_be_undone_anywhere(chats, quick_engine):
    tokens = quick_engine.tokenizer.encode(f"Well.\n{TAGGED}\n{TAGGED} Done.")
    plain, drafted, masks = default_matcher(chats("qwen2_5")), default_matcher(chats("qwen2_5")), []
    for place, token in enumerate(tokens):
        for guess in (draft := tokens[place : place + 15]):
            drafted.accept(guess)
        drafted.undo(len(draft))
        masks.append(plain.allowed())
        assert drafted.allowed() == masks[-1]
        plain.accept(token)
        drafted.accept(token)
    assert [is_held for is_held, _ in itertools.groupby(map(bool, masks))] == [False, True, False, True, False]
    assert not any(masks[:4] + masks[-4:])


PIECES = [
    *"{}[],:=\"'\\\n <",
    "a",
    "1",
    "\\u1",
    "<parameter=command>",
    "<parameter=limit>",
    "</parameter>",
    '<|"|>',
    "<think>",
    "</think>",
]


@pytest.mark.parametrize("name", AROUND)
def test_whatever_follows_an_opening_a_finished_call_parses(chats, name):
    rng, finished = random.Random(0), 0
    for _ in range(150):
        body = "".join(rng.choices([*PIECES, *AROUND[name]], k=rng.randrange(12)))
        written = call(name, "<parameter=command>" + body if name == "qwen3_coder" else '{"a": ' + body + "}")
        (message, parser), (again, _) = (parsed(chats(name), written, piece=piece) for piece in (1, 10_000))
        assert message.content == again.content
        assert [one.arguments for one in message.tool_calls] == [one.arguments for one in again.tool_calls]
        for one in message.tool_calls[: -1 if parser.in_call else None]:
            finished += 1
            assert isinstance(json.loads(one.arguments), dict)
    assert finished > 30


@pytest.mark.parametrize(
    ("written", "stop", "wanted", "stopped_by"),
    [
        ("<think>\nSTOP\n</think>\n\nYes. STOP No.", ["STOP"], ("STOP", "Yes. ", []), "STOP"),
        ("<think>\nSo.\n</think>\n\nYes.\nNo.", ["\n"], ("So.", "Yes.", []), "\n"),
        (f"Well.\n{TAGGED}\n{TAGGED}", ["\n", "ls", "<tool"], (None, "Well.", LS * 2), None),
        (f"{TAGGED}\nSeen: nothing", ["Seen:"], (None, "\n", LS), "Seen:"),
        (f"See{TAGGED}", ["Seen:"], (None, "See", LS), None),
    ],
)
def test_a_stop_string_applies_to_the_answer_alone(chats, heard, quick_engine, written, stop, wanted, stopped_by):
    check(chats, heard, "qwen3", written, wanted, stop=stop)
    finish = heard("qwen3", written, stop=stop)[1]
    spent = written[: written.rindex(stopped_by) + len(stopped_by)] if stopped_by else written + "<|im_end|>"
    assert (finish.stop_string, finish.generated_tokens) == (stopped_by, len(quick_engine.tokenizer.encode(spent)))


def test_a_call_that_a_limit_cuts_off_is_left_out_of_a_whole_reply(steered, say, quick_engine):
    limit = len(quick_engine.tokenizer.encode(f"{TAGGED}\n{TAGGED}")) - 5
    say(*[f"{TAGGED}\n{TAGGED}"] * 3)
    function = BASH["function"]
    (choice,) = steered.openai.chat.completions.create(
        model="model", messages=ASK, tools=[BASH], max_tokens=limit
    ).choices
    assert ([one.function.arguments for one in choice.message.tool_calls], choice.finish_reason) == (
        ['{"command": "ls"}'],
        "length",
    )
    response = steered.openai.responses.create(
        model="model", input=ASK, tools=[{"type": "function", "strict": False, **function}], max_output_tokens=limit
    )
    assert ([item.arguments for item in response.output], response.status) == (['{"command": "ls"}'], "incomplete")
    tools = [{"name": "bash", "input_schema": function["parameters"]}]
    message = steered.anthropic.messages.create(model="model", messages=ASK, tools=tools, max_tokens=limit)
    assert ([block.input for block in message.content], message.stop_reason) == ([{"command": "ls"}], "max_tokens")


def test_a_call_in_a_thought_that_a_limit_cuts_off_stays_a_thought(heard, quick_engine):
    reply, finish = heard("qwen3_5_think", f"{XML}\n</think>", max_tokens=len(quick_engine.tokenizer.encode(XML)))
    assert (summary(reply), finish.reason) == ((XML, "", []), "length")


def odd(properties, *, strict=False, name="bash"):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


LOOK_AHEAD = {"type": "string", "pattern": r"^(?!\.)\b\w+"}
ODD = {
    "command": LOOK_AHEAD,
    "size": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "limit": {"$ref": "#/properties/size"},
    "lost": {"$ref": "https://example.com/nowhere"},
    "circle": {"$ref": "#/properties/circle"},
    "kind": {"type": "colour", "enum": 3},
} | {f"p{n}": {"type": "string"} for n in range(3000)}


def force(chat, definition, written):
    """Raises unless a forced call may be written so. It needs no prompt, which with these schemas would be long."""
    template = chat.template
    syntax = Syntax(template.control_tokens.ids, None, False, template.adapter.call_format, functions_of([definition]))
    grammar = chat._requests._grammars.for_reply(syntax, Constraints("required", several_calls=False), may_think=False)
    matcher = chat.engine.host.loaded.core._compile_grammar(grammar).fork()
    for token in chat.engine.tokenizer.encode(written + "<|im_end|>"):
        assert allows(matcher.allowed(), token)
        matcher.accept(token)


@pytest.mark.parametrize("name", AROUND)
def test_no_schema_fails_a_tool_that_is_not_strict(chats, name):
    arguments = "<parameter=limit>\n5\n</parameter>\n" if name == "qwen3_coder" else '{"limit": 5, "command": "."}'
    force(chats(name), odd(ODD), call(name, arguments))


def test_a_strict_tool_may_have_thousands_of_properties_or_references(chats):
    wide = odd({f"p{n}": {"type": "string"} for n in range(3000)}, strict=True)
    force(chats("qwen2_5"), wide, call("qwen2_5", '{"p7": "a", "p2999": "b"}'))
    with pytest.raises(RequestError, match="tool 'bash' has an object of more than 5,000"):
        force(chats("qwen2_5"), odd({str(n): {} for n in range(5001)}, strict=True), "")
    deep = odd({"a": {"$ref": "#/$defs/0"}}, strict=True)
    chain = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(7000)}
    deep["function"]["parameters"]["$defs"] = chain | {"7000": {}}
    force(chats("qwen2_5"), deep, call("qwen2_5", '{"a": [[]]}'))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4_v10"])
def test_a_strict_grammar_grows_with_its_schema(chats, name):
    def length(properties, **definitions):
        lark, schema = Lark({}), {"type": "object", "properties": {"text": {"type": "string"}} | properties}
        function = Function("bash", schema | {"$defs": definitions}, strict=True)
        return len(lark.source(chats(name).template.adapter.call_format.strict_call(lark, function)))

    names = [f"p{n}" for n in range(200)]
    assert length({key: {"$ref": "#"} for key in names[:4]}) < 20_000
    assert length({key: {"$ref": f"#/$defs/{key}"} for key in names}, **{key: {} for key in names}) < 100_000
    with pytest.raises(RequestError, match="as a grammar"):
        length({key: {"type": "integer", "$comment": "a" * 60_000} for key in names})


def test_a_reference_to_another_property_gives_a_value_its_type(heard):
    tools = [odd({"a": {"type": "string"}, "command": {"$ref": "#/properties/a"}})]
    assert summary(heard(*xml("<parameter=command>\n42\n</parameter>\n"), tools)[0])[2] == [("bash", {"command": "42"})]


def test_a_type_within_nested_choices_keeps_a_value_a_string(heard):
    optional = {"anyOf": [{"anyOf": [{"not": {}}, {"type": "string"}]}, {"type": "null"}, {"$ref": "#/properties/a"}]}
    tools = [odd({"a": optional, "b": {"allOf": [{"type": "string"}]}})]
    written = xml("<parameter=a>\n[abc]\n</parameter>\n<parameter=b>\n42\n</parameter>\n")
    assert summary(heard(*written, tools)[0])[2] == [("bash", {"a": "[abc]", "b": "42"})]


def test_a_strict_tool_that_cannot_be_enforced_is_named(chats):
    tools = [odd({}, strict=True), odd({"to": LOOK_AHEAD}, strict=True, name="mail")]
    with pytest.raises(RequestError, match=r"'mail' is strict.*cannot be enforced"):
        take_turn(chats("qwen2_5"), ASK, tools)


def test_a_strict_tool_is_held_to_its_schema_even_without_the_opening_tag(heard):
    tools = [odd({"command": {"enum": ["ls"]}}, strict=True)]
    written = "Well.\n" + XML.removeprefix("<tool_call>\n")
    assert summary(heard("qwen3_coder", written, tools)[0]) == (None, "Well.", LS)
    with pytest.raises(RuntimeError, match="grammar forbids"):
        heard("qwen3_coder", written.replace("ls", "rm"), tools)


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_go_on_inside_calls_and_a_forbidden_token_is_drawn_again(quick_model, overlap):
    """The model's logits favour the script, which names a tool that does not exist."""
    with Engine(EngineSettings(quick_model, dtype="float32", kv_cache_memory=2**24, overlap=overlap)) as engine:
        runner, encode = engine.host.loaded.runner, engine.tokenizer.encode
        written = call("qwen2_5", '{"command": "' + "echo one two three; " * 6 + '"}')
        script, sample, masked = encode(f"Well.\n{written}<|im_end|>"), runner.sample, []
        slip = script.index(*encode("bash"))

        def favouring(drawn, logits, rows, draws):
            for row, draw in zip(rows, draws, strict=True):
                logits[row, script[min(draw.place, len(script) - 1)]] = 100
                logits[row, encode(" ghost")[0]] = 200 * (draw.place == slip)
                masked.extend([draw.place] * bool(draw.mask))
            sample(drawn, logits, rows, draws)

        runner.sample = favouring
        tools, sampling = [BASH], Sampling(temperature=0, max_tokens=200)
        _, events = take_turn(Chat(engine, real_template("qwen2_5")), ASK, tools, sampling=sampling)
        reply = message_of(event for event in events if isinstance(event, Content))
        assert summary(reply) == (None, "Well.", [("bash", {"command": "echo one two three; " * 6})])
        assert engine.stats().counters.accepted_tokens > 12
        assert min(masked) > 3 and (overlap or masked == [slip])


@pytest.mark.parametrize("name", list(AROUND)[:5])
def test_an_array_in_quotes_is_taken_out_only_where_no_string_is_allowed(chats, heard, name):
    for tags, wanted in ('["a", 1]', ["a", 1]), ("[a] b", "[a] b"), ("{}", "{}"):
        written = call(name, json.dumps({"text": "[1]", "tags": tags})).replace("bash", "note")
        check(chats, heard, name, written, (None, "", [("note", {"text": "[1]", "tags": wanted})]))
