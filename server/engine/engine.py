"""The engine as programs use it: it turns calls into commands for a core, and the core's events into results."""

import asyncio
import pickle
import queue
import secrets
import time
from array import array
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Self

import numpy as np
from transformers import PreTrainedTokenizerFast

from hotzone.kernels.spans import BLOCK_SIZE, LayerKind
from hotzone.models.tokenizer import TokenBytes
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.occupancy import Holding
from hotzone.server.engine import messages
from hotzone.server.engine.hosts import CoreHost, CoreThread
from hotzone.server.engine.messages import Command, Event, Ready, Stats
from hotzone.server.engine.request import ContextOverflowError, EngineError, Output, Request, RequestError
from hotzone.server.engine.scheduling.costs import Costs
from hotzone.server.engine.settings import EngineSettings

type _Listener = Callable[[Any], object]
"""Gets what the core sends for one command, or an exception."""


class Engine:
    """Safe to call from any thread or event loop. Leaving a stream of outputs early cancels its request."""

    def __init__(self, settings: EngineSettings | CoreHost) -> None:
        """With plain settings, the core runs on a thread of this process."""
        self.host = settings if isinstance(settings, CoreHost) else CoreThread(settings)
        self.settings = self.host.settings
        self.before_close = ExitStack()
        self.failure: str | None = None
        """Why the engine no longer serves, if it does not."""
        self.ending: Future[str] = Future()
        """Set, with the reason, when the core has stopped or its process has been told to."""
        self._ids = count()
        self._costs: Costs | None = None
        self._listeners: dict[int, _Listener] = {}
        self._ready: Future[Ready] = Future()
        self.host.start(self._receive)

        self.info = info = self._ready.result()
        self.tokenizer: PreTrainedTokenizerFast = pickle.loads(info.pickled_tokenizer)
        self.token_bytes = TokenBytes(self.tokenizer)
        self.context, self.defaults = info.context, info.defaults
        self.resumes_anywhere = info.block_bytes.keys() == {LayerKind.FULL}
        """If not, requests should name their `resume_points`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Requests that are still running fail, and what belongs on disk is written."""
        self.before_close.close()
        self.refuse_all("the engine was closed")
        self.host.commands.put(messages.Stop())
        self.host.join()

    def refuse_all(self, reason: str) -> None:
        """Fail every open request, and all later ones."""
        self.failure = self.failure or reason
        for id in list(self._listeners):
            if listener := self._listeners.pop(id, None):
                listener(EngineError(self.failure))

    def generate(self, request: Request) -> Generator[Output, None, None]:
        """The outputs of all the request's choices, as they come. Raises RequestError or EngineError."""
        inbox: queue.SimpleQueue[Output | Exception] = queue.SimpleQueue()
        id, unfinished = self._submit(request, inbox.put), request.sampling.n
        try:
            while unfinished:
                output = _unwrap(inbox.get())
                unfinished -= output.finish is not None
                yield output
        finally:
            self._leave(id, abort=bool(unfinished))

    async def stream(self, *requests: Request) -> AsyncGenerator[Output, None]:
        """Like `generate`, for asyncio. Several requests run together, and their choices are numbered through."""
        loop, group = asyncio.get_running_loop(), secrets.token_hex(8)
        inbox: asyncio.Queue[tuple[int, Output | Exception]] = asyncio.Queue()

        def deliver(first_choice: int, item: Output | Exception) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(inbox.put_nowait, (first_choice, item))

        ids, unfinished = [], 0
        try:
            for request in requests:
                ids.append(self._submit(replace(request, group=request.group or group), partial(deliver, unfinished)))
                unfinished += request.sampling.n
            while unfinished:
                first_choice, item = await inbox.get()
                output = _unwrap(item)
                unfinished -= output.finish is not None
                yield replace(output, choice=first_choice + output.choice) if first_choice else output
        finally:
            for id in ids:
                self._leave(id, abort=bool(unfinished))

    def check(self, request: Request) -> None:
        """Raises RequestError if the request cannot be served."""
        prompt = request.prompt
        if not len(prompt):
            raise RequestError("the prompt is empty")
        if len(prompt) >= self.context:
            raise ContextOverflowError(len(prompt), self.context - 1)
        self.check_tokens("prompt", prompt)
        self.check_tokens("logit_bias", request.sampling.logit_bias.keys())
        if request.score_from is not None and not 1 <= request.score_from <= len(prompt):
            raise RequestError(f"score_from must be between 1 and {len(prompt)}")

    def check_tokens(self, name: str, tokens: Collection[int]) -> None:
        vocabulary = self.info.vocabulary
        # An array has no negative ids, and numpy reads a long one many times faster than `max` does.
        is_packed = isinstance(tokens, array) and tokens.typecode == "I"
        extremes = (
            [np.max(np.asarray(tokens), initial=0)] if is_packed else [min(tokens, default=0), max(tokens, default=0)]
        )
        for token in extremes:
            if not 0 <= token < vocabulary:
                raise RequestError(f"{name} has the token id {token}, but ids run from 0 to {vocabulary - 1}")

    def cached_tokens(self, tokens: Sequence[int], scope: Scope) -> Future[int]:
        """How many of the leading tokens are in the cache. Asking refreshes nothing."""
        return self._ask(messages.GetCachedTokens, array("I", tokens), scope)

    def state_bytes(self, tokens: int) -> int:
        """The size of the states that stand for a prefix of that length."""
        shares = {LayerKind.FULL: tokens, LayerKind.WINDOW: min(tokens, self.info.window)}
        shares[LayerKind.RECURRENT] = BLOCK_SIZE * bool(tokens)
        return sum(size * shares[kind] // BLOCK_SIZE for kind, size in self.info.block_bytes.items())

    def costs(self) -> Costs | None:
        """None until enough steps have been timed."""
        return self._costs

    def clear_cache(self, api_key: str | None = None) -> None:
        """Raises OSError if any of the key's files cannot be removed."""
        self._ask(messages.Clear, api_key).result()

    def stats(self, api_keys: Sequence[str | None] | None = None) -> Stats:
        """With `api_keys`, the tiers show only what is theirs. Like every question, it is answered between steps."""
        return self._ask(messages.GetStats, api_keys).result()

    def holdings(self, api_key: str | None = None) -> dict[LayerKind, dict[str, Holding]]:
        """The blocks that one key has on the device, by kind of layer and by the label of its requests."""
        return self._ask(messages.GetHoldings, api_key).result()

    def share_cpu(self, wanted: bool) -> None:
        """Ask a model that runs on the CPU to leave one core to this program, or let it have them all again."""
        self.host.commands.put(messages.ShareCpu(wanted))

    def _submit(self, request: Request, listener: _Listener) -> int:
        self.check(request)
        command = messages.Add(next(self._ids), replace(request, prompt=array("I", request.prompt)), time.monotonic())
        self._send(command.id, command, listener)
        return command.id

    def _leave(self, id: int, *, abort: bool) -> None:
        self._listeners.pop(id, None)
        if abort:
            self.host.commands.put(messages.Abort(id))

    def _ask(self, question: Callable[..., Command], *arguments: object) -> Future[Any]:
        id, answer = next(self._ids), Future[Any]()
        answer.set_running_or_notify_cancel()  # The core will answer, so no caller may cancel it.

        def settle(value: object) -> None:
            if isinstance(value, Exception):
                answer.set_exception(value)
            else:
                answer.set_result(value)

        self._send(id, question(id, *arguments), settle)
        return answer

    def _send(self, id: int, command: Command, listener: _Listener) -> None:
        """The listener is in place before `failure` is read, so a core that stops meanwhile cannot miss it."""
        self._listeners[id] = listener
        if self.failure:
            self.refuse_all(self.failure)
        else:
            self.host.commands.put(command)

    def _receive(self, event: Event) -> None:
        match event:
            case messages.StepOutputs(outputs, costs):
                self._costs = costs
                for id, output in outputs:
                    if listener := self._listeners.get(id):
                        listener(output)
            case messages.Answer(id, value):
                if listener := self._listeners.pop(id, None):
                    listener(value)
            case Ready():
                self._ready.set_result(event)
            case messages.Signalled():
                self._end("the engine's process was told to end")
            case messages.Stopped(error) if error and not self._ready.done():
                self._ready.set_exception(error)
            case messages.Stopped(error):
                self.refuse_all(str(error or "the engine was closed"))
                self._end(str(self.failure))

    def _end(self, reason: str) -> None:
        if not self.ending.done():
            self.ending.set_result(reason)


def _unwrap(item: Output | Exception) -> Output:
    if isinstance(item, Exception):
        raise item
    return item
