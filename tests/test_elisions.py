"""What `token` and `auto` drop, what they keep, and how it comes back."""

import json
import re

import pytest

from hotzone.compression import Compressor
from hotzone.compression.classify import ContentKind
from hotzone.compression.elisions.choice import Level, lines_to_keep
from hotzone.compression.elisions.marker import OMITTED, omit
from support import agent_session, numbered, results, source_file

IDLE = [("true", "")] * 3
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
    assert '{"id":90,"state":"degraded","ms":20}' in form and '"ms":7000' in form and '"id":150,' not in form
    assert '"next":null' in form


PAGE = (
    "<!DOCTYPE html>\n<script>\n"
    + "    track(1234567);\n" * 40
    + "</script>\n"
    + "    <p>Words.</p>\n<pre>\n  a\n</pre>"
)
DOCUMENT = "".join(f"\n## Part {n}\n\n" + f"Some prose about part {n} of the whole.\n" * 12 for n in range(6))


@pytest.mark.parametrize("level", [Level.STALE, Level.SUPERSEDED])
@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (LOG, ContentKind.UNKNOWN),
        (PAGE, ContentKind.UNKNOWN),
        (numbered(source_file(20)), ContentKind.FILE),
        (DOCUMENT, ContentKind.FILE),
    ],
    ids=["log", "page", "code", "document"],
)
def test_no_line_goes_without_a_marker_that_brings_it_back(text, kind, level):
    lines = text.split("\n")
    short, omitted = omit(lines, *lines_to_keep(lines, kind, level), 4)
    restored = [omitted[line.rpartition(" ")[2][:-1]] if OMITTED.fullmatch(line) else line for line in short]
    assert "\n".join(restored) == text and len(short) < len(lines)


def test_stale_reads_keep_their_outline_and_nothing_points_into_what_was_dropped():
    text = source_file(20)
    stale, *_, reread = results(("cat a.py", text), *IDLE, ("head -n 24 a.py", source_file(4)), mode="token")
    assert "def step_11(" in stale and "total_11 =" not in stale
    assert reread == source_file(4)


@pytest.mark.parametrize("later", ["cat: a.py: No such file or directory", source_file(9, "other")])
def test_a_read_is_superseded_only_if_its_text_is_shown_again(later):
    text = source_file(9)
    assert results(("cat a.py", text), ("rm a.py", ""), ("cat a.py", later), mode="token")[0] == text
    first, _, last = results(("cat a.py", text), ("sync", ""), ("cat a.py", text), mode="token", folds=[])
    assert "read again later" in first and last == text


@pytest.mark.parametrize("wrap", [str, lambda output: json.dumps({"returncode": 1, "output": output})])
def test_the_library_expands_an_elision(wrap):
    messages, compressor = agent_session(("pytest -v", wrap(LOG))), Compressor()
    form = compressor(messages, "token")[-1]["content"]
    form = json.loads(form)["output"] if form.startswith("{") else form
    assert OMITTED.search(form)
    assert OMITTED.sub(lambda marker: compressor.expand(messages, re.search(r"[\d.]+(?=])", marker[0])[0]), form) == LOG
    with pytest.raises(ValueError, match=r"id '9\.9'"):
        compressor.expand(messages, "9.9")
