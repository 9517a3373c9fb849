"""How much the server takes on: the size of bodies, and the number of requests. Work ends when its client leaves."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotzone.server.api.errors import Failure

MAX_BODY_BYTES = 64 * 2**20
LARGE_BODY_BYTES = 4 * 2**20
"""What bodies have beyond this size counts towards one allowance of `MAX_BODY_BYTES` for all of them."""
ALL_BODIES_BYTES = 512 * 2**20


class _Refusal(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class LimitsMiddleware:
    """A request counts as in progress only once its body is whole, so stalled uploads keep no one else out."""

    def __init__(self, app: ASGIApp, max_requests: int) -> None:
        self._app, self._max_requests = app, max_requests
        self._in_progress = 0
        self._body_sizes: dict[int, int] = {}
        """By request, the bytes that have arrived."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        try:
            self._refuse_if_too_large(int(Headers(scope=scope).get("content-length", 0)))
            self._refuse_if_full()
            if (body := await self._read_body(id(scope), receive)) is not None:
                self._refuse_if_full()
                await self._serve(scope, body, receive, send)
        except _Refusal as refusal:
            retry = {"Retry-After": "1"} if refusal.failure.status == 429 else None
            await refusal.failure.response(scope["path"], retry)(scope, receive, send)
        finally:
            self._body_sizes.pop(id(scope), None)

    def _refuse_if_too_large(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise _Refusal(Failure(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB"))

    def _refuse_if_full(self) -> None:
        if self._in_progress >= self._max_requests:
            raise _Refusal(Failure(429, f"{self._in_progress} requests are already in progress", "rate_limit_exceeded"))

    def _refuse_if_bodies_fill_memory(self, size: int) -> None:
        sizes = self._body_sizes.values()
        large = sum(max(0, one - LARGE_BODY_BYTES) for one in sizes) if size > LARGE_BODY_BYTES else 0
        if large > MAX_BODY_BYTES or sum(sizes) > ALL_BODIES_BYTES:
            raise _Refusal(Failure(429, "too many large requests are in progress", "rate_limit_exceeded"))

    async def _read_body(self, request: int, receive: Receive) -> bytes | None:
        """None if the client leaves. A body that is sent in chunks states no length, so it is measured here too."""
        chunks, size = [], 0
        while (message := await receive())["type"] == "http.request":
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            self._refuse_if_too_large(size)
            self._body_sizes[request] = size
            self._refuse_if_bodies_fill_memory(size)
            if not message.get("more_body"):
                return b"".join(chunks)
        return None

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        self._in_progress += 1
        try:
            await _until_disconnect(self._app(scope, unread.get, send), receive)
        finally:
            self._in_progress -= 1


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    """Once the body has been read, the only message that can still come is the disconnect."""
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((task, watch), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watch.cancel()
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
