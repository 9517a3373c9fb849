"""Folds are true, from the bytes as sent to the bytes restored, and they respell nothing that may be a file's."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotzone.compression import compress
from hotzone.compression.classify import ContentKind, classify
from hotzone.compression.conversation import ToolCall, with_calls
from hotzone.compression.folds.catalogue import DEFAULT_FOLDS, FOLDS
from hotzone.compression.folds.fold import Context
from hotzone.compression.forms import Shown, compress_to_levels
from hotzone.compression.memos import MemoStore
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.pipeline import open_result
from hotzone.compression.policy import Policy
from hotzone.server.measure.evaluation.scenes import scenes
from hotzone.server.measure.sessions import SAMPLE, read_sessions
from support import agent_session, numbered, results, source_file

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
INVERTIBLE = frozenset(name for name, fold in FOLDS.items() if fold.invert)


def size(text):
    return len(text) + text.count("\n")


def round_trip(messages, folds=INVERTIBLE):
    """Restores each result from the compressed conversation and the layouts alone. Counts the folds that were used."""
    sent, shown, used = read_conversation(messages), Shown(), Counter()
    levels = [1] * len(messages)
    compressed = compress_to_levels(sent, levels, policy=Policy.of_folds(folds), memos=MemoStore().of(), count=size)
    assert not compressed.failures
    for index, (message, call) in enumerate(with_calls(compressed.conversation.messages)):
        text = message.content
        if index in compressed.forms:
            output, wrapper, origin = open_result(text, call)
            lines = output.split("\n")
            for name, layout in reversed(compressed.forms[index].folds.items()):
                lines = FOLDS[name].invert(lines, Context(origin, shown.sources, None), layout)
                used[name] += 1
            text = wrapper.around("\n".join(lines)) if wrapper else "\n".join(lines)
        assert text == sent.messages[index].content
        shown.add(message, call, compressed.forms.get(index))
    return used


def wrapped(output):
    return json.dumps({"returncode": 0, "output": output})


CODE = st.lists(
    st.sampled_from([*source_file(3).split("\n"), "12 monkeys", "    34\tcell", "+ more", "}", "ERROR: é"]),
    min_size=5,
    max_size=40,
)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text('a :,"\\\né[{', max_size=9),
    lambda inner: st.lists(inner, max_size=14) | st.dictionaries(st.sampled_from(["id", "a b", "{"]), inner),
    max_leaves=30,
)
NAMES = st.lists(
    st.sampled_from([*(f"{'model' * (n % 3)}_{n}.py" for n in range(30)), "a b.py"]), min_size=4, max_size=12
)


@st.composite
def sessions(draw):
    base, exchanges = draw(CODE), []
    ending, wrap = draw(st.sampled_from(["\n", "\r\n"])), draw(st.sampled_from([str, wrapped]))
    for _ in range(draw(st.integers(1, 5))):
        cut = draw(st.integers(0, len(base)))
        lines = [*base[:cut], *draw(CODE)[: draw(st.integers(0, 3))], *base[cut:]]
        text, names = "\n".join(lines), sorted(draw(NAMES))
        call, output = draw(
            st.sampled_from(
                [
                    ("cat src/a.py", text),
                    ("cat -n src/a.py", numbered(text)),
                    (
                        ("read", {"filePath": "/x/src/a.py"}),
                        "\n".join(f"{n}: {line}" for n, line in enumerate(lines, 8)),
                    ),
                    (("write", {"path": "src/a.py", "content": text}), numbered(text)),
                    ("git diff", f"+++ b/src/a.py\n@@ -0,0 +1,{len(lines)} @@\n+" + "\n+".join(lines)),
                    ("make", text),
                    ("./wait", "waiting\nstill waiting\n" * (cut + 10)),
                    ("curl api", json.dumps([draw(VALUES)] * 2, indent=draw(st.sampled_from([None, 2, 3, "\t"])))),
                    (
                        "ls -R",
                        "".join(
                            f"/srv/the/root/of/it/{folder}:\n" + "\n".join([*names, "", ""]) for folder in ["", *"abcd"]
                        ),
                    ),
                    ("find .", "\n".join(f"./src/package/{name}" for name in names)),
                ]
            )
        )
        exchanges.append((call, wrap(output.replace("\n", ending))))
    for _ in range(2):
        log = [f"checking the part {n} of the whole: {draw(st.sampled_from(['ok', 'ok', 'FAILED']))}" for n in range(9)]
        exchanges.append(("./check", wrap(ending.join(log))))
    return agent_session(*exchanges)


def test_generated_output_is_restored_to_the_byte():
    used = Counter()

    @settings(max_examples=400)
    @given(sessions(), st.just(INVERTIBLE) | st.frozensets(st.sampled_from(sorted(INVERTIBLE))))
    def check(messages, folds):
        used.update(round_trip(messages, folds))

    check()
    assert used.keys() == INVERTIBLE


def test_real_commands_output_is_restored_to_the_byte():
    def run(command):
        return command, subprocess.check_output(command, shell=True, cwd=ROOT, text=True)

    reads = [run(f"{program} compression/session.py") for program in ("cat -n", "nl -ba", "sed -n 20,90p")]
    listings = [run(f"ls -R {flags} {ROOT}/server") for flags in ("", "-C -w80", "-C -w120 -T0")]
    used = round_trip(agent_session(*reads, *listings, run("find server -name '*.py' | sort")))
    assert used["directories"] == 3 and used["rereads"] == 2
    for _, scene in scenes(seed=0, items=176):
        used += round_trip(scene.messages)
    assert used.keys() == INVERTIBLE


@pytest.mark.parametrize("file", [SAMPLE, *sorted(SHARED.glob("sessions/*.json"))], ids=lambda file: file.stem)
def test_recorded_sessions_are_restored_to_the_byte(file):
    (session,) = read_sessions(file)
    assert round_trip(session.messages)


def test_a_fold_whose_inverse_fails_is_not_used():
    uneven = '{"rows": [\n' + ",\n".join(f'  {{"id": {n},   "name": "row"}}' for n in range(9)) + "\n]}"
    assert results(("curl api", uneven)) == [uneven]


PACKAGE = json.dumps({"name": "demo", "scripts": {"build": "tsc", "test": "jest"}, "files": ["a", "b"]}, indent=2)
RULE = "+----+-----------+\n"
TABLE = f"{RULE}| id | rule      |\n{RULE}|  1 | ^(a|b)$   |\n|  2 | one|two   |\n{RULE}"
NUMBERED_WITH_COLONS = "".join(f"{n}:     x = step_{n}(x)\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        *(
            (command, PACKAGE)
            for command in (
                "docker exec web cat package.json",
                "timeout 5 cat package.json",
                "/bin/bash -lc 'cat package.json'",
                "ssh host 'cat package.json'",
                "jq . package.json",
                "./show-manifest",
                "curl https://example.com/package.json",
                "curl api; cat manifest",
                "echo 'never closed",
            )
        ),
        (("get_file_contents", {"repo": "demo"}), PACKAGE),
        (("get_item", {"name": "package.json"}), PACKAGE),
        (("run_python", {"code": "print(open(name).read())"}), PACKAGE),
        (("show", {}), PACKAGE),
        (("read", {"filePath": "a.py"}), NUMBERED_WITH_COLONS),
        (("read", {"path": "saved.txt"}), numbered(source_file(3))),
        ("cat report.txt", numbered(source_file(3))),
        ("cat rows.tsv", "id\tparent\tlabel\n" + "".join(f"{n}\t\titem {n}\n" for n in range(1, 40))),
        ("cat result.json", wrapped("again\n" * 40)),
        ("cat colours.txt", "\x1b[31mred\x1b[0m 10%\r 20%\n" * 30),
        ("python -c 'print(open(\"a.py\").read())'", source_file(9).replace("\n", "\r\n") + "x = 1\n" * 12),
        ("mysql -t -e 'select * from rules'", TABLE),
        ("python -m unittest", f"FAIL: test_layout\nexpected:\n{PACKAGE}\nactual:\n{json.dumps(json.loads(PACKAGE))}"),
        ("./sync.sh", "copying 1/3 first.bin\rERROR: bad checksum in part 2/3, skipped\rcopying 3/3 third.bin\rdone\n"),
        ("helm get values demo", "page: '<html>down</html>'\n" + "tls:\n  enabled: false\n  port: 443\n" * 3),
        ("ls conf; test -f .env || echo missing; git branch", "conf:\n" + "application.yaml\n" * 5 + "missing\nmain\n"),
        ("find . -printf '%p\\t%u\\n'", "".join(f"./app/module_{n}.py\troot\n" for n in range(9))),
        ("ls -R", "./docs:\n" + "".join(f"meeting notes {n}.md\n" for n in range(9))),
        ("./check", "".join(f"{n}/9 {name} ok\r" for n, name in enumerate(["db", "api", "web", "缓存", "网关"] * 2))),
        ("./report", "date,amount\r" + "".join(f"1/{day}/2024,37\r" for day in range(1, 12))),
        ("git diff", "@@ -1 +1 @@\n" + "-\x1b[31mhello there\x1b[0m\n+\x1b[32mhello there\x1b[0m\n" * 3),
        ("./status", "".join(f"\x1b[3{1 + (n != 3)}m●\x1b[0m service {n}\n" for n in range(9))),
        ("curl https://example.com/team/demo/-/raw/main/.eslintrc", PACKAGE),
        ("aws s3 cp s3://bucket/state -", PACKAGE),
        (("find_definition", {"relative_path": "a"}), PACKAGE),
        ("cut -c1-80 grid", "0,0,0,0,0,0\n" * 15),
        ("./retry", "a\n[Previous line repeated 99999999999 more times]\n" + "retrying now\n" * 12),
        ("git diff --color-words", "limit = \x1b[31m5\x1b[m\x1b[32m60\x1b[m\n" * 9),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_may_be_a_file_or_mean_its_layout_stays_as_sent(call, text):
    assert len(text) > 80 and results((call, text), folds=FOLDS) == [text]


SETTINGS = "[database]\n" + "".join(f"option_number_{n} = its value {n}\n" for n in range(12))
CHANGED = SETTINGS.replace("its value 5", "another")


def test_a_reference_stays_within_one_file_and_names_it_beyond_doubt():
    reads = [(("Read", {"file_path": f"/app/{folder}/db.ini"}), SETTINGS) for folder in ("dev", "prod")]
    *first, again = results(*reads, ("cd /app && cat prod/db.ini", SETTINGS))
    assert first == [SETTINGS] * 2
    assert again == "[database]\n[11 lines same as in prod/db.ini above]\noption_number_11 = its value 11\n"


@pytest.mark.parametrize(
    "change",
    [
        ("Edit", {"file_path": "db.ini", "old_string": SETTINGS, "new_string": CHANGED}),
        ("edit", {"path": "db.ini", "edits": [{"oldText": "its value 5", "newText": "another"}]}),
        ("write", {"path": "db.ini", "content": CHANGED}),
        "sed -i 's/its value 5/another/' db.ini",
        ("apply_patch", {"input": "*** Update File: db.ini\n-option_number_5 = its value 5\n+option_number_5 = 1"}),
    ],
)
def test_a_change_that_did_not_take_effect_is_in_plain_sight(change):
    *_, again = results(("cat db.ini", SETTINGS), (change, "ok"), ("cat db.ini", SETTINGS))
    assert "option_number_5 = its value 5" in again


def test_a_diff_stays_whole():
    text = source_file(4)
    removed, added = ("".join(sign + line for line in text.splitlines(keepends=True)) for sign in "-+")
    diff = ("git diff", f"+++ b/a.py\n@@ -1,24 +1,24 @@\n{removed}{added}")
    assert results(("cat a.py", text), diff, ("sync", ""), diff)[1::2] == [diff[1]] * 2


def test_a_reread_keeps_its_differences_and_the_numbers_of_definitions_that_moved():
    old = source_file(20)
    new = old.replace("def step_17(", "# new line\ndef step_17(")
    first, second = results(("cat -n a.py", numbered(old)), ("nl -ba a.py", numbered(new)))
    assert len(second) < len(first) / 4 and "103\t# new line" in second and "110\tdef step_18(" in second
    assert first == numbered(old) and "[lines 2-102 same as in a.py above]" in second


def test_a_command_that_runs_again_keeps_its_errors_and_its_verdict():
    log = "".join(f"test_{n} {'FAILED' if n == 20 else 'passed'}\n" for n in range(40)) + "39 of 40 passed\n"
    *_, again = results(("pytest", log), ("touch a.py", ""), ("pytest", log))
    assert "test_20 FAILED" in again and again.endswith("39 of 40 passed\n") and len(again) < len(log) / 2


@pytest.mark.parametrize("skipped", [0, 3])
def test_a_reference_never_passes_over_a_version_that_differs(skipped):
    part = "".join(SETTINGS.splitlines(keepends=True)[skipped:])
    versions = [("cat db.ini", SETTINGS), ("./tune", ""), ("cat db.ini", CHANGED), ("git stash", "")]
    *_, last = results(*versions, (f"tail -n {13 - skipped} db.ini", part))
    assert "option_number_5 = its value 5" in last and "same as in db.ini above" in last


@pytest.mark.parametrize("command", ["pytest; git diff --stat", "pytest > log 2>&1; tail -50 log", "pytest -k head"])
def test_errors_stay_whatever_else_the_command_mentions(command):
    log = SETTINGS + "FAILED test_a\nmain.c: undefined reference to `f'\n" + SETTINGS.upper()
    *_, again = results((command, log), ("sync", ""), (command, log))
    assert "FAILED test_a\nmain.c: undefined reference" in again and len(again) < len(log)


def test_a_files_own_numbers_are_not_taken_for_line_numbers():
    old, new = ("".join(f"{start + n} widgets of the kind {n}\n" for n in range(15)) for start in (100, 105))
    assert results(("cat stock.txt", old), ("./restock", ""), ("cat stock.txt", new))[2] == new


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("read", {"path": "a.ini"}), ("get_config", {"environment": "prod"})),
        (("shell", {"cmd": "cat a.ini", "workdir": "/dev"}), ("shell", {"cmd": "cat a.ini", "workdir": "/prod"})),
        ("cat a.ini", "grep -v a.ini Makefile"),
        ("cat a.ini", "cat Makefile a.ini"),
        ("cat a.ini", "cat > a.ini <<'END'\nx\nEND\n./show"),
    ],
)
def test_another_file_is_not_called_by_an_earlier_ones_name(first, second):
    assert results((first, SETTINGS), (second, CHANGED))[1] == CHANGED


def test_a_call_repeated_straight_after_a_reference_gets_the_whole_text():
    read = ("cat a.py", source_file(9))
    first, second, third = results(read, read, read)
    assert first == third == read[1] != second


def test_the_output_inside_a_clients_wrapper_is_compressed_like_the_bare_output():
    exchanges = [("cat -n a.py", numbered(source_file(9))), ("cat a.py", source_file(9)), ("make", "cc é.c\n" * 50)]
    bare = results(*exchanges, folds=FOLDS)
    assert results(*((call, wrapped(output)) for call, output in exchanges), folds=FOLDS) == list(map(wrapped, bare))
    assert all(len(form) < len(output) for form, (_, output) in zip(bare, exchanges, strict=True))


@pytest.mark.parametrize(
    "name", ["get_orders", "get_user_profiles", "get_credit_notes", "list_dispatches", "searchFlights"]
)
def test_an_apis_json_is_minified_with_every_spelling_kept(name):
    rows = [f'{{"id": {n}, "price": 1.50, "big": 12345678901234567890, "e": 1E+3, "note": "a, b"}}' for n in range(3)]
    (form,) = results(((name, {}), f"[{', '.join(rows)}]"))
    assert form == f"[{','.join(rows)}]".replace(', "', ',"').replace(": ", ":")


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "file"),
    [
        ("Read", {"file_path": "./a.json"}, ContentKind.FILE, "a.json"),
        ("mcp__github__get_file_contents", {"repo": "r"}, ContentKind.FILE, None),
        ("exec_command", {"cmd": "cd x && nl -ba a.py | sed -n '1,9p'"}, ContentKind.FILE, "x/a.py"),
        ("shell", {"command": ["bash", "-lc", "pytest; /bin/cat a.json"]}, ContentKind.FILE, None),
        ("bash", {"command": "cat a.py b.py"}, ContentKind.FILE, None),
        ("bash", {"command": "find . -name '*.json' | xargs cat"}, ContentKind.FILE, None),
        ("bash", {"command": "git --no-pager show HEAD:a.json"}, ContentKind.FILE, None),
        ("bash", {"command": "grep -rn 'a|cat b' ."}, ContentKind.EXCERPT, None),
        ("Glob", {"pattern": "*"}, ContentKind.LISTING, None),
        ("bash", {"command": "FOO=1 pytest 2>&1 | tail -50"}, ContentKind.UNKNOWN, None),
        ("search_direct_flight", {"to": "BOS"}, ContentKind.DATA, None),
    ],
)
def test_a_result_is_classified_by_its_call(name, arguments, kind, file):
    assert classify(ToolCall("", name, json.dumps(arguments)), "text")[:2] == (kind, file)


def test_only_colour_and_replaced_progress_are_dropped():
    log = (
        "\x1b[1;32mpulling\x1b[0m the base image\r\n" + "".join(f"layer {n}% of 12 MB\r" for n in range(90)) + "\ndone"
    )
    assert results(("docker pull base", log)) == ["pulling the base image\r\nlayer 89% of 12 MB\r\ndone"]


def test_a_compressed_conversation_is_left_as_sent():
    read = numbered(source_file(9))
    once = compress(agent_session(("cat -n a.py", read), ("nl -ba a.py", read), ("make", "cc\n" * 99)))
    assert compress(once) == once


def test_only_the_text_of_tool_results_changes_and_the_callers_messages_never_do():
    log, mark = "cc -c same.c\n" * 99, {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    messages = agent_session(("make", [{"type": "text", "text": log, **mark}, image]), (("fetch", {}), log))
    messages[1]["content"], messages[2]["content"] = [image, {"type": "text", "text": log, **mark}], log
    before = json.dumps(messages)
    after = compress(messages, keep_tools=["fetch"])
    assert json.dumps(messages) == before
    messages[3]["content"][0]["text"] = "cc -c same.c\n[Previous line repeated 98 more times]\n"
    assert after == messages


def test_a_fold_that_saves_no_tokens_is_not_used():
    assert results(("make", "cc -c same.c\n" * 99), count_tokens=lambda text: 1) == ["cc -c same.c\n" * 99]


def test_folds_are_chosen_by_name():
    assert Policy(added=["paths"], removed=["json"]).folds == DEFAULT_FOLDS - {"json"} | {"paths"}
    with pytest.raises(ValueError, match="no fold named 'jsn'; the folds are colour, "):
        Policy(removed=["jsn"])
    with pytest.raises(ValueError, match="both on and off"):
        Policy(added=["json"], removed=["json"])


def test_a_users_compressor_takes_the_place_of_the_default_folds():
    exchange = ("make", "cc -c same.c\n" * 99)
    assert results(exchange, compressor=lambda text: text[:260]) == ["cc -c same.c\n" * 20]
    assert results(exchange, compressor=lambda text, call: call.values["command"]) == ["make"]
    assert (
        results(exchange, compressor=lambda text: None)
        == results(exchange, compressor=lambda text: text * 2)
        == [exchange[1]]
    )


@pytest.mark.parametrize(
    "case", [case for file in SHARED.glob("cases/compression.json") for case in json.loads(file.read_bytes())]
)
def test_the_recorded_faults_stay_mended(case):
    *_, last = results(*(((call["tool"], call["arguments"]), call["result"]) for call in case["calls"]))
    assert all(text in last for text in case["keeps"])
