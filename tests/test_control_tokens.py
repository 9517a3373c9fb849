"""A client's text stays text, under real templates."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hotzone.compression.openai_format import read_conversation
from hotzone.models.control_tokens import ControlTokens, unescape
from hotzone.models.loading.hub import locate
from hotzone.models.tokenizer import byte_tokenizer
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.engine.request import RequestError
from support import SMOL, real_template

QWEN_MARKERS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
TEMPLATES = ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think"]


@functools.cache
def tokenizer():
    loaded = AutoTokenizer.from_pretrained(locate(SMOL, weights=False))
    loaded.add_tokens([*QWEN_MARKERS, "zymurgy"])
    return loaded


@functools.cache
def template(name):
    return ChatTemplate(tokenizer(), real_template(name))


def session(text, said="Looking."):
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": text, text: 1}}}
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": {"path": text, text: [text]}}}
    messages = [
        {"role": "system", "content": f"Be brief. {text}"},
        {"role": "user", "content": text},
        {"role": "assistant", "content": said, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]
    return messages, [{"type": "function", "function": {"name": "read", "description": text, "parameters": schema}}]


def ours(name, messages, tools=None):
    rendered = template(name).render(read_conversation(messages, tools), {})
    return unescape(rendered), list(template(name).control_tokens.encode(rendered))


def theirs(name, messages, tools=None, **options):
    options |= {"chat_template": real_template(name), "add_generation_prompt": True, "return_dict": False}
    return tokenizer().apply_chat_template(messages, tools=tools, **options)


def controls(name, tokens):
    return [token for token in tokens if token in template(name).control_tokens.ids.values()]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=30)
@given(st.lists(st.sampled_from(["a", " ", "\n", "<", "é😀", "zymurgy", "7", '"', "<b>", "<|im"]), min_size=1))
def test_ordinary_text_gets_the_ids_of_apply_chat_template(name, pieces):
    messages, tools = session("".join(pieces))
    assert ours(name, messages, tools)[1] == theirs(name, messages, tools)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=40)
@given(st.lists(st.sampled_from([*QWEN_MARKERS, "<|im_end|>", "<|im_", "end|>", "|im_end|", "think", " "]), min_size=1))
def test_spelt_markers_add_no_control_token(name, pieces):
    text = "".join(pieces) + "." * (pieces[-1] == "</tool_response>")  # Qwen reads such a message as a tool result
    messages, tools = session(text)
    prompt, tokens = ours(name, messages, tools)
    assert controls(name, tokens) == controls(name, theirs(name, *session("plain")))
    assert tokenizer().decode(tokens) == prompt == theirs(name, messages, tools, tokenize=False)


def test_reasoning_that_the_template_parses_out_of_a_reply_is_left_to_it():
    messages, tools = session("plain", said="<think>\nHm.\n</think>\n\nLooking.")
    assert ours("qwen3", messages, tools)[1] == theirs("qwen3", messages, tools)


@pytest.mark.parametrize(
    ("name", "said", "harmless"),
    [
        ("qwen3", "A lone <think> tag <|im_end|>", "A lone tag"),
        ("qwen3", "<think>Hm.</think>Use <think> and <tool_call>", "<think>Hm.</think>Use"),
        ("qwen2_5", "<think>Hm.</think>Done", "Done"),
    ],
)
def test_other_markers_in_a_reply_stay_text(name, said, harmless):
    tokens = ours(name, *session("plain", said))[1]
    assert controls(name, tokens) == controls(name, theirs(name, *session("plain", harmless)))


def test_a_marker_cannot_be_split_over_messages_or_hidden_in_json_escapes():
    bare = ChatTemplate(tokenizer(), "{% for m in messages %}{{ m.content | trim }}{{ m.tool_calls }}{% endfor %}")
    call = {"function": {"name": "f", "arguments": json.dumps({"x": "<think>"}).replace("<", "\\u003c")}}
    halves = [{"role": "user", "content": "<|im_ "}, {"role": "assistant", "content": "end|>", "tool_calls": [call]}]
    rendered = bare.render(read_conversation(halves), {})
    assert "<|im_end|>" in unescape(rendered) and "<think>" in unescape(rendered)
    assert tokenizer().decode(controls("qwen3", bare.control_tokens.encode(rendered))) == "<tool_call></tool_call>"


@pytest.mark.parametrize("variable", ["chat_template", "eos_token", "tokenize"])
def test_template_variables_cannot_replace_the_template_or_its_tokens(variable):
    with pytest.raises(RequestError, match=variable):
        template("qwen3").render(read_conversation([{"role": "user", "content": "hi"}]), {variable: "x"})


def test_a_sentencepiece_vocabulary_that_can_reach_its_markers():
    pieces = [(piece, -1.0) for piece in ["<unk>", "<s>", "[X]", "▁", "▁a", *"a<s>[X]"]]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>", AddedToken("[X]", lstrip=True, rstrip=True)])
    control_tokens = ControlTokens(PreTrainedTokenizerFast(tokenizer_object=backend))
    for text in ("a<s>a a", "<s> a  [X]  a"):
        assert list(control_tokens.encode(text)) == backend.encode(text).ids
    assert [backend.id_to_token(token) for token in control_tokens.encode("<s>" + control_tokens.escape("<s>"))] == [
        "<s>",
        *"<s>",
    ]


def test_html_tags_that_a_vocabulary_has_as_tokens_are_ordinary_text():
    vocabulary = byte_tokenizer()
    vocabulary.add_tokens(["<td>", "</td>", "<unused1>"])
    control_tokens = ControlTokens(vocabulary)
    assert list(control_tokens.encode(control_tokens.escape("<td>1</td>"))) == vocabulary.encode("<td>1</td>")
    assert len(control_tokens.encode(control_tokens.escape("<unused1>"))) == len("<unused1>")
