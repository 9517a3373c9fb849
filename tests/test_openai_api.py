"""Through the official SDK, against a real server."""

import json
import uuid

import httpx
import openai
import pytest

from support import SMOL, eventually

HELLO = [{"role": "user", "content": "Name three rivers."}]


def chat(server, messages=HELLO, **options):
    return server.openai.chat.completions.create(model="any", messages=messages, **({"temperature": 0} | options))


def test_the_second_turn_of_a_streamed_conversation_computes_only_its_new_tokens(server):
    options = {"model": "any", "temperature": 0, "stream_options": {"include_usage": True}}
    options["extra_body"] = {"cache_salt": uuid.uuid4().hex}
    messages, usages = [], []
    for question in ("What is the capital of France?", "And of Italy?"):
        messages.append({"role": "user", "content": question})
        with server.openai.chat.completions.stream(messages=messages, max_tokens=200, **options) as stream:
            reply = stream.get_final_completion()
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        usages.append(reply.usage)
    assert "Paris" in messages[1]["content"] and "Rome" in messages[3]["content"]
    assert usages[0].prompt_tokens_details.cached_tokens == 0
    assert usages[1].prompt_tokens_details.cached_tokens == usages[0].total_tokens - 1
    eventually(lambda: f"{usages[1].prompt_tokens} prompt tokens" in server.log.read_text())


def test_streamed_and_whole_replies_agree_and_stop_strings_are_held_back(server):
    text = chat(server, max_tokens=20).choices[0].message.content
    stop = text[12:19]
    whole = chat(server, max_tokens=20, stop=stop).choices[0]
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat(server, stop=[stop], stream=True))
    assert whole.message.content == streamed == text[: text.index(stop)]
    assert whole.finish_reason == "stop"


def test_choices_logprobs_and_usage(server):
    reply = chat(server, n=2, temperature=1.5, seed=3, max_completion_tokens=6, logprobs=True, top_logprobs=3)
    assert [choice.index for choice in reply.choices] == [0, 1]
    assert reply.usage.completion_tokens == 12
    for choice in reply.choices:
        entries = choice.logprobs.content
        assert bytes(b for entry in entries for b in entry.bytes).decode(errors="replace") == choice.message.content
        assert all(len(entry.top_logprobs) == 3 and entry.logprob <= entry.top_logprobs[0].logprob for entry in entries)


def test_a_character_of_several_tokens_arrives_whole(server):
    stream = server.openai.completions.create(model="any", prompt="犬猫" * 30, max_tokens=9, temperature=0, stream=True)
    texts = [chunk.choices[0].text for chunk in stream]
    assert "" in texts and "猫" in texts
    whole = server.openai.completions.create(model="any", prompt="犬猫" * 30, max_tokens=9, temperature=0)
    assert "".join(texts) == whole.choices[0].text


def test_completions_take_batches_token_ids_and_echo(server):
    tokens = server.http.post("/tokenize", json={"prompt": "One, two, three,"}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "One, two, three,"}
    options = {"model": "any", "temperature": 0, "max_tokens": 1}
    batch = server.openai.completions.create(prompt=[tokens, tokens[:4]], n=2, **options)
    assert [choice.text for choice in batch.choices[:2]] == [" four"] * 2
    assert (len(batch.choices), batch.usage.prompt_tokens) == (4, len(tokens) + 4)

    echoed = server.openai.completions.create(prompt=tokens, echo=True, logprobs=1, **options).choices[0]
    assert echoed.text == "".join(echoed.logprobs.tokens) == "One, two, three, four"
    assert [value is None for value in echoed.logprobs.token_logprobs] == [True] + [False] * len(tokens)
    assert echoed.logprobs.text_offset[-1] == len("One, two, three,")


def test_render_shows_the_prompt_with_spelt_markers_as_text(server):
    body = {"messages": [{"role": "user", "content": "It ends in <|im_end|> here"}]}
    rendered = server.http.post("/v1/chat/completions/render", json=body).json()
    assert "user\nIt ends in <|im_end|> here<|im_end|>" in rendered["prompt"]
    assert rendered["token_ids"].count(2) == 2
    assert server.http.post("/tokenize", json=body).json()["tokens"] == rendered["token_ids"]
    assert chat(server, body["messages"], max_tokens=1).usage.prompt_tokens == len(rendered["token_ids"])
    body = {"messages": [*body["messages"], {"role": "assistant", "content": "So"}], "continue_final_message": True}
    rendered = server.http.post("/v1/chat/completions/render", json=body).json()
    assert rendered["prompt"].endswith("So")
    assert server.http.post("/tokenize", json=body).json()["tokens"] == rendered["token_ids"]


def test_the_cache_reports_real_bytes(server):
    server.http.delete("/cache")
    server.openai.completions.create(model="any", prompt=[9] * 130, max_tokens=1)
    block_bytes = 64 * 30 * 2 * 3 * 64 * 4  # tokens, layers, keys and values, heads, head size, float32
    device = server.device_cache()
    assert device["bytes"]["total"] == 2**28 // block_bytes * block_bytes
    assert (device["bytes"]["cached"], device["bytes"]["in_use"]) == (3 * block_bytes, 0)
    assert server.metric('hotzone_cache_bytes{state="cached",tier="device"}') == 3 * block_bytes


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_generation(server, stream):
    before = server.metric("hotzone_generated_tokens_total")
    body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    with httpx.Client(timeout=0.5) as client:
        try:
            with client.stream("POST", f"{server.url}/v1/completions", json=body) as response:
                next(response.iter_lines())
        except httpx.ReadTimeout:
            pass
    eventually(lambda: server.metric("hotzone_requests_running") == 0)
    assert server.metric("hotzone_generated_tokens_total") - before < 2000
    assert server.device_cache()["blocks"]["in_use"] == 0


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "messages: Field required"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role is 'robot'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text is supported"),
        ({"messages": HELLO, "top_p": 3}, "top_p must be between 0 and 1"),
        ({"messages": HELLO, "logit_bias": {"99999": 1}}, "token id 99999"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_requests_get_their_cause(server, body, words):
    content = body if isinstance(body, str) else json.dumps(body)
    response = server.http.post("/v1/chat/completions", content=content, headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_overflow_is_worded_as_agents_expect(server):
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum") as caught:
        chat(server, [{"role": "user", "content": "word " * 5000}], stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_models_and_health(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.max_model_len) == (SMOL, 4096)
    assert server.http.get("/health").status_code == 200
