"""pi mends a bug through a real server, with nothing steered: `make pi-task`, with pi on PATH.

Each of five bugs gets one try, with a fresh project, an empty home, and the settings that `hotzone connect pi` prints.
A try succeeds if the function is right afterwards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from steering import in_thread

from hotzone.compression.modes import Mode
from hotzone.server.chat.service import Chat, Finished
from hotzone.server.cli.connect import CLIENTS, Client, Endpoint
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings


class Bug(NamedTuple):
    file: str
    source: str
    complaint: str
    check: str
    """Python that passes once the bug is mended, with the file's names in scope."""


BUGS = [
    Bug("calc.py", "def add(a, b):\n    return a - b\n", "add subtracts", "add(2, 3) == 5"),
    Bug(
        "shapes.py", "def area(width, height):\n    return width + height\n", "area should multiply", "area(2, 5) == 10"
    ),
    Bug("parity.py", "def is_even(n):\n    return n % 2 == 1\n", "is_even is wrong", "is_even(4) and not is_even(7)"),
    Bug("greet.py", 'def greet(name):\n    return "Helo, " + name\n', "Hello is misspelt", "greet('x') == 'Hello, x'"),
    Bug("stats.py", "def largest(values):\n    return min(values)\n", "largest is wrong", "largest([1, 9, 4]) == 9"),
]
SECONDS = 120  # a small model may go round in circles


def attempt(chat: Chat, url: str, scratch: Path, bug: Bug) -> bool:
    home, work = scratch / "home", scratch / "work"
    work.mkdir()
    (work / bug.file).write_text(bug.source)
    task = f"Read {bug.file}, then fix the bug in it: {bug.complaint}."
    for place, text in CLIENTS[Client.PI][1](Endpoint(url, "model", chat.engine.context, "none")).items():
        (file := home / place.removeprefix("~/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    turns: list[Finished] = []
    chat.clear()
    chat.observers[:] = [turns.append]
    options = {"cwd": work, "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": SECONDS}
    with suppress(subprocess.TimeoutExpired):
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PI_OFFLINE": "1"}
        subprocess.run(["pi", "--print", task], env=environment, **options)
    check = f"from {Path(bug.file).stem} import *; assert {bug.check}"
    mended = subprocess.run([sys.executable, "-B", "-c", check], **options).returncode == 0
    calls = " ".join(call.name for turn in turns for call in turn.reply.tool_calls)
    warm = sum(turn.report.turn == "warm" for turn in turns[1:])
    print(
        f"  {bug.file} {'mended' if mended else 'failed'}: {warm} of {len(turns[1:])} later turns warm; calls: {calls[:80]}"
    )
    if os.environ.get("SHOW"):
        for turn in turns[:5]:
            print(
                "     ",
                repr(turn.reply.content[:150]),
                [c.arguments[:250] for c in turn.reply.tool_calls],
                repr(turn.turn.request.conversation.messages[-1].content[:100]),
            )
    return mended


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=DEFAULT_MODEL)
arguments = parser.parse_args()
with Engine(EngineSettings(arguments.model)) as engine:
    for mode in (Mode.OFF, Mode.CACHE):
        service, successes = Chat(engine, mode=mode), 0
        with in_thread(service) as address:
            for one in BUGS:
                with tempfile.TemporaryDirectory() as folder:
                    successes += attempt(service, address, Path(folder), one)
        print(f"{mode}: {successes} of {len(BUGS)} tries mended the bug", flush=True)
