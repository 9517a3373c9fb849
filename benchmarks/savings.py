"""What compression saves in tool output, and the time that it takes, for docs/measurements.md.

    python benchmarks/savings.py SESSION...

Tokens are the default model's. Sessions are grouped by their file names, up to the last hyphen.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median

from hotzone.compression.folds.catalogue import DEFAULT_FOLDS, FOLDS, SMALL_GRANITE_FOLDS
from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.policy import Policy
from hotzone.models.loading.hub import locate
from hotzone.models.tokenizer import load_tokenizer
from hotzone.server.chat.preparation import Preparer
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.sessions.store import SessionStore
from hotzone.server.chat.types import ChatRequest, Turn
from hotzone.server.engine.settings import DEFAULT_MODEL
from hotzone.server.measure.recall import recall
from hotzone.server.measure.sessions import Session, read_sessions

TEMPLATE = ChatTemplate(load_tokenizer(locate(DEFAULT_MODEL, weights=False)))


def prepared(preparer: Preparer, session: Session, end: int) -> tuple[Turn, float]:
    body = json.loads(json.dumps([session.messages[:end], session.tools]))  # new strings, as a request brings
    started = time.perf_counter()
    turn = preparer.prepare(ChatRequest(read_conversation(*body)))
    seconds = time.perf_counter() - started
    preparer.finalize(turn)
    return turn, seconds


def savings(title: str, sessions: list[Session], mode: Mode, folds: frozenset[str]) -> None:
    before, after = Counter[str](), Counter[str]()
    kept, facts, times = 0, 0, []
    for session in sessions:
        preparer, recorded = (
            Preparer(TEMPLATE, SessionStore(), mode=mode, policy=Policy.of_folds(folds)),
            session.conversation.messages,
        )
        for number, end in enumerate(session.turns(), 1):
            turn, seconds = prepared(preparer, session, end)
            times += [seconds] * (number > 1)
            found = recall(recorded[:end], recorded[end], turn.prompt.text)
            kept, facts = kept + found.kept, facts + found.facts
        source = session.name.rpartition("-")[0] or session.name
        for index, form in turn.plan.compressed.forms.items():
            before[source] += TEMPLATE.control_tokens.count(recorded[index].content)
            after[source] += TEMPLATE.control_tokens.count(form.text)
    shares = ", ".join(f"{source} {1 - after[source] / before[source]:.1%}" for source in before)
    print(
        f"{title}: {1 - after.total() / before.total():.1%} of {before.total():,} tokens saved by the last turn "
        f"({shares}); recall {kept / facts:.1%}; {1000 * median(times):.1f} ms a turn at the median"
    )


def long_history(sessions: list[Session]) -> None:
    joined = Session("", [m for session in sessions for m in session.messages if m["role"] != "system"], [])
    preparer, times = Preparer(TEMPLATE, SessionStore(), mode=Mode.CACHE, policy=Policy()), []
    for end in joined.turns():
        turn, seconds = prepared(preparer, joined, end)
        times.append(seconds)
        if len(turn.prompt.tokens) > 100_000:
            break
    print(f"{1000 * median(times[-11:]):.1f} ms a turn at {len(turn.prompt.tokens):,} tokens and {end} messages")


def large_results() -> None:
    outputs: dict[str, Callable[[int], str]] = {
        "make": lambda n: "".join(
            f"12:{i % 60:02} worker {i * 7919 % 97} finished job {i} in time\n" for i in range(n)
        ),
        "curl api": lambda n: json.dumps([{"id": i, "name": f"host{i}", "up": True} for i in range(n)]),
    }
    for command, make in outputs.items():
        call = {"function": {"name": "bash", "arguments": json.dumps({"command": command})}}
        for rows in (22_000, 220_000):
            messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": (text := make(rows))}]
            _, seconds = prepared(
                Preparer(TEMPLATE, SessionStore(), mode=Mode.CACHE, policy=Policy()), Session("", messages, []), 2
            )
            print(f"{len(text) / 1e6:.1f} MB from `{command}`: {seconds:.1f} s")


recordings = [session for file in sys.argv[1:] for session in read_sessions(Path(file))]
for one in Mode:
    savings(one, recordings, one, DEFAULT_FOLDS)
savings("cache as for Granite 350M", recordings, Mode.CACHE, SMALL_GRANITE_FOLDS)
savings("cache with every fold", recordings, Mode.CACHE, frozenset(FOLDS))
for name in FOLDS:
    savings(f"{name} alone", recordings, Mode.CACHE, frozenset([name]))
long_history(recordings)
large_results()
