"""Each fold has an inverse, and none of the faults that compressors are known for."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotzone.compression import Compressor, compress, json_text, noise, pipeline
from hotzone.compression.conversation import ToolCall
from hotzone.compression.elisions.marker import OMITTED, omitted_range
from hotzone.compression.folds.diffs import DIFF_HEADERS
from hotzone.compression.folds.grep import GREP
from hotzone.compression.folds.gutters import GUTTERS
from hotzone.compression.folds.json_tables import JSON
from hotzone.compression.folds.paths import DIRECTORY_BLOCKS, EXTENSIONS, SIBLINGS
from hotzone.compression.folds.references import MARKER, Earlier
from hotzone.compression.folds.repeats import REPEATS
from hotzone.compression.folds.templates import PREFIXES, TEMPLATES
from hotzone.compression.router import Kind, classify
from support import agent_session, numbered, source_file


def always(old, new):
    return old != new


def round_trip(fold, lines):
    folded = fold.apply(lines, always)
    assert (folded if folded == lines else fold.invert(folded)) == lines
    return folded


def results(*exchanges, mode="cache", **options):
    messages = compress(agent_session(*exchanges), mode, **options)
    return [message["content"] for message in messages if message["role"] == "tool"]


def lists_of(*templates, size=30):
    word = st.sampled_from(["a", "bb", "main", "7", "0.50", "test_x"])
    line = st.builds(str.format, st.sampled_from(templates), word, word, st.integers(1, 999))
    return st.lists(line, max_size=size)


SCALARS = st.sampled_from(
    ["1.50", "-0", "1e5", "true", "null", '"null"', '"007"', '"a b"', '"a, b"', '"x: y"', '""']
) | st.builds(json.dumps, st.text('ab1 :.-"\\\n(é[]{}', max_size=6))
JSON_TEXTS = st.recursive(
    SCALARS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=14).map(lambda items: f"[{', '.join(items)}]"),
        st.dictionaries(st.sampled_from(['"id"', '"a b"', '"1"', '"("']), inner).map(
            lambda fields: "{" + ", ".join(f"{key}: {value}" for key, value in fields.items()) + "}"
        ),
        st.lists(st.tuples(inner, SCALARS), max_size=14).map(
            lambda rows: "[" + ", ".join(f'{{"k": {a}, "n": {{"m": {b}}}}}' for a, b in rows) + "]"
        ),
    ),
    max_leaves=30,
)


@pytest.mark.parametrize(
    ("fold", "lines"),
    [
        (REPEATS, st.lists(st.sampled_from(["retry", "wait", ""]), max_size=30)),
        (TEMPLATES, lists_of("Downloading package {0} version {2} now", "Downloading package {0}  {1} now")),
        (PREFIXES, lists_of("2027-01-02 service/worker {0} {1}", '2027-01-02 service/"{0}"/{2}')),
        (SIBLINGS, lists_of("src/{0}.py", "src/{0}/", "/src//{0}", "{0}.md", "{0} {1}")),
        (DIRECTORY_BLOCKS, lists_of("./{0}:", "{0}.py", "{0}.py", "", "{0} {1}")),
        (EXTENSIONS, lists_of("src/{{{0}.py {1}.py x.py}}", "d: {{{0} {1}.c a.c b.c {0}.h}}", "{0}")),
        (GREP, lists_of("a/b-1.py:{2}:{0}", "a/b-1.py-{2}-{0}", "a/b-1.py:{2}-x", "c.ts({2},3): {0}", "--")),
        (
            DIFF_HEADERS,
            lists_of(
                "diff --git a/{0} b/{0}\nindex 1a..2b 100644\n--- a/{0}\n+++ b/{1}",
                "diff --git a/{0} b/{0}\nnew file mode 100755\nindex 0..2b\n--- /dev/null\n+++ b/{0}",
            ).map(lambda parts: "\n".join(parts).split("\n")),
        ),
        (
            GUTTERS,
            st.builds(
                lambda start, texts, separator: [f"{start + n}{separator}{text}" for n, text in enumerate(texts)],
                st.integers(1, 2000),
                st.lists(st.sampled_from(["", "  x = 1", "def f():", "12\tcell", "3: three", "\r"]), min_size=10),
                st.sampled_from(["\t", ":", "→"]),
            ),
        ),
        (
            JSON,
            JSON_TEXTS.map(
                lambda text: json_text.respace(["Result:", f'{{"long enough to respace": [{text}]}}', "ok"])
            ),
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_fold_is_inverted_exactly(fold, lines):
    changed = []

    @given(lines)
    def check(lines):
        changed.append(round_trip(fold, lines) != lines)

    check()
    assert any(changed)


@given(JSON_TEXTS)
def test_respacing_json_changes_no_value_or_spelling(text):
    def read(text):
        return json.loads(text, parse_float=str, parse_int=str, object_pairs_hook=list)

    assert read("\n".join(json_text.respace([f"[{text}]"]))) == read(f"[{text}]")


CODE = st.lists(st.sampled_from([*source_file(3).split("\n"), "12 monkeys", "- item", "}"]), min_size=5, max_size=40)


@settings(max_examples=200)
@given(CODE, st.data(), st.sampled_from(["{text}", "{n}\t{text}", "{n}: {text}\r", "+{text}"]), st.booleans())
def test_references_are_inverted_from_the_prompt_alone(old, data, layout, within_result):
    cut = data.draw(st.integers(0, len(old)))
    new = [layout.format(n=n, text=text) for n, text in enumerate([*old[:cut], *data.draw(CODE), *old[cut:]], 8)]
    earlier = Earlier()
    earlier.add("a.py", numbered("\n".join(old)))
    earlier.add("a.py", "\n".join(old[2:]))
    round_trip(earlier.fold(within_result), new)


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("Read", {"file_path": "a.json"}, Kind.FILE),
        ("mcp__github__get_file_contents", {"repo": "r"}, Kind.FILE),
        ("exec_command", {"cmd": "cd x && nl -ba a.py | sed -n '1,9p'"}, Kind.FILE),
        ("shell", {"command": ["bash", "-lc", "pytest; /bin/cat a.json"]}, Kind.FILE),
        ("bash", {"command": "find . -name '*.json' | xargs cat"}, Kind.FILE),
        ("bash", {"command": "git --no-pager show HEAD:a.json"}, Kind.FILE),
        ("bash", {"command": "grep -rn 'a|cat b' ."}, Kind.EXCERPT),
        ("Glob", {"pattern": "*"}, Kind.LISTING),
        ("bash", {"command": "FOO=1 pytest 2>&1 | tail -50"}, Kind.OUTPUT),
        ("search_flights", {"to": "BOS"}, Kind.OUTPUT),
    ],
)
def test_the_router_goes_by_the_call(name, arguments, kind):
    assert classify(ToolCall("", name, json.dumps(arguments)), "text") is kind


@pytest.mark.parametrize("command", ["cat data.json", "python -c 'print(open(\"a.py\").read())'"])
def test_quotable_text_stays_byte_exact(command):
    text = json.dumps([{"a": n} for n in range(30)], indent=2) if "json" in command else source_file(9) + "x = 1\n" * 9
    text = text.replace("\n", "\r\n") + "# " + "=" * 70 + "\n"
    assert results((command, text)) == [text]


def test_a_files_own_row_numbers_are_not_taken_for_a_gutter():
    table = "".join(f"{n}\tcustomer {n}\tactive\n" for n in range(1, 200))
    assert results(("cat customers.tsv", table)) == [table]


def test_a_reread_becomes_its_differences_under_the_right_numbers():
    old = source_file(20)
    new = old.replace("def step_7(", "# new line\ndef step_7(")
    first, second = results(("cat -n a.py", numbered(old)), ("nl -ba a.py", numbered(new)))
    assert len(second) < len(first) / 4 and "# new line" in second
    for form, text in ((first, old), (second, new)):
        pairs = re.findall(r"^ *(\d+)\t(.*)$", form, re.MULTILINE)
        assert pairs and all(text.split("\n")[int(number) - 1] == line for number, line in pairs)


def test_the_echo_of_a_write_points_at_the_call():
    text = source_file(9)
    (echo,) = results((("write_file", {"path": "a.py", "content": text}), "Wrote a.py:\n" + numbered(text)))
    assert "as in the write_file call above]" in echo


def test_a_repeated_call_gets_the_text_that_a_reference_stood_for():
    read = ("cat a.py", source_file(9))
    first, second, third = results(read, read, read)
    assert first == third == read[1] and MARKER.search(second.split("\n")[1])


def test_a_compressed_conversation_is_left_as_sent():
    once = compress(
        agent_session(("cat a.py", source_file(9)), ("head -99 a.py", source_file(9)), ("make", "cc\n" * 99))
    )
    assert compress(once) == once


def test_two_commands_output_is_not_merged():
    text = "".join(f"$ ls {d}\n" + "".join(f"src/package/{d}{n}.py\n" for n in range(5)) for d in "ab")
    (form,) = results(("sh list.sh", text))
    assert form.split("\n")[::2][:2] == ["$ ls a", "$ ls b"]
    assert not re.search("a4.*b0", form)


def test_file_names_json_fields_and_numbers_survive():
    names = [f"src/deep/dir_{n % 2}/file {n}.py" if n == 7 else f"src/deep/dir_{n // 9}/name_{n}.py" for n in range(30)]
    rows = [f'{{"id": {n}, "price": 1.50, "big": 12345678901234567890, "e": 1E+3, "zip": "007"}}' for n in range(20)]
    listing, table = results(("find src", "\n".join(names)), ("curl api", f"[{', '.join(rows)}]"))
    assert all(f"name_{n}" in listing for n in range(30) if n != 7) and "file 7.py" in listing
    assert "(id, price, big, e, zip)" in table
    assert all(f'({n}, 1.50, 12345678901234567890, 1E+3, "007")' in table for n in range(20))


LOG = "\n".join(
    [
        *(f"tests/test_api.py::test_case_{n} PASSED in {90000 if n == 222 else 10 + n % 7} ms" for n in range(300)),
        "tests/test_api.py::test_login FAILED",
        *(f"tests/test_db.py::test_case_{n} PASSED in {10 + n % 7} ms" for n in range(300)),
        "1 failed, 600 passed in 3.20s",
    ]
)


@pytest.mark.parametrize("mode", ["cache", "token", "auto"])
def test_a_log_keeps_its_errors_its_outliers_and_its_verdict(mode):
    (form,) = results(("pytest -v", LOG), mode=mode)
    assert "\ntests/test_api.py::test_login FAILED\n" in form and "90000" in form
    assert form.endswith("\n1 failed, 600 passed in 3.20s")
    assert bool(OMITTED.search(form)) == (mode != "cache")


def test_an_array_keeps_its_errors_and_outliers():
    rows = [
        {"id": n, "state": "degraded" if n == 90 else "ok", "ms": 7000 if n == 130 else 20 + n % 9} for n in range(300)
    ]
    (form,) = results(("curl api", json.dumps({"hosts": rows, "next": None})), mode="token")
    assert "(90, degraded, 20)" in form and "(130, ok, 7000)" in form and "(150, " not in form
    assert "next: null" in form


PAGE = (
    "<!DOCTYPE html>\n<script>\n"
    + "    track(1234567);\n" * 40
    + "</script>\n"
    + "    <p>Words.</p>\n<pre>\n  a\n</pre>"
)
DOCUMENT = "".join(f"\n## Part {n}\n\n" + f"Some prose about part {n} of the whole.\n" * 12 for n in range(6))


@pytest.mark.parametrize("level", [pipeline.Level.STALE, pipeline.Level.SUPERSEDED])
@pytest.mark.parametrize(
    ("text", "kind"),
    [(LOG, Kind.OUTPUT), (PAGE, Kind.OUTPUT), (numbered(source_file(20)), Kind.FILE), (DOCUMENT, Kind.FILE)],
    ids=["log", "page", "code", "document"],
)
def test_no_line_goes_without_a_marker_that_brings_it_back(text, kind, level):
    lines = noise.clean(text, kind)
    short = pipeline._elide(lines, kind, level, 4)
    restored = []
    for line in short:
        identifier = OMITTED.fullmatch(line) and line.rpartition(" ")[2][:-1]
        restored += lines[omitted_range("\n".join(short), identifier)] if identifier else [line]
    assert restored == lines and len(short) < len(lines)


def test_stale_reads_keep_their_outline_and_nothing_points_into_what_was_dropped():
    text, compressor = source_file(20), Compressor()
    exchanges = [("cat a.py", text), ("true", ""), ("true", ""), ("true", ""), ("head -n 999 a.py", text)]
    for count in range(1, len(exchanges) + 1):
        messages = compressor(agent_session(*exchanges[:count], *[("true", "")] * (count == 5)), "token")
    first, *_, reread, _ = (message["content"] for message in messages if message["role"] == "tool")
    earlier = Earlier()
    earlier.add("a.py", first)
    assert "\n".join(earlier.fold(False).invert(reread.split("\n"))) == text

    (stale, *_) = results(*exchanges[:4], mode="token")
    assert "def step_11(" in stale and "total_11 =" not in stale


@pytest.mark.parametrize(
    ("text", "kind", "cleaned"),
    [
        ("\x1b[31mred\x1b[0m\r\n 10%\r 99%\rdone\r\n" + "=" * 60, Kind.OUTPUT, "red\ndone\n===="),
        ("row one\rrow two", Kind.OUTPUT, "row one\rrow two"),
        ("| a     | b |\n|-------|---|\n| x  y  | 2 |", Kind.OUTPUT, "| a | b |\n|---|---|\n| x  y | 2 |"),
        ("a.py   c.py\nb.py", Kind.LISTING, "a.py\nb.py\nc.py"),
        ("4.0K\tsrc\n8.0K\tdocs", Kind.LISTING, "4.0K\tsrc\n8.0K\tdocs"),
        ("     9\ta\r\n    10\t  b\r", Kind.FILE, "9\ta\r\n10\t  b\r"),
        ("    1: 'a',\n    2: 'b',", Kind.FILE, "    1: 'a',\n    2: 'b',"),
        ("    10: 'a',\n    11: 'b',", Kind.FILE, "    10: 'a',\n    11: 'b',"),
    ],
)
def test_noise_is_layout_only(text, kind, cleaned):
    assert "\n".join(noise.clean(text, kind)) == cleaned


def test_only_tool_results_change_and_the_callers_messages_never_do():
    messages = agent_session(("make", "cc -c same.c\n" * 99), (("fetch", {}), "cc -c same.c\n" * 99))
    messages[1]["content"] = messages[2]["content"] = "cc -c same.c\n" * 99
    before = json.dumps(messages)
    changed = [
        old["role"] for old, new in zip(messages, compress(messages, keep_tools=["fetch"]), strict=True) if old != new
    ]
    assert changed == ["tool"] and json.dumps(messages) == before


def test_a_fold_that_saves_no_tokens_is_not_used():
    assert results(("make", "cc -c same.c\n" * 99), count_tokens=lambda text: 1) == ["cc -c same.c\n" * 99]
