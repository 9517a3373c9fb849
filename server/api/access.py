"""Who may use the server, and for how much: keys, browsers' origins, the size of a body, and requests at once."""

import hashlib
import ipaddress
import socket
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotzone.server.api.errors import Failure
from hotzone.server.api.routes.dashboard import PAGE

MAX_BODY_BYTES = 64 * 2**20
_OPEN_PATHS = frozenset({"/health", *PAGE})


def _owner(key: str) -> str:
    """Only this goes further in. Comparing digests also takes the same time however much of a key is right."""
    return hashlib.sha256(b"hotzone key " + key.encode()).hexdigest()


@dataclass(frozen=True)
class Access:
    api_keys: Collection[str] = ()
    host_names: Collection[str] = ()
    """Under which a server with no key may be reached, beside addresses, localhost and the machine's own name."""
    max_requests: int = 256

    @cached_property
    def owners(self) -> frozenset[str]:
        return frozenset(map(_owner, self.api_keys))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name.lower() for name in ("localhost", socket.gethostname(), *self.host_names))


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._in_progress = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        offered = (headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2].strip())
        scope["owner"] = next((owner for owner in map(_owner, offered) if owner in self._access.owners), None)
        if failure := self._refusal(scope, headers):
            extra = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(failure.status)
            return await failure.response(scope["path"], extra)(scope, receive, send)
        counted = scope["method"] == "POST"
        self._in_progress += counted
        try:
            return await self._app(scope, _bounded(receive), send)
        finally:
            self._in_progress -= counted

    def _refusal(self, scope: Scope, headers: Headers) -> Failure | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        foreign_page = (
            headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-mode") != "navigate"
        )
        if foreign_page or (origin is not None and origin.lower().partition("://")[2] != host):
            return Failure(403, "requests from web pages of other origins are refused")
        # A page can point its own name at this machine. It cannot know a key, so with keys any name will do.
        if not self._access.api_keys and not self._is_ours(host):
            return Failure(
                403, "this host name is not known: start the server with --allowed-host NAME, or with --api-key"
            )
        if self._access.api_keys and scope["owner"] is None and scope["path"] not in _OPEN_PATHS:
            return Failure(401, "a valid API key is needed, as a bearer token or in x-api-key", "invalid_api_key")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return Failure.of(_too_large())
        if scope["method"] == "POST" and self._in_progress >= self._access.max_requests:
            return Failure(429, f"{self._in_progress} requests are already in progress", "rate_limit_exceeded")
        return None

    def _is_ours(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return not name or name in self._access.names
        return True


def _too_large() -> HTTPException:
    return HTTPException(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")


def _bounded(receive: Receive) -> Receive:
    """A body that is sent in chunks states no length."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
            raise _too_large()
        return message

    return counting
