"""The kinds of tool output that are asked about. Each runs real commands on a seeded project."""

import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import count, cycle, groupby, islice
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

from hotzone.server.measure.evaluation.items import Item, Scene, action, edit_action, question, read_action
from hotzone.server.measure.evaluation.project import FOLDERS, NOUNS, Function, Project, source_of

# What a small model makes of an edit depends much on the wording, so no one wording decides.
_EDIT_REQUESTS = (
    "Edit {path} to change the value of {name} to {value}.",
    "Edit {path}: replace the line that sets {name}, so that it is {value}.",
    'Call edit with the line "{name} = ..." of {path} as old_text, and "{name} = {value}" as new_text.',
    "Now set {name} to {value} in {path}, with the edit tool.",
)


def _bash(scene: Scene, project: Project, command: str) -> None:
    scene.call("bash", {"command": command}, project.run(command))


def _listing(project: Project, command: str, paths: list[str], *, is_absolute: bool) -> tuple[Scene, list[str]]:
    for path in paths:
        project.write(path, "")
    scene = Scene("List the files of the project.", ("read",))
    _bash(scene, project, command.format(project.root if is_absolute else paths[0].partition("/")[0]))
    # An agent that lists by an absolute path may be working anywhere, so only a whole path is sure to work.
    root, paths = ("/", [f"{project.root}/{path}" for path in paths]) if is_absolute else (project.root, paths)
    scene.items += [read_action(f"Read {basename(path)}.", root, path) for path in project.random.sample(paths, 3)]
    return scene, paths


def find(project: Project) -> Scene:
    scene, paths = _listing(
        project, "find {} -name '*.py' | sort", project.paths(24, 4), is_absolute=project.random.random() < 0.5
    )
    scene.items += [
        question(f"What is the full path of {basename(path)}?", path, paths) for path in project.random.sample(paths, 5)
    ]
    return scene


def ls(project: Project) -> Scene:
    scene, paths = _listing(
        project, project.random.choice(["ls -R {}", "ls -RC {}"]), project.paths(36, 4), is_absolute=True
    )
    for path in project.random.sample(paths, 2):
        scene.items.append(question(f"Which directory is {basename(path)} in?", basename(dirname(path)), FOLDERS))
    for directory, (first, *_) in islice(groupby(paths, dirname), 3):
        scene.items.append(
            question(f"What is the first file listed under {directory}?", basename(first), [*map(basename, paths)])
        )
    return scene


def grep(project: Project) -> Scene:
    paths, names = project.paths(5, 3), project.function_names(15)
    homes = dict(zip(names, cycle(paths)))
    for path in paths:
        own = (name for name in names if homes[name] == path)
        project.write(path, "".join("\n" * project.random.randint(2, 60) + f"def {name}(rows):\n" for name in own))
    scene = Scene("Find the project's functions.", ("read",))
    _bash(scene, project, f"grep -rn 'def ' {paths[0].partition('/')[0]} | sort -t: -k1,1 -k2n")
    chosen, files = project.random.sample(names, 8), [basename(path) for path in paths]
    scene.items += [question(f"Which file defines {name}?", basename(homes[name]), files) for name in chosen[:4]]
    scene.items += [
        read_action(f"Read the file that defines {name}.", project.root, homes[name]) for name in chosen[4:]
    ]
    return scene


def _edit(project: Project, path: str, text: str, assignment: str) -> Item:
    name, value = assignment.partition(" ")[0], project.value()
    request = project.random.choice(_EDIT_REQUESTS).format(path=path, name=name, value=value)
    after = text.replace(assignment, f"{name} = {value}")
    return edit_action(request, root=project.root, path=path, before=text, after=after)


def _about_code(project: Project, path: str, functions: list[Function], *, numbered: bool) -> list[Item]:
    """Questions about the file as it now is, and edits to it. The first function is always among them."""
    text, values = source_of(sorted(functions, key=lambda one: one.name)), [str(one.value) for one in functions]
    items = [
        question(f"In {path} as it is now, what is the value of {one.constant}?", str(one.value), values)
        for one in functions[: 3 if numbered else 5]
    ]
    if numbered:
        every_number = [str(number) for number in range(1, text.count("\n") + 1)]
        for code in (f"def {functions[-1].name}", functions[-2].assignment):
            number = text[: text.index(code)].count("\n") + 1
            items.append(question(f"On which line of {path} is `{code}` now?", str(number), every_number))
    return items + [_edit(project, path, text, one.assignment) for one in (functions[0], *functions[-2:])]


