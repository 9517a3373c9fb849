"""Real agents against a real server: `make clients`, with codex, opencode and pi on PATH.

A small model cannot drive an agent, so the sampled tokens are steered, and the model's context is widened in a copy
of its config. Each client gets an empty home, and the settings that `hotzone connect` prints.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from agents import Agent
from steering import Steering, in_thread, widened

from hotzone.models.loading.hub import locate
from hotzone.server.chat.service import Chat
from hotzone.server.chat.sessions.report import Report
from hotzone.server.cli.connect import CLIENTS, Client, Endpoint
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.settings import EngineSettings

CONTEXT = 32768
TASK = "Copy the word in the notes to the answer file."
COMMANDS = ["ls", "cat notes.txt", "cp notes.txt answer.txt"]
RUNS = {"codex": Client.CODEX, "opencode": Client.OPENCODE, "pi": Client.PI, "pi-messages": Client.PI}


class Puppet:
    """Decides what the model says, and notes how each of the task's turns fared."""

    def __init__(self, engine: Engine, overflow: bool) -> None:
        self._engine, self._overflow = engine, overflow
        self.reports: list[Report] = []
        self.steps = 0
        self.summaries = 0

    def script(self, prompt: Sequence[int]) -> list[int]:
        text = self._engine.tokenizer.decode(list(prompt))
        shell = re.search(r'\{"name": "(bash|exec_command)", "description"', text)
        last_message = text.rpartition("<|im_start|>user")[2].partition("<|im_end|>")[0]
        if self._overflow and self.steps >= 2 and re.search("summar", last_message, re.IGNORECASE):
            self.summaries += 1
            self._engine.context = CONTEXT
            words = "The notes were read. The copy is still to be made."
        elif not shell:
            words = "Copy a word"  # a title
        elif self.steps < len(COMMANDS):
            command = COMMANDS[self.steps]
            arguments = {"command": command, "description": "A step"} if shell[1] == "bash" else {"cmd": command}
            call = json.dumps({"name": shell[1], "arguments": arguments})
            words = f"Step {self.steps + 1}. \n<tool_call>\n{call}\n</tool_call>"
            self.steps += 1
            if self._overflow and self.steps == 2:  # the next turn will not fit, whatever the client was told
                self._engine.context = len(prompt) + 300
        else:
            words = "The copy is made."
        return self._engine.tokenizer.encode(words + "<|im_end|>")


def run(name: str, engine: Engine, scratch: Path, *, overflow: bool) -> bool:
    client = RUNS[name]
    home, work, puppet = scratch / "home", scratch / "work", Puppet(engine, overflow)
    work.mkdir(parents=True)
    (work / "notes.txt").write_text("heron\n" + "".join(f"{n} {n**3}\n" for n in range(80 * overflow)))
    engine.clear_cache()
    engine.context = CONTEXT

    chat = Chat(engine)
    chat.observers.append(
        lambda done: puppet.reports.extend([done.report] * bool(done.turn.request.conversation.tools))
    )
    with Steering(engine, puppet.script), in_thread(chat) as url:
        # Codex ends a turn that gets the overflow error. It compacts by the usage and the window that it is told.
        told = 10400 if overflow and client is Client.CODEX else CONTEXT
        settings = CLIENTS[client][1](Endpoint(url, "model", told, "none", name))
        if name == "pi-messages":
            settings = {
                place: text.replace("openai-completions", "anthropic-messages").replace(f"{url}/v1", url)
                for place, text in settings.items()
            }
        agent = Agent(client, settings, home)
        options = {"env": agent.environment, "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 400}
        done = subprocess.run(agent.command(TASK), cwd=work, **options)
        if overflow and not puppet.summaries:  # some clients end the turn, and compact when the user goes on
            done = subprocess.run(agent.command("Go on.", resume=True), cwd=work, **options)

    hot = sum(turn.hot_tokens for turn in puppet.reports[1:])
    kept = sum(min(turn.hot_tokens, turn.reused_tokens) for turn in puppet.reports[1:])
    finished = (work / "answer.txt").is_file()
    if overflow:
        passed, outcome = bool(puppet.summaries), f"after an overflow it asked for {puppet.summaries} summaries"
    else:
        passed = finished and len(puppet.reports) > len(COMMANDS) and kept == hot > 0
        outcome = f"{len(puppet.reports)} turns, {kept:,} of {hot:,} hot tokens reused"
    print(f"{'ok  ' if passed else 'FAIL'} {name}: {outcome}; task {'done' if finished else 'not done'}", flush=True)
    if not passed:
        print(*puppet.reports, (done.stdout + done.stderr).decode()[-1500:], sep="\n")
    return passed


with tempfile.TemporaryDirectory() as folder:
    model = widened(locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True), Path(folder, "model"), CONTEXT)
    with Engine(EngineSettings(str(model), kv_cache_memory=2**31)) as running:
        results = [
            run(name, running, Path(folder, f"{name}-{overflow}"), overflow=overflow)
            for name in sys.argv[1:] or RUNS
            for overflow in (False, True)
        ]
sys.exit(not all(results))
