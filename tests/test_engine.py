"""The engine from Python."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from hotzone.models.tokenizer import TokenBytes
from hotzone.server.cache.hashing import Scope
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import ContextOverflowError, EngineError, Request, RequestError, Sampling
from hotzone.server.engine.settings import EngineSettings
from support import eventually, generate, joined, random_tokens


def start(model, **settings):
    return Engine(EngineSettings(str(model), **({"dtype": "float32", "kv_cache_memory": 2**22} | settings)))


@pytest.fixture
def engine(tiny_model):
    with start(tiny_model()) as running:
        yield running


@pytest.fixture
def edited(tiny_model, tmp_path):
    def copy(file="config.json", **changes):
        folder = shutil.copytree(tiny_model(), tmp_path / "model")
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder

    return copy


def test_choices_differ_share_their_prompt_and_repeat_under_a_seed(engine):
    def choices():
        outputs = list(engine.generate(Request(random_tokens(100), Sampling(max_tokens=8, n=3, seed=7))))
        return [joined(output for output in outputs if output.choice == n).tokens for n in range(3)]

    first = choices()
    assert engine.stats().counters.computed_tokens == 100 + 2 + 3 * 7
    assert len(set(map(tuple, first))) == 3
    assert choices() == first
    assert generate(engine, random_tokens(100), max_tokens=8, seed=7).tokens == first[0]


def test_the_output_limit_is_cut_to_the_room_left(engine):
    reply = generate(engine, random_tokens(1020), max_tokens=32000)
    assert (len(reply.tokens), reply.finish.reason) == (4, "length")
    with pytest.raises(ContextOverflowError, match="prompt is too long: 1024 tokens > 1023 maximum"):
        generate(engine, random_tokens(1024))


@pytest.mark.parametrize(("prompt", "words"), [([], "empty"), ([300], "token id 300"), ([-1], "token id -1")])
def test_bad_prompts_are_refused(engine, prompt, words):
    with pytest.raises(RequestError, match=words):
        generate(engine, prompt)


def test_salts_share_nothing(engine):
    prompt = random_tokens(90)
    generate(engine, prompt, max_tokens=1)
    assert engine.cached_tokens(prompt, Scope()).result() == 90
    assert engine.cached_tokens(prompt, Scope(salt="other")).result() == 0


def test_leaving_a_stream_cancels_it(engine):
    outputs = engine.generate(Request([1, 2, 3], Sampling(n=64)))
    next(outputs)
    outputs.close()
    eventually(lambda: not engine.stats().running)
    assert engine.stats().tiers["device"].in_use == 0
    assert engine.stats().counters.generated_tokens < 64 * 500


def test_a_failed_step_fails_its_request_and_not_the_engine(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine.host.loaded.runner, "sample", lambda *arguments: 1 / 0)
        with pytest.raises(EngineError, match="division by zero"):
            generate(engine, random_tokens(90))
    assert generate(engine, random_tokens(90), max_tokens=2).finish.reused_tokens == 0


def test_defaults_and_end_tokens_come_from_the_generation_config(edited):
    folder = edited("generation_config.json", do_sample=True, temperature=0.6, top_k=20, eos_token_id=[7, 8])
    with start(folder) as engine:
        assert engine.defaults == Sampling(temperature=0.6, top_k=20)
        reply = generate(engine, [1], logit_bias={8: 100})
        assert (reply.tokens, reply.text, reply.finish.reason) == ([8], "", "stop")


def test_a_config_alone_serves_with_dummy_weights(tiny_model, tmp_path):
    shutil.copy(Path(tiny_model("qwen3"), "config.json"), tmp_path)
    with start(tmp_path, load_format="dummy", kv_cache_memory=2**18) as engine:
        assert engine.context == 4 * 64
        assert len(generate(engine, engine.tokenizer.encode("hello"), max_tokens=3).tokens) == 3


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, {}, "GPT2LMHeadModel .* Llama.* Qwen2, Qwen3"),
        ({"hidden_act": "relu"}, {}, "activation 'relu'"),
        ({"intermediate_size": 8}, {}, "gate_proj.weight has the shape"),
        ({}, {"max_model_len": 5000}, "more than the model's 1024"),
        ({}, {"max_model_len": 1000, "kv_cache_memory": 2**16}, "1,000 tokens need"),
        ({}, {"kv_cache_memory": 2**50}, "are free"),
        ({}, {"dtype": "int3"}, "unknown dtype"),
        ({}, {"device": "abacus"}, "cannot use device"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_cause(edited, changes, settings, words):
    with pytest.raises(ValueError, match=words):
        start(edited(**changes), **settings)


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "b": 1, "<0xC3>": 2, "<0xA9>": 3}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    spelling = TokenBytes(PreTrainedTokenizerFast(tokenizer_object=tokenizer))
    assert b"".join(spelling[token] for token in (0, 1, 2, 3, 0, 99)).decode() == " abé a"
