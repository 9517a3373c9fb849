"""The figures of docs/compression.md that `hotzone replay` does not print: savings in tool output, and overhead.

    python benchmarks/savings.py TEMPLATE SESSION...

It runs the real engine on a one-layer model of random weights, behind SmolLM2's tokenizer.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.compression.recall import recall
from hotzone.models.hub import locate
from hotzone.models.tokenizer import load_tokenizer
from hotzone.server.chat.service import Chat
from hotzone.server.chat.turn import ChatRequest, Turn
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Sampling
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings
from hotzone.server.gpu_check.oracle import save_random_model
from hotzone.server.measure.sessions import Session, read_sessions


def prepared(chat: Chat, session: Session, end: int, mode: Mode) -> tuple[Turn, float]:
    body = json.loads(json.dumps([session.messages[:end], session.tools]))  # new strings, as a request brings
    started = time.perf_counter()
    turn = chat.prepare(ChatRequest(read_conversation(*body), Sampling(max_tokens=0), mode=mode))
    return turn, time.perf_counter() - started


async def savings(chat: Chat, sessions: list[Session], mode: Mode, cold_every: int | None) -> None:
    before = after = kept = facts = 0
    times = []
    for session in sessions:
        chat.clear()
        recorded = session.conversation.messages
        for number, end in enumerate(session.turns(), 1):
            if cold_every and number % cold_every == 0:
                chat.engine.clear_cache()
            turn, seconds = prepared(chat, session, end, mode)
            times += [seconds] * (number > 1)
            async for _ in chat.run(turn):
                pass
            found = recall(recorded[:end], recorded[end], turn.prompt.text)
            kept, facts = kept + found.kept, facts + found.facts
        forms, count = turn.plan.compressed.forms, chat.template.markers.count
        before += sum(count(recorded[index].content) for index in forms)
        after += sum(count(form.text) for form in forms.values())
    print(
        f"{mode}, cold every {cold_every}: {1 - after / before:.1%} of {before:,} tool-output tokens saved, "
        f"recall {kept / facts:.2%} of {facts:,}, {1000 * median(times):.1f} ms a turn at the median"
    )


def long_history(chat: Chat, sessions: list[Session]) -> None:
    joined = Session("", [m for session in sessions for m in session.messages if m["role"] != "system"], [])
    times = []
    for end in joined.turns():
        turn, seconds = prepared(chat, joined, end, Mode.CACHE)
        times.append(seconds)
        if len(turn.prompt.tokens) > 100_000:
            break
    print(f"{1000 * median(times[-11:]):.1f} ms a turn at {len(turn.prompt.tokens):,} tokens and {end} messages")


def large_results(chat: Chat) -> None:
    kinds = {
        "log": lambda n: "".join(f"12:{i % 60:02} worker {i * 7919 % 97} finished job {i} in time\n" for i in range(n)),
        "JSON": lambda n: json.dumps([{"id": i, "name": f"host{i}", "up": True} for i in range(n)]),
    }
    for name, make in kinds.items():
        for rows in (22_000, 220_000):
            messages = [{"role": "user", "content": "Look."}, {"role": "tool", "content": (text := make(rows))}]
            _, seconds = prepared(chat, Session("", messages, []), 2, Mode.CACHE)
            print(f"{name} of {len(text) / 1e6:.1f} MB: {seconds:.1f} s")


with tempfile.TemporaryDirectory() as folder:
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    save_random_model(Path(folder), "llama", vocab_size=49152, max_position_embeddings=65536, **sizes)
    load_tokenizer(locate(DEFAULT_MODEL, weights=False)).save_pretrained(folder)
    with Engine(EngineSettings(folder, kv_cache_memory=2**26)) as engine:
        shared = Chat(engine, Path(sys.argv[1]).read_text())
        recordings = [session for file in sys.argv[2:] for session in read_sessions(Path(file))]
        for run in ((Mode.CACHE, None), (Mode.AUTO, 10), (Mode.TOKEN, None)):
            asyncio.run(savings(shared, recordings, *run))
        engine.context = 10**8  # from here on, prompts are only prepared
        long_history(shared, recordings)
        large_results(shared)
