"""Records the session that `hotzone replay` ships, by really running its commands in a checkout of this repository.

The requests and the assistant's words are scripted. It also writes the prompts as tokens, for `make gpu-check`.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from hotzone.compression import compress
from hotzone.compression.openai_format import read_conversation
from hotzone.kernels.prefixes import common_length
from hotzone.models.loading.hub import locate
from hotzone.models.tokenizer import load_tokenizer
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.engine.settings import DEFAULT_MODEL
from hotzone.server.measure.sessions import SAMPLE, read_sessions

ROOT = Path(__file__).parent.parent
COMMIT = "c13e1b6"
FILE = "server/cache/full_attention.py"
TABLE = "self._tables.pop(chain).numbers"
TEST = (
    "python -m pytest tests/test_cache.py -v -k 'not Traffic and not traces' --no-header --tb=short -p no:cacheprovider"
)
STEPS = [
    ("I'll start with the layout.", "git ls-files server/cache server/engine kernels"),
    ("Now the failing test.", TEST),
    (
        "The oldest sequence lost its head, not its tail. Where are blocks released?",
        r"grep -rn 'release(\|_idle' server/cache --include='*.py'",
    ),
    ("`close` decides the order. I'll read that file.", f"cat -n {FILE}"),
    (
        "`close` releases the parents first, against its own comment. I'll reverse that.",
        f"sed -i 's/in {TABLE}:/in reversed({TABLE}):/' {FILE} && git diff",
    ),
    ("Let me check the file as it is now.", f"cat -n {FILE}"),
    ("And the tests again.", TEST),
]
SHELL = {
    "name": "bash",
    "description": "Run a shell command in the repository.",
    "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
}


def record(copy: Path) -> list[dict]:
    def run(command: str) -> str:
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": "build"}
        done = subprocess.run(command, shell=True, cwd=copy, env=env, text=True, capture_output=True)
        return done.stdout + done.stderr

    copy.mkdir()
    run(f"git -C {shlex.quote(str(ROOT))} archive {COMMIT} | tar -x")
    run(f"sed -i 's/reversed({TABLE})/{TABLE}/' {FILE} && git init && git add . && make build/hotzone")
    messages = [
        {"role": "system", "content": "You are a coding agent. Use the bash tool, and keep your answers short."},
        {"role": "user", "content": "The eviction test in tests/test_cache.py fails. Please fix it."},
    ]
    for number, (words, command) in enumerate(STEPS):
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": words, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": run(command)})
    closing = "Fixed: `close` now releases tails first, and test_eviction_takes_the_oldest_tail_first passes."
    return [*messages, {"role": "assistant", "content": closing}]


def tokenised() -> dict[str, list[dict]]:
    """For each mode and turn: how many tokens of the last prompt stay, and the tokens that follow them."""
    template = ChatTemplate(load_tokenizer(locate(DEFAULT_MODEL, weights=False)))
    (session,) = read_sessions(SAMPLE)
    result: dict[str, list[dict]] = {"off": [], "cache": []}
    for mode, turns in result.items():
        last: list[int] = []
        messages = compress(session.messages, mode, lambda text: len(template.control_tokens.encode_text(text)))
        whole = read_conversation(messages, session.tools)
        for end in session.turns():
            tokens = list(
                template.control_tokens.encode(template.render(replace(whole, messages=whole.messages[:end]), {}))
            )
            kept = common_length([last, tokens])
            turns.append({"kept": kept, "new": tokens[kept:]})
            last = tokens
    return result


with tempfile.TemporaryDirectory() as scratch:
    recorded = {"tools": [{"type": "function", "function": SHELL}], "messages": record(Path(scratch, "hotzone"))}
SAMPLE.write_text(json.dumps(recorded, indent=1) + "\n")
(ROOT / "server" / "gpu_check" / "sample_tokens.json").write_text(json.dumps(tokenised(), separators=(",", ":")) + "\n")
