"""Makes a real engine say given tokens. It is for tests and benchmarks, and `hotzone serve` cannot reach it."""

import json
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

import uvicorn
from torch import Tensor

from hotzone.server.api.access import Access
from hotzone.server.api.app import create_app
from hotzone.server.chat.service import Chat
from hotzone.server.engine.core import EngineCore
from hotzone.server.engine.execution.sampler import Draw
from hotzone.server.engine.output.request_state import RequestState


class Steering:
    """The real sampler still runs, and then its choice is overruled. Nothing else in the engine sees the script."""

    def __init__(self, core: EngineCore, script_for: Callable[[Sequence[int]], list[int] | None]) -> None:
        self._core, self._script_for, self._sample = core, script_for, core.sample
        self._scripts: WeakKeyDictionary[RequestState, list[int]] = WeakKeyDictionary()

    def __enter__(self) -> None:
        self._core.sample = self._steer

    def __exit__(self, *_: object) -> None:
        self._core.sample = self._sample

    def _steer(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        tokens = self._sample(logits, draws)
        for row, (generation, number) in enumerate(draws):
            if generation not in self._scripts:
                self._scripts[generation] = self._script_for(generation.request.prompt) or []
            if number < len(script := self._scripts[generation]):
                tokens[row] = token = script[number]
                if generation.mask and not generation.mask[token // 8] >> token % 8 & 1:
                    raise ValueError(f"the grammar forbids token {number} of the script")
        return tokens


@contextmanager
def in_thread(chat: Chat, access: Access | None = None, name: str = "model") -> Iterator[str]:
    """Serves HTTP from this process, and gives the URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(chat, name, access), log_level="warning"))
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
