"""The manual, and the lists of names in the packages, say what the code does."""

import re
from importlib import import_module
from pathlib import Path

import flags
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SNIPPETS = [
    (page.name, code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


def test_the_table_of_flags_is_current():
    assert flags.PAGE.read_text() == flags.page(), "run python docs/flags.py"


@pytest.mark.parametrize(("page", "code"), SNIPPETS, ids=[page for page, _ in SNIPPETS])
def test_a_python_snippet_runs(page, code, request, capsys):
    if "127.0.0.1:8000" in code:
        code = code.replace("http://127.0.0.1:8000", request.getfixturevalue("granite").url)
    exec(code, {})
    assert bool(capsys.readouterr().out.strip()) == ("print(" in code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings),
        ]
    for path in re.findall(r"[` ]((?:server|compression|models|kernels|tests|benchmarks|docs)/[\w/.]*[\w/])", text):
        assert (ROOT / path).exists(), path
    for name, path in re.findall(r"`(\w+)` \| `([\w/]+\.py)` \|", text):
        assert f"class {name}" in (ROOT / path).read_text()


def test_the_names_that_a_package_lists_exist():
    files = [file for folder in ("compression", "models", "server") for file in (ROOT / folder).rglob("__init__.py")]
    listed = [(file, *line) for file in files for line in re.findall(r"^- (\w+): (.*)", file.read_text(), re.MULTILINE)]
    assert len(listed) > 50
    for file, module, names in listed:
        found = import_module(".".join(["hotzone", *file.parent.relative_to(ROOT).parts, module]))
        assert all(hasattr(found, name) for name in names.split(", ")), (file, module)
