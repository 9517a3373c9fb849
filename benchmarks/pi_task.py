"""pi mends a bug through a real server, with nothing steered: `make pi-task`, with pi on PATH.

Each try gets a fresh project, an empty home, and the settings that `hotzone connect pi` prints. A try
succeeds if both of the file's functions are right afterwards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from steering import in_thread

from hotzone.compression.modes import Mode
from hotzone.server.chat.service import Chat, Finished
from hotzone.server.cli.connect import CLIENTS, Client, Endpoint
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings

TASK = "Read calc.py. The function add has a bug. Fix it with the edit tool."
SOURCE = '''"""Arithmetic."""


def add(a, b):
    return a - b


def multiply(a, b):
    return a * b
'''
CHECK = "from calc import add, multiply; assert (add(2, 3), multiply(2, 3)) == (5, 6)"
SECONDS = 120  # a small model may go round in circles


def attempt(chat: Chat, url: str, scratch: Path, task: str) -> bool:
    home, work = scratch / "home", scratch / "work"
    work.mkdir()
    (work / "calc.py").write_text(SOURCE)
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
    mended = subprocess.run([sys.executable, "-B", "-c", CHECK], **options).returncode == 0
    calls = " ".join(call.name for turn in turns for call in turn.reply.tool_calls)
    warm = sum(turn.report.turn == "warm" for turn in turns[1:])
    print(f"  {'mended' if mended else 'failed'}: {warm} of {len(turns[1:])} later turns warm; calls: {calls[:80]}")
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
parser.add_argument("--tries", type=int, default=5)
parser.add_argument("--task", default=TASK)
arguments = parser.parse_args()
with Engine(EngineSettings(arguments.model)) as engine:
    for mode in (Mode.OFF, Mode.CACHE):
        service, successes = Chat(engine, mode=mode), 0
        with in_thread(service) as address:
            for _ in range(arguments.tries):
                with tempfile.TemporaryDirectory() as folder:
                    successes += attempt(service, address, Path(folder), arguments.task)
        print(f"{mode}: {successes} of {arguments.tries} tries mended the bug", flush=True)
