"""Makes a real engine say given tokens. It is for tests and benchmarks, and `hotzone serve` cannot reach it."""

import json
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from hotzone.server.api.access import Access
from hotzone.server.api.app import create_app
from hotzone.server.api.connections import HttpServer
from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.loading import Loaded, load
from hotzone.server.engine.output.grammar import permits
from hotzone.server.engine.scheduling.plan import Draw
from hotzone.server.engine.settings import EngineSettings


class Steering:
    """The real sampler still runs, and then its choice is overruled. Nothing else in the engine sees the script."""

    def __init__(self, target: Engine | Loaded, script_for: Callable[[Sequence[int]], list[int] | None]) -> None:
        """An engine has to have its core on a thread of this process."""
        self._runner = (target.host.loaded if isinstance(target, Engine) else target).runner
        self._script_for, self._sample = script_for, self._runner.sample
        self._scripts: dict[int, list[int]] = {}

    def __enter__(self) -> None:
        self._runner.sample, self._runner.draws_in_graphs = self._steer, False

    def __exit__(self, *_: object) -> None:
        self._runner.sample, self._runner.draws_in_graphs = self._sample, True

    def _steer(self, drawn: Tensor, logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> None:
        self._sample(drawn, logits, rows, draws)
        for row, draw in zip(rows, draws, strict=True):
            if draw.sequence not in self._scripts:
                self._scripts[draw.sequence] = self._script_for(draw.prompt) or []
            if draw.place < len(script := self._scripts[draw.sequence]):
                drawn[row] = token = script[draw.place]
                if not permits(draw.mask, token):
                    raise ValueError(f"the grammar forbids token {draw.place} of the script")


def load_steered(scripts: list[list[int]], settings: EngineSettings) -> Loaded:
    """A loader for a core whose replies are the scripts, in order."""
    loaded = load(settings)
    loaded.core.warm_up()
    loaded.core.warm_up = lambda: None
    # A very short prompt is only a check that the server is up.
    Steering(loaded, lambda prompt: scripts.pop(0) if len(prompt) > 8 else None).__enter__()
    return loaded


@contextmanager
def in_thread(chat: Chat, access: Access | None = None, name: str = "model") -> Iterator[str]:
    """Serves HTTP from this process, and gives the URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = HttpServer(create_app(chat, name, access or Access()), chat.engine)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def widened(model: Path, folder: Path, positions: int) -> Path:
    """A copy of a model whose config allows more positions. Its answers out there are poor; its timings are right."""
    folder.mkdir(parents=True)
    for file in model.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    config = json.loads((model / "config.json").read_bytes()) | {"max_position_embeddings": positions}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
