"""Sends a generation to its client, whole or as server-sent events."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import asdict

from fastapi.responses import JSONResponse, Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from hotzone.compression.openai_format import Json
from hotzone.server.api.context import Server
from hotzone.server.api.errors import Failure
from hotzone.server.api.metrics import IGNORED_HEADER
from hotzone.server.api.usage import Usage
from hotzone.server.chat.sessions.report import Report
from hotzone.server.engine.request import EngineError, Finish, RequestError

HEARTBEAT_SECONDS = 10.0


def notices(ignored: str) -> dict[str, str]:
    """The headers that tell a client which of its fields were passed over."""
    return {IGNORED_HEADER: ignored} if ignored else {}


class Writer[E](ABC):
    """A dialect's way of writing one reply. It is fed the same events whether or not it is streamed."""

    named_events = False
    """Whether each frame's `type` is also its event name. Otherwise the stream ends with `[DONE]`."""

    def __init__(self, choices_per_prompt: int = 1) -> None:
        self.finishes: dict[int, Finish] = {}
        self.report: Report | None = None
        self._choices_per_prompt = choices_per_prompt

    @property
    def extension(self) -> Json:
        return {"hotzone": asdict(self.report)} if self.report else {}

    @property
    def usage(self) -> Usage:
        return Usage.of(self.finishes, self._choices_per_prompt)

    def start(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def feed(self, event: E) -> Iterable[Json]: ...

    @abstractmethod
    def end(self) -> Iterable[Json]: ...

    @abstractmethod
    def heartbeat(self) -> Json:
        """A real event that says nothing: clients give up on a silent stream, and ignore comments."""

    @abstractmethod
    def whole(self) -> Json: ...

    def error(self, failure: Failure) -> Json:
        return failure.for_openai()


class ReplyResponse[E](Response):
    """It is cancelled if its client leaves, and that closes `events`."""

    def __init__(
        self, events: AsyncGenerator[E, None], writer: Writer[E], server: Server, *, stream: bool | None
    ) -> None:
        super().__init__()
        self._events, self._writer, self._stream = events, writer, stream
        self._metrics, self._trace = server.metrics, server.trace
        self._notices = notices(server.trace.ignored)
        self._outcome = "cancelled"
        self._has_started = False
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (self._send_stream(scope, send) if self._stream else self._send_whole(scope, receive, send))
        finally:
            usage = self._writer.usage if self._outcome == "completed" else None
            self._metrics.record(
                scope["route"].path, self._outcome, usage=usage, report=self._writer.report, trace=self._trace
            )

    def _opening(self) -> list[Json]:
        """The first frames wait for something to follow them, because by then the cache's hit is known."""
        has_started, self._has_started = self._has_started, True
        return [] if has_started else list(self._writer.start())

    async def _frames(self) -> AsyncGenerator[list[Json], None]:
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    yield [*self._opening(), *self._writer.feed(event)]
        except (EngineError, RequestError):
            self._outcome = "failed"
            raise
        self._outcome = "completed"
        yield list(self._writer.end())

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._frames():
            pass
        await JSONResponse(self._writer.whole(), headers=self._notices)(scope, receive, send)

    async def _send_stream(self, scope: Scope, send: Send) -> None:
        headers = Headers(
            {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"} | self._notices
        ).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        pulse = asyncio.ensure_future(self._keep_alive(send))
        try:
            async with aclosing(self._frames()) as batches:
                async for frames in batches:
                    await self._send_frames(send, frames)
        except (EngineError, RequestError) as error:
            failure = Failure.of(error)
            self._metrics.refused(f"POST {scope['path']}", failure.status, failure.message, self._trace)
            await self._send_frames(send, [*self._opening(), self._writer.error(failure)])
        finally:
            pulse.cancel()
        await send({"type": "http.response.body", "body": b"" if self._writer.named_events else b"data: [DONE]\n\n"})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS / 2)
            if time.monotonic() - self._last_sent > HEARTBEAT_SECONDS / 2:
                await self._send_frames(send, [*self._opening(), self._writer.heartbeat()])

    async def _send_frames(self, send: Send, frames: list[Json]) -> None:
        if not frames:
            return
        self._last_sent = time.monotonic()
        # ASCII only: some clients split lines at U+2028 and the like.
        text = "".join(
            (f"event: {frame['type']}\n" if self._writer.named_events else "")
            + f"data: {json.dumps(frame, separators=(',', ':'))}\n\n"
            for frame in frames
        )
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
