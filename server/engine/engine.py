"""The engine as programs use it: a core that steps on a thread of its own."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from hotzone.kernels.spans import BLOCK_SIZE, LayerKind
from hotzone.models.errors import ModelError
from hotzone.server.cache.hashing import Scope
from hotzone.server.engine.core import Counters, EngineCore, log
from hotzone.server.engine.loading import load
from hotzone.server.engine.output.request_state import Listener, RequestState
from hotzone.server.engine.request import EngineError, Output, Request, Sampling
from hotzone.server.engine.scheduling.costs import CostMeter, Costs
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.engine.store import Holding, Occupancy

_WARM_UP = "warm-up"
_CLOSED = "the engine was closed"


@dataclass(frozen=True)
class Stats:
    pools: dict[str, dict[LayerKind, Occupancy]]
    """By tier, then by kind of layer."""
    running: int
    waiting: int
    preemptions: int
    counters: Counters

    @property
    def tiers(self) -> dict[str, Occupancy]:
        return {name: Occupancy.sum(kinds.values()) for name, kinds in self.pools.items()}


class Engine:
    """Safe to call from any thread or event loop. Leaving a stream of outputs early cancels its request."""

    def __init__(self, settings: EngineSettings, loader: Callable[[EngineSettings], EngineCore] = load) -> None:
        self.settings = settings
        self.before_close = ExitStack()
        self._wake = threading.Event()
        self._stopped: str | None = None
        # Loading happens on the engine's thread too: OpenMP keeps a team for each thread that uses it,
        # and wakes its workers more slowly once there are more of them than cores.
        loaded: Future[EngineCore] = Future()
        self._thread = threading.Thread(target=self._run, args=(partial(loader, settings), loaded), daemon=True)
        self._thread.start()
        self.core = core = loaded.result()

        self._model = model = core.runner.model
        self.tokenizer = core.tokenizer
        self.token_bytes = core.token_bytes
        self.defaults = core.defaults
        self.context = core.context
        self.vocabulary = model.config.vocabulary
        self.end_tokens = core.end_tokens
        self.device, self.dtype = model.kernels.device, model.kernels.dtype
        self.block_size = BLOCK_SIZE
        self.pool_block_bytes = {kind: state.size for kind, state in model.states.items()}
        self.block_bytes = next(iter(self.pool_block_bytes.values()))
        """Of the first pool, which in most models is the only one."""
        self.resumes_anywhere = model.states.keys() == {LayerKind.FULL}
        """If not, requests should name their `resume_points`."""
        self.check, self.check_tokens = core.check, core.check_tokens

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Requests still running fail, and what belongs on disk is written."""
        self.before_close.close()
        self._stopped = self._stopped or _CLOSED
        self._wake.set()
        self._thread.join()

    @property
    def failure(self) -> str | None:
        """Why the engine no longer serves, if it does not."""
        return self._stopped

    def generate(self, request: Request) -> Generator[Output, None, None]:
        inbox: queue.SimpleQueue[Output | EngineError] = queue.SimpleQueue()
        generations = self._submit(request, inbox.put)
        try:
            unfinished = len(generations)
            while unfinished:
                output = _unwrap(inbox.get())
                unfinished -= output.finish is not None
                yield output
        finally:
            self.core.cancel(generations)

    async def stream(self, *requests: Request) -> AsyncGenerator[Output, None]:
        """Like `generate`, for asyncio. Several requests run together, and their choices are numbered through."""
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[tuple[int, Output | EngineError]] = asyncio.Queue()

        def deliver(first_choice: int, item: Output | EngineError) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(inbox.put_nowait, (first_choice, item))

        generations: list[RequestState] = []
        try:
            for request in requests:
                generations += self._submit(request, partial(deliver, len(generations)))
            unfinished = len(generations)
            while unfinished:
                first_choice, item = await inbox.get()
                output = _unwrap(item)
                unfinished -= output.finish is not None
                yield replace(output, choice=first_choice + output.choice) if first_choice else output
        finally:
            self.core.cancel(generations)

    def cached_tokens(self, tokens: Sequence[int], scope: Scope) -> int:
        """How many of the leading tokens are in the cache now. Asking refreshes nothing."""
        chain = self.core.cache.chain(tokens, scope)
        with self.core.lock:
            return self.core.cache.resumable(chain, len(chain), below=True)

    def state_bytes(self, tokens: int) -> int:
        """Of the states that stand for a prefix of that length."""
        shares = {LayerKind.FULL: tokens, LayerKind.WINDOW: min(tokens, self._model.config.window)}
        shares[LayerKind.RECURRENT] = BLOCK_SIZE * bool(tokens)
        return sum(size * shares[kind] // BLOCK_SIZE for kind, size in self.pool_block_bytes.items())

    def costs(self) -> Costs | None:
        """None until enough steps have been timed."""
        return self.core.planner.meter.costs

    def clear_cache(self, api_key: str | None = None) -> None:
        self.core.clear(api_key)
        self.core.store.settle()

    def stats(self, api_keys: Sequence[str | None] | None = None) -> Stats:
        """With `api_keys`, the tiers show only what is theirs."""
        core, scheduler = self.core, self.core.scheduler
        with core.lock:
            pools = core.store.occupancy(scheduler.running, api_keys)
            return Stats(
                pools, len(scheduler.running), len(scheduler.waiting), scheduler.preemptions, replace(core.counters)
            )

    def holdings(self, api_key: str | None = None) -> dict[LayerKind, dict[str, Holding]]:
        """The blocks that one key has on the device, by kind and by the label of its requests."""
        with self.core.lock:
            return self.core.store.holdings(self.core.scheduler.running, api_key)

    def _submit(self, request: Request, listener: Listener) -> list[RequestState]:
        with self.core.lock:
            if self._stopped:
                raise EngineError(self._stopped)
            generations = self.core.add(request, listener)
        self._wake.set()
        return generations

    @torch.inference_mode()
    def _run(self, load_core: Callable[[], EngineCore], loaded: Future[EngineCore]) -> None:
        try:
            core = load_core()
            _warm_up(core)
        except (MemoryError, torch.OutOfMemoryError) as error:
            advice = "lower --kv-cache-memory, or choose a smaller or quantised model"
            loaded.set_exception(
                ModelError(f"memory ran out while loading ({str(error).partition('. ')[0]}): {advice}")
            )
            return
        except Exception as error:
            loaded.set_exception(error)
            return
        loaded.set_result(core)
        try:
            while not self._stopped:
                self._wake.wait(0.25 if core.store.ttl else None)
                self._wake.clear()
                core.expire()
                while core.busy and not self._stopped:
                    core.step()
        except Exception as error:
            log.exception("The engine died")
            self._stopped = f"the engine died: {error}"
        with core.lock:
            core.fail([*core.scheduler.running, *core.scheduler.waiting], self._stopped or "")
            if self._stopped == _CLOSED:
                core.store.save()
        if core.disk:
            core.disk.directory.close()


def _unwrap(item: Output | EngineError) -> Output:
    if isinstance(item, EngineError):
        raise item
    return item


def _warm_up(core: EngineCore) -> None:
    """Compile the kernels now, and leave no trace of it."""
    prompt = [0] * min(core.context - 1, 40)
    core.add(Request(prompt, Sampling(max_tokens=2, top_p=0.9, ignore_eos=True), Scope(_WARM_UP)), _unwrap)
    while core.scheduler.busy:
        core.step()
    core.clear(_WARM_UP)
    core.counters, core.planner.meter = Counters(), CostMeter()