def _module(project: Project, path: str, functions: list[Function]) -> str:
    project.write(path, text := source_of(sorted(functions, key=lambda one: one.name)))
    return text


def numbered_read(project: Project) -> Scene:
    (path,), functions = project.paths(1, 1), project.functions(6)
    _module(project, path, functions)
    scene = Scene(f"Review {path}.", ("bash", "edit"))
    _bash(scene, project, f"cat -n {path}")
    scene.items += _about_code(project, path, functions, numbered=True)
    return scene


def reread(project: Project) -> Scene:
    """A file is read, edited and read again. One edit in four does not take effect."""
    (path,), (old, *others) = project.paths(1, 1), project.functions(5)
    numbered = project.random.random() < 0.5
    read = f"cat {'-n ' * numbered}{path}"
    _module(project, path, [old, *others])
    scene = Scene(f"Tune {path}.", ("bash", "edit"))
    _bash(scene, project, read)
    value = project.value()
    new_text = f"# Raised for the {project.random.choice(NOUNS)} team.\n    {old.constant} = {value}"
    new = replace(old, value=value, text=old.text.replace(old.assignment, new_text))
    scene.call("edit", {"path": path, "old_text": old.assignment, "new_text": new_text}, "Done.")
    functions = [new if project.random.random() < 0.75 else old, *others]
    _module(project, path, functions)
    _bash(scene, project, read)
    scene.items += _about_code(project, path, functions, numbered=numbered)
    return scene


def _written(project: Project) -> tuple[Scene, str, list[Function]]:
    (path,), functions = project.paths(1, 1), project.functions(5)
    scene = Scene(f"Write {path}.", ("bash", "write", "edit"))
    scene.call("write", {"path": path, "content": _module(project, path, functions)}, "Done.")
    return scene, path, functions


def read_back(project: Project) -> Scene:
    scene, path, functions = _written(project)
    numbered = project.random.random() < 0.5
    _bash(scene, project, f"cat {'-n ' * numbered}{path}")
    scene.items += _about_code(project, path, functions, numbered=numbered)
    return scene


def diff(project: Project) -> Scene:
    """The diff adds a file that the agent wrote, and changes one that it has not seen."""
    project.write("settings.py", "".join(f"{name} = {project.value()}\n" for name in project.setting_names(3)))
    project.run("git init -q && git add .")
    settings = {name.upper(): str(project.value()) for name in project.setting_names(2)}
    project.write("settings.py", "".join(f"{name} = {value}\n" for name, value in settings.items()))
    scene, path, functions = _written(project)
    _bash(scene, project, "git add -N . && git diff")
    scene.items += _about_code(project, path, functions, numbered=False)[2:]
    scene.items += [
        question(f"What does the diff set {name} to?", value, settings.values()) for name, value in settings.items()
    ]
    return scene


def similar_files(project: Project) -> Scene:
    names = project.setting_names(24)
    first = {name: project.value() for name in names}
    changed = project.random.sample(names, 3)
    versions = {"config/staging.ini": first, "config/production.ini": first | {n: project.value() for n in changed}}
    scene, texts = Scene("Compare the two configurations.", ("bash", "edit")), {}
    for path, settings in versions.items():
        texts[path] = "[limits]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items())
        project.write(path, texts[path])
        _bash(scene, project, f"cat {path}")
    values = [str(value) for settings in versions.values() for value in settings.values()]
    *asked, edited = project.random.sample([name for name in names if name not in changed], 4)
    for name, path in [*zip(changed, cycle(reversed(versions))), *((name, "config/production.ini") for name in asked)]:
        scene.items.append(question(f"What is {name} in {path}?", str(versions[path][name]), values))
    path = "config/production.ini"
    scene.items += [
        _edit(project, path, texts[path], f"{name} = {versions[path][name]}") for name in (changed[0], edited)
    ]
    return scene


