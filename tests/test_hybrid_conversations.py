"""Windowed and recurrent layers under their real templates: a turn computes only what is new or was rewritten."""

import functools

import pytest
from steering import Steering
from test_tool_calls import ASK, TURNS, echoed, reply_to

from hotzone.kernels.prefixes import common_length
from hotzone.kernels.spans import LayerKind
from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.execution import pool_sizes
from hotzone.server.engine.settings import EngineSettings
from support import real_template, save_chat_model, source_file

FAMILIES = {"qwen3_5_think": "qwen3_5_text", "gemma4_v10": "gemma4_text"}
ANSWERS = {
    "qwen3_5_think": "Pondering.\n</think>\n\nDone.<|im_end|>",
    "gemma4_v10": "<|channel>thought\nPondering.\n<channel|>Done.<turn|>",
}
SYSTEM = {"role": "system", "content": source_file(3)}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return functools.cache(lambda family: save_chat_model(tmp_path_factory.mktemp(family), family))


class Agent:
    """Three rounds of tool calls, then an answer, to which the user says more."""

    def __init__(self, chat, template, task):
        self.chat, self.template, self.turns = chat, template, 0
        self.messages = [SYSTEM, {"role": "user", "content": task}]

    def take_turn(self, seen):
        """`seen` has the tokens of every earlier turn. Returns the report, and the most that they allowed."""
        self.turns += 1
        text = "".join(TURNS[self.template][:2]) if self.turns % 4 else ANSWERS[self.template]
        if self.messages[-1]["role"] == "tool":
            text = text.removeprefix("<|channel>thought\n")
        script = self.chat.engine.tokenizer.encode(text)
        with Steering(self.chat.engine, lambda prompt: script):
            reply, _, report, turn = reply_to(self.chat, self.messages)
        prompt = list(turn.prompt.tokens)
        possible = max((common_length([prompt[:-1], earlier]) for earlier in seen), default=0)
        seen.append(prompt + script[:-1])
        self.messages += echoed(reply)
        if reply.tool_calls:
            self.messages[-1]["content"] = source_file(2, f"turn{self.turns}")
        return report, possible


@pytest.mark.parametrize("pressed", [False, True], ids=["with room", "in small pools"])
@pytest.mark.parametrize("template", FAMILIES)
def test_ten_turns_of_two_agents(chat_model, monkeypatch, template, pressed):
    units = {LayerKind.FULL: 400, LayerKind.WINDOW: 24 if pressed else 400, LayerKind.RECURRENT: 32 if pressed else 200}
    monkeypatch.setattr(pool_sizes, "share_out", lambda size, states, *_: {kind: units[kind] for kind in states})
    with Engine(EngineSettings(chat_model(FAMILIES[template]), dtype="float32", token_budget=128)) as engine:
        chat, seen = Chat(engine, real_template(template)), []
        first, second = (Agent(chat, template, task) for task in ("Read it.", "Fix it."))
        # The second is idle for most of the first one's turns.
        results = [agent.take_turn(seen) for agent in [first, second, second, *[first] * 9, *[second] * 8]]
        pool = list(engine.stats().pools["device"].values())[-1]
    assert [report.reused_tokens for report, _ in results] == [possible for _, possible in results]
    own = [report for report, _ in results[3:12]]
    assert [report.miss and report.miss.reason for report in own] == [None, None, None, "template_rewrote"] * 2 + [None]
    assert results[1][0].reused_tokens > 300  # the tools and the system prompt
    assert bool(pool.evictions) == pressed


@pytest.mark.parametrize("template", FAMILIES)
def test_a_retry_is_warm_and_so_is_a_restart(chat_model, tmp_path, template):
    settings = EngineSettings(
        chat_model(FAMILIES[template]), dtype="float32", kv_cache_memory=2**24, cache_dir=tmp_path
    )
    with Engine(settings) as engine:
        agent, seen = Agent(Chat(engine, real_template(template)), template, ASK[0]["content"]), []
        asked = list(agent.messages)
        agent.take_turn(seen)
        agent.messages = asked
        retry, _ = agent.take_turn(seen)
        assert (retry.turn, retry.computed_tokens) == ("warm", 1)
        assert retry.reused_bytes == engine.state_bytes(retry.reused_tokens) > 0
    with Engine(settings) as engine:
        agent.chat = Chat(engine, real_template(template))
        report, possible = agent.take_turn(seen)
    assert (report.turn, report.reused_tokens) == ("warm", possible)


def test_a_client_that_drops_the_reasoning_stays_warm_though_the_prompts_last_token_merges(chat_model):
    with Engine(EngineSettings(chat_model("qwen3_5_text"), dtype="float32", kv_cache_memory=2**24)) as engine:
        agent, seen = Agent(Chat(engine, real_template("qwen3_5_think")), "qwen3_5_think", "Read it."), []
        first, _ = agent.take_turn(seen)
        del agent.messages[2]["reasoning"]
        second, _ = agent.take_turn(seen)
    assert (second.turn, second.reused_tokens, second.hot_tokens) == ("warm", *[first.prompt_tokens - 1] * 2)
