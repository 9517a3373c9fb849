"""How much the server takes on: the size of bodies, and the number of requests. Work ends when its client leaves."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotzone.server.api.errors import Failure

MAX_BODY_BYTES = 64 * 2**20
LARGE_BODY_BYTES = 4 * 2**20
"""What whole bodies have beyond this counts towards one allowance of `MAX_BODY_BYTES`, since parsing multiplies it."""
BODY_BYTES_OF_A_KEY = 512 * 2**20
"""For all of its bodies, whole or still arriving."""
_TOO_MANY_LARGE = Failure(429, "too many large requests are in progress", "rate_limit_exceeded")


class _Refusal(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class LimitsMiddleware:
    """A request counts as in progress only once its body is whole, so stalled uploads keep no one else out."""

    def __init__(self, app: ASGIApp, max_requests: int) -> None:
        self._app, self._max_requests = app, max_requests
        self._in_progress = 0
        self._large_bytes = 0
        self._arrived: Counter[str | None] = Counter()
        """By API key, the bytes of its bodies that are held."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        body = bytearray()
        try:
            self._refuse_if_too_large(int(Headers(scope=scope).get("content-length", 0)))
            self._refuse_if_full()
            if await self._read_into(body, scope["owner"], receive):
                self._refuse_if_full()
                await self._serve(scope, body, receive, send)
        except _Refusal as refusal:
            retry = {"Retry-After": "1"} if refusal.failure.status == 429 else None
            await refusal.failure.response(scope["path"], retry)(scope, receive, send)
        finally:
            self._arrived[scope["owner"]] -= len(body)

    def _refuse_if_too_large(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise _Refusal(Failure(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB"))

    def _refuse_if_full(self) -> None:
        if self._in_progress >= self._max_requests:
            raise _Refusal(Failure(429, f"{self._in_progress} requests are already in progress", "rate_limit_exceeded"))

    async def _read_into(self, body: bytearray, owner: str | None, receive: Receive) -> bool:
        """False if the client leaves. A body that is sent in chunks states no length, so it is measured here too."""
        while (message := await receive())["type"] == "http.request":
            body += (chunk := message.get("body", b""))
            self._arrived[owner] += len(chunk)
            self._refuse_if_too_large(len(body))
            if self._arrived[owner] > BODY_BYTES_OF_A_KEY:
                raise _Refusal(_TOO_MANY_LARGE)
            if not message.get("more_body"):
                return True
        return False

    async def _serve(self, scope: Scope, body: bytearray, receive: Receive, send: Send) -> None:
        large_bytes = max(0, len(body) - LARGE_BODY_BYTES)
        if self._large_bytes + large_bytes > MAX_BODY_BYTES:
            raise _Refusal(_TOO_MANY_LARGE)
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        self._in_progress += 1
        self._large_bytes += large_bytes
        try:
            await _until_disconnect(self._app(scope, unread.get, send), receive)
        finally:
            self._in_progress -= 1
            self._large_bytes -= large_bytes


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