def test_rerun(project: Project) -> Scene:
    """The tests run twice. In between, one failure is mended and another stays."""
    names = [f"test_{name}" for name in project.function_names(14)]
    mended, failing, skipped, *_ = names
    module, port, actual = f"tests.test_{project.random.choice(NOUNS)}", str(project.value()), str(project.value())
    scene = Scene("Get the tests to pass.", ("bash", "run_test"))
    for bodies in ({mended: "self.fail()"}, {}):
        bodies |= {failing: f"self.assertEqual({actual}, 0)", skipped: f"self.skipTest('needs port {port}')"}
        tests = "".join(f"    def {name}(self):\n        {bodies.get(name, 'pass')}\n" for name in names)
        project.write(f"{module.replace('.', '/')}.py", f"import unittest\nclass Suite(unittest.TestCase):\n{tests}")
        command = f"python -m unittest -v {module}"
        scene.call("bash", {"command": command}, re.sub(r"in [\d.]+s\n", "in 0.004s\n", project.run(command)))

    def rerun(which: str, name: str) -> Item:
        full = f"{module}.Suite.{name}"
        return action(
            f"Use run_test to run {which}.", "run_test", full, lambda call: call.get("test_id") in (name, full)
        )

    scene.items += [
        question("Name the test that is still failing.", failing, names),
        question("Name the test that was skipped.", skipped, names),
        question("Which port does the skipped test need?", port, [actual]),
        question("Which number was not equal to 0 in the last run?", actual, [port]),
        rerun("the test that failed in the last run", failing),
        rerun("the skipped test", skipped),
        rerun("the first test in the list", min(names)),
        question("Name the last test in the list.", max(names), names),
    ]
    return scene


def json_list(project: Project) -> Scene:
    chance = project.random
    orders: list[dict[str, Any]] = [
        {
            "order_id": f"ord_{chance.getrandbits(24):06x}",
            "customer": {"company": f"{noun.title()} Ltd", "postcode": str(project.value())},
            "status": chance.choice(["open", "packed", "on hold"]),
            "total": project.value(),
            "gift": chance.random() < 0.3,
        }
        for noun in chance.sample(NOUNS, chance.randint(9, 14))
    ]
    scene = Scene("Show me the orders.", ("list_orders", "cancel_order"))
    scene.call("list_orders", {}, json.dumps({"orders": orders}, indent=chance.choice([None, 2])))
    rows = [(one["order_id"], *one["customer"].values(), str(one["total"])) for one in orders]
    numbers = [number for row in rows for number in row[2:]]

    def cancel(order: str, company: str) -> Item:
        return action(
            f"Cancel the order of {company}.", "cancel_order", order, lambda call: call.get("order_id") == order
        )

    chance.shuffle(rows)
    scene.items += [question(f"What is the postcode of {row[1]}?", row[2], numbers) for row in rows[:2]]
    scene.items += [question(f"What is the total of the order {row[0]}?", row[3], numbers) for row in rows[2:4]]
    scene.items += [cancel(*row[:2]) for row in rows[4:8]]
    return scene


_DEPLOY = r"""
import json
for name, port, waits in json.load(open("services.json")):
    print(*(f"Pulling {name} [{'#' * n:5}] {20 * n}%" for n in range(6)), sep="\r")
    print(f"\x1b[33mwaiting for {name} to answer\x1b[0m\n" * waits, end="")
    print(f"\x1b[1;32m{name}\x1b[0m listens on port \x1b[36m{port}\x1b[0m and logs to logs/{name}-{port % 97}.log")
"""


def terminal_log(project: Project) -> Scene:
    """A log with colours, progress bars and repeated lines."""
    ports = {name: project.value() for name in project.random.sample(NOUNS, 5)}
    services = [(name, port, project.random.choice([0, 1, 14, 18])) for name, port in ports.items()]
    project.write("services.json", json.dumps(services))
    project.write("deploy.py", _DEPLOY)
    scene = Scene("Deploy the services.", ("bash", "read"))
    _bash(scene, project, "python deploy.py")
    numbers = list(map(str, ports.values()))
    scene.items += [question(f"Which port does {name} listen on?", str(ports[name]), numbers) for name in ports]
    for name, port in list(ports.items())[1:4]:
        scene.items.append(read_action(f"Read the log of {name}.", project.root, f"logs/{name}-{port % 97}.log"))
    return scene


KINDS: dict[str, Callable[[Project], Scene]] = {
    "find": find,
    "ls": ls,
    "grep": grep,
    "numbered-read": numbered_read,
    "reread": reread,
    "read-back": read_back,
    "similar-files": similar_files,
    "diff": diff,
    "test-rerun": test_rerun,
    "json": json_list,
    "terminal": terminal_log,
}


def scenes(seed: int, items: int, kinds: Collection[str] = KINDS) -> Iterator[tuple[str, Scene]]:
    """Scenes of each kind in turn, with `items` items in all. A scene depends on the seed, its kind and its number."""
    for number in count():
        for kind in kinds:
            if items <= 0:
                return
            with tempfile.TemporaryDirectory() as folder:
                scene = KINDS[kind](Project(Path(folder), f"{seed} {kind} {number}"))
            del scene.items[items:]
            items -= len(scene.items)
            yield kind, scene
