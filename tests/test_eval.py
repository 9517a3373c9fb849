"""`hotzone eval`: its items, its checks, its statistics, and a run with a real model."""

import json
import random
import re

import pytest
from typer.testing import CliRunner

from hotzone.compression import compress
from hotzone.compression.conversation import Message, ToolCall
from hotzone.compression.folds.catalogue import FOLDS
from hotzone.compression.policy import Policy
from hotzone.server.cli.main import app
from hotzone.server.measure.evaluation.items import Item, edit_action, question, read_action
from hotzone.server.measure.evaluation.scenes import KINDS, scenes
from hotzone.server.measure.evaluation.summary import Summary, paired_interval
from hotzone.server.measure.evaluation.trial import Outcome, Run


def said(text):
    return Message.of("assistant", text)


def called(name, **arguments):
    return Message("assistant", tool_calls=(ToolCall("", name, json.dumps(arguments)),))


def evaluate(*arguments, code=0):
    result = CliRunner().invoke(app, ["eval", *map(str, arguments)])
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def made():
    return list(scenes(seed=3, items=176))


def test_a_seed_gives_the_same_items_and_another_seed_others(made):
    def contents(found):
        return [(scene.messages, [item.request for item in scene.items]) for _, scene in found]

    assert contents(scenes(3, 88)) == contents(made[: len(KINDS)])
    assert all(one != other for one, other in zip(contents(scenes(4, 88)), contents(made), strict=False))


def test_every_fold_changes_some_scene_and_every_answer_stands_in_its_scene(made):
    assert all(any(compress(scene.messages, folds=[name]) != scene.messages for _, scene in made) for name in FOLDS)
    for _, scene in made:
        output = "\n".join(message.content for message in scene.history)
        assert {item.form for item in scene.items} == {"question", "action"}
        assert not any(item.check(said(text)) for item in scene.items for text in (item.request, "", output))
        for item in (item for item in scene.items if item.form == "question"):
            assert item.expected in output and item.check(said(f"It is `{item.expected}`."))


def test_a_line_number_is_the_one_that_cat_printed(made):
    asked = [
        (re.search("`(.*)`", item.request)[1], item.expected, scene.history[-1].content)
        for _, scene in made
        for item in scene.items
        if item.request.startswith("On which line")
    ]
    assert asked and all(re.search(rf"^ *{number}\t *{code}", output, re.MULTILINE) for code, number, output in asked)


def test_an_answer_must_be_exact_and_alone():
    item = question("Which port?", "808", ["808", "443"])
    assert item.check(said("Port **808**.")) and item.check(said("808"))
    assert not any(item.check(said(text)) for text in ("8080", "1.808", "808.5", "808 or 443", ""))


def test_an_action_must_be_a_call_that_works():
    read = read_action("", "/app", "src/a.py")
    assert all(read.check(called("read", path=path)) for path in ("src/a.py", "./src/a.py", "/app/src/a.py"))
    assert not any(map(read.check, [called("read", path="a.py"), called("bash", path="src/a.py"), said("src/a.py")]))
    edit = edit_action("", root="/app", path="a.py", before="x = 1\ny = 1\n", after="x = 2\ny = 1\n")
    verdicts = [
        edit.check(called("edit", path="a.py", old_text=old, new_text="x = 2")) for old in ("x = 1", "1", "x=1")
    ]
    assert verdicts == [True, False, False]


@pytest.mark.parametrize(("items", "lose", "win"), [(40, 0.15, 0.05), (400, 0.08, 0.08), (60, 0.02, 0)])
def test_the_interval_covers_the_true_difference(items, lose, win):
    chance, covered = random.Random(0), 0
    for _ in range(1000):
        draws = chance.choices("lws", [lose, win, 1 - lose - win], k=items)
        low, high = paired_interval(items, draws.count("l"), draws.count("w"))
        covered += low <= 100 * (win - lose) <= high
    assert covered >= 930 and high - low < 350 / items**0.5


def test_folds_are_switched_only_on_evidence():
    def summary(**right):
        items = [Item("question", "", "", lambda reply: bool(reply.content))] * 200
        runs = {name: Run([said("x" * (n < count)) for n in range(200)], 100, 1.0) for name, count in right.items()}
        return Summary.of([Outcome("find", items, runs)], Policy())

    found = summary(off=150, cache=120, json=120, rereads=147, paths=150, repeats=151)
    assert found.flags == ["--no-fold", "json", "--fold", "paths"]
    assert (found.folds["json"].lost, found.folds["json"].difference) == (30, -15)
    assert summary(off=150, cache=120, json=149).flags == ["--compression", "off"]
    hopeless = summary(off=0, paths=0)
    assert (hopeless.flags, hopeless.unsettled) == ([], ["paths"])


def test_a_run_ends_with_the_flags_that_suit_the_model(granite):
    output = evaluate("--url", granite.url, "--kind", "terminal", "--items", 16, "--only", "cache", "--no-fold", "root")
    assert output.stdout.endswith("Flags for this model: --no-fold root\n")


def test_the_default_model_answers_and_acts_through_the_default_folds(granite):
    result = json.loads(
        evaluate("--url", granite.url, "--kind", "terminal", "--items", 8, "--only", "cache", "--json").stdout
    )
    cache = result["modes"]["cache"]
    assert cache["items"] == 8 and min(cache["right_off"], cache["right"]) >= 5
    assert cache["prompt_tokens"] < cache["prompt_tokens_off"] and cache["prefill_seconds"] > 0
    assert any(item["form"] == "action" and item["replies"]["cache"]["right"] for item in result["items"])


def test_a_run_in_process_has_tables_a_plot_and_a_users_compressor(quick_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "halving.py").write_text("def halve(text):\n    return text[: len(text) // 2]\n")
    options = ["--model", quick_model, "--kv-cache-memory", "20MB", "--kind", "json", "--items", 1]
    output = evaluate(*options, "--compressor", "halving:halve", "--fold", "json", "--plot", "plot.png").stdout
    assert all(
        re.search(rf"^ {row} +1 +0 +0 +\+0\.0 ", output, re.MULTILINE) for row in ("cache", "token", "auto", "json")
    )
    assert output.endswith("for this run to recommend any flags.\n")
    assert "the compressor failed" in evaluate(*options, "--compressor", "math:sqrt", code=1).stderr
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--only of", "--only does not take 'of'; choose from cache, "),
        ("--kind jsn", "--kind does not take 'jsn'"),
        ("--no-fold jsn", "no fold named 'jsn'"),
        ("--compressor textwrap", "takes MODULE:FUNCTION"),
        ("--compressor absent:f", "No module named 'absent'"),
        ("--compressor math:pi", "is not a function"),
        ("--plot plot.txt", "--plot needs a .png"),
    ],
)
def test_bad_flags_get_one_line_before_any_model_loads(arguments, words):
    assert words in evaluate("--model", "absent", *arguments.split(), code=1).stderr
