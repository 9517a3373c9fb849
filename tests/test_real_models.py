"""Granite and SmolLM3 as they are published: weights, tokenizer and chat template, against transformers."""

import json

import pytest
from transformers import AutoTokenizer

from hotzone.compression.folds.catalogue import DEFAULT_FOLDS
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.policy import Policy
from hotzone.models.errors import ModelError
from hotzone.models.families.parsing import read_config
from hotzone.models.footprint import Footprint
from hotzone.models.loading.hub import locate
from hotzone.models.tokenizer import load_tokenizer
from hotzone.server.chat.preparation import for_model
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.engine.loading import load
from hotzone.server.engine.request import Request, Sampling
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings
from hotzone.server.testing.oracle import Oracle
from hotzone.server.testing.tiny_models import save_random_model, tiny_config
from support import agent_session, generate_together, random_tokens, source_file, tool

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
TOOLS = [tool("bash", command="string")]
TEXT = source_file(2) + "Größe: 1234567 × 89\r\n\t月曜日 ✅ don't   "  # noqa: RUF001


def reference_prompt(model, messages):
    tokenizer = AutoTokenizer.from_pretrained(locate(model, weights=False))
    return tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("model", [DEFAULT_MODEL, SMOLLM3])
def test_a_prompt_with_tools_has_transformers_tokens(model):
    template = ChatTemplate(load_tokenizer(locate(model, weights=False)))
    messages = agent_session(("cat a.py", TEXT))
    ours = template.control_tokens.encode(template.render(read_conversation(messages, TOOLS), {}))
    if model == SMOLLM3:  # its template has no place for calls, and its model card has them written as text
        call = json.dumps({"name": "bash", "arguments": {"command": "cat a.py"}})
        messages[2] = {"role": "assistant", "content": f"Step 0.\n<tool_call>\n{call}\n</tool_call>"}
    assert list(ours) == reference_prompt(model, messages)


def test_granites_weights_agree_with_transformers_cold_and_warm():
    model = DEFAULT_MODEL
    loaded = load(EngineSettings(model, "cpu", "float32", kv_cache_memory=2**27))
    prompt, replies = reference_prompt(model, [{"role": "user", "content": f"Explain this.\n{TEXT}"}]), []
    for _ in range(2):
        replies += generate_together(loaded, [Request(prompt, Sampling(max_tokens=6, seed=1, logprobs=5))])
    oracle = Oracle(model)
    assert [reply.finish.reused_tokens for reply in replies] == [0, len(prompt) - 1]
    assert all(oracle.errors(prompt, reply.logprobs).max() < 1e-3 for reply in replies)


def test_granite_calls_a_tool_unsteered_and_its_next_turn_is_warm(granite):
    def turn(messages):
        return granite.openai.chat.completions.create(model="any", messages=messages, tools=TOOLS)

    messages = [{"role": "user", "content": "Use bash to run: make start"}]
    reply = turn(messages).choices[0].message
    (call,) = reply.tool_calls
    assert json.loads(call.function.arguments) == {"command": "make start"}
    output = "waiting for the database\n" * 30 + "listening on port 4817\n"
    messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": output}]
    second = turn([*messages, {"role": "user", "content": "Which port is it listening on, by the output above?"}])
    report = second.model_extra["hotzone"]
    assert "4817" in second.choices[0].message.content
    assert report["turn"] == "warm" and report["prompt_tokens"] < report["original_tokens"]


def test_granites_unescaped_backslashes_reach_the_tool(granite):
    command = r"find . -exec grep -l '\d+' {} \;"
    messages = [{"role": "user", "content": f"Use bash to run: {command}"}]
    reply = granite.openai.chat.completions.create(model="any", messages=messages, tools=TOOLS, temperature=0)
    assert [json.loads(call.function.arguments) for call in reply.choices[0].message.tool_calls] == [
        {"command": command}
    ]


def test_the_default_folds_follow_the_model(granite):
    (served,) = granite.http.get("/v1/models").json()["data"]
    assert {"json", "rereads"}.isdisjoint(served["default_folds"]) and "gutters" in served["default_folds"]
    configs = (read_config(locate(model, weights=False)) for model in (DEFAULT_MODEL, SMOLLM3))
    small, large = ((config.family.name, Footprint.of(config).parameters) for config in configs)
    assert for_model(Policy(added=["json"]), *small).folds == {*served["default_folds"], "json"}
    assert for_model(Policy(), *large).folds == DEFAULT_FOLDS


def test_granite_without_rope(tmp_path):
    folder, prompt = save_random_model(tmp_path, "granitemoehybrid", position_embedding_type="nope"), random_tokens(70)
    loaded = load(EngineSettings(str(folder), "cpu", "float32", kv_cache_memory=2**22))
    (reply,) = generate_together(loaded, [Request(prompt, Sampling(max_tokens=3, logprobs=5))])
    assert Oracle(folder).errors(prompt, reply.logprobs).max() < 1e-3


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"layer_types": ["mamba", "attention"]}, "Mamba layers"), ({"num_local_experts": 4}, "a mixture of experts")],
)
def test_other_granites_are_refused_by_name(tmp_path, settings, words):
    tiny_config("granitemoehybrid", **settings).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"this Granite model uses {words}, which is not supported"):
        read_config(tmp_path)
