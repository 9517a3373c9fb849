"""The HTTP server itself: time limits for slow clients, and how it ends."""

import asyncio
import logging
import math
import socket
import time
from types import FrameType
from typing import Any, cast

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hotzone.server.api.metrics import Trace
from hotzone.server.engine.engine import Engine

log = logging.getLogger("hotzone")

STALL_SECONDS = 30.0
"""How long a client may send nothing in the middle of a request, or read nothing of a reply."""
SLOWEST_UPLOAD = 16 * 2**10
"""In bytes a second, on average, after the first `STALL_SECONDS`."""
DRAIN_SECONDS = 30.0
"""How long the requests in progress get after SIGTERM."""
_LAST_WORDS_SECONDS = 1.0
_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class TimedProtocol(HttpToolsProtocol):
    """uvicorn times only the pauses between requests. Closing a connection also cancels the work for it."""

    _deadline = 0.0
    _upload_timer: asyncio.TimerHandle | None = None
    _download_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_request()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_request()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._deadline += len(body) / SLOWEST_UPLOAD
        self._deadline = min(self._deadline, self.loop.time() + STALL_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        _cancel(self._upload_timer)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_download(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._download_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._upload_timer)
        _cancel(self._download_timer)

    def _expect_request(self) -> None:
        _cancel(self._upload_timer)
        self._deadline = self.loop.time() + STALL_SECONDS
        self._check_upload()

    def _check_upload(self) -> None:
        if self.loop.time() < self._deadline:
            self._upload_timer = self.loop.call_at(self._deadline, self._check_upload)
            return
        if self.cycle and not self.cycle.response_started:
            self._record_refusal(408, "the client stalled")
            self.transport.write(_TIMED_OUT)
        self.transport.abort()

    def send_400_response(self, msg: str) -> None:
        self._record_refusal(400, "it is not valid HTTP")
        super().send_400_response(msg)

    def _record_refusal(self, status: int, message: str) -> None:
        """These never reach the application, which records all other refusals."""
        cast(FastAPI, self.config.app).state.server.metrics.refused("A request", status, message, Trace())

    def _check_download(self, unsent_before: float) -> None:
        """Writing resumes only when nearly all is sent, which a steady reader of a large reply may take long over."""
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._download_timer = self.loop.call_later(STALL_SECONDS, self._check_download, unsent)
        else:
            self.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()


class HttpServer(uvicorn.Server):
    """It ends at SIGTERM or SIGINT, or when its engine does."""

    def __init__(self, app: FastAPI, engine: Engine) -> None:
        # With no logging config of its own, uvicorn writes dated lines as the rest of the server does.
        config = uvicorn.Config(
            app, http=TimedProtocol, ws="none", log_config=None, log_level="warning", timeout_keep_alive=75
        )
        super().__init__(config)
        self._engine, self._signals = engine, 0
        engine.ending.add_done_callback(lambda _: setattr(self, "should_exit", True))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the requests at once. uvicorn would abandon them, with a traceback for each."""
        self._signals += 1
        if self._signals == 1:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own limit would cancel the requests, with a traceback for each and no word to their clients."""
        deadline = asyncio.create_task(self._end_requests())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    async def _end_requests(self) -> None:
        if not self._engine.failure:
            if self.server_state.tasks:
                log.info("Waiting up to %d seconds for open requests. Ctrl-C again ends them now", DRAIN_SECONDS)
            deadline = time.monotonic() + DRAIN_SECONDS
            while self._signals < 2 and time.monotonic() < deadline:
                await asyncio.sleep(0.1)
            log.warning("Ending %d requests that are still in progress", len(self.server_state.tasks))
            self._engine.refuse_all("the server is shutting down")
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
