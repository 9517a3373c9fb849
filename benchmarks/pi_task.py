"""pi mends small bugs through a real server, with nothing steered: `make pi-task`, with pi on PATH.

Each try gets a fresh project, an empty home, and the settings that `hotzone connect pi` prints. It
succeeds if the function is right afterwards. Each bug is reported in two ways: by its symptom
alone, and with its remedy.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agents import Agent
from steering import in_thread

from hotzone.compression.modes import Mode
from hotzone.server.chat.service import Chat, Finished
from hotzone.server.cli.connect import CLIENTS, Client, Endpoint
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings


class Bug(NamedTuple):
    file: str
    source: str
    symptom: str
    remedy: str
    check: str


BUGS = [
    Bug("calc.py", "def add(a, b):\n    return a - b\n", "add subtracts", "return a + b", "add(2, 3) == 5"),
    Bug("shapes.py", "def area(w, h):\n    return w + h\n", "area is too small", "return w * h", "area(2, 5) == 10"),
    Bug(
        "parity.py",
        "def even(n):\n    return n % 2 == 1\n",
        "even(4) is false",
        "return n % 2 == 0",
        "even(4) > even(7)",
    ),
    Bug(
        "greet.py",
        'def greet():\n    return "Helo"\n',
        "the greeting is misspelt",
        'return "Hello"',
        "greet() == 'Hello'",
    ),
    Bug(
        "stats.py",
        "def top(xs):\n    return min(xs)\n",
        "top gives the smallest",
        "return max(xs)",
        "top([1, 9, 4]) == 9",
    ),
]
TASKS = {
    "symptom": "Read {file} and fix the bug in it: {symptom}.",
    "remedy": "Read {file}. Its return line is wrong. Then edit that line to be: {remedy}",
}
# The folder's name is in pi's prompt, so a random one would make the two modes differ by chance.
SCRATCH = Path(tempfile.gettempdir(), "pi-task")


def attempt(chat: Chat, url: str, bug: Bug, task: str) -> bool:
    home, work = SCRATCH / "home", SCRATCH / "work"
    work.mkdir()
    (work / bug.file).write_text(bug.source)
    agent = Agent(Client.PI, CLIENTS[Client.PI][1](Endpoint(url, "model", chat.engine.context, "none", "task")), home)
    turns: list[Finished] = []
    chat.clear()
    chat.observers[:] = [turns.append]
    options = {"cwd": work, "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": arguments.seconds}
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(agent.command(task.format(**bug._asdict())), env=agent.environment, **options)
    check = f"from {Path(bug.file).stem} import *; assert {bug.check}"
    mended = subprocess.run([sys.executable, "-B", "-c", check], **options).returncode == 0
    calls = " ".join(call.name for turn in turns for call in turn.reply.tool_calls)
    warm = sum(turn.report.turn == "warm" for turn in turns[1:])
    print(f"  {bug.file} {'mended' if mended else 'failed'}, {warm} of {len(turns[1:])} later turns warm: {calls[:80]}")
    return mended


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=DEFAULT_MODEL)
parser.add_argument("--seconds", type=int, default=120, help="for each try, since a model may go round in circles")
arguments = parser.parse_args()
with Engine(EngineSettings(arguments.model)) as engine:
    for mode in (Mode.OFF, Mode.CACHE):
        service = Chat(engine, mode=mode)
        with in_thread(service) as address:
            for name, wording in TASKS.items():
                successes = 0
                for one in BUGS:
                    SCRATCH.mkdir()
                    try:
                        successes += attempt(service, address, one, wording)
                    finally:
                        shutil.rmtree(SCRATCH)
                print(f"{mode}, told the {name}: {successes} of {len(BUGS)} tries mended the bug", flush=True)
