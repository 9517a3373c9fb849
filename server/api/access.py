"""Who may use the server: API keys, browsers' origins, and the dashboard's secret."""

import hashlib
import ipaddress
import re
import secrets
import socket
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from hotzone.server.api.errors import Failure
from hotzone.server.api.metrics import IGNORED_HEADER, Trace

_OPEN_HOST = re.compile(r"https?://[^*]+\*[\d.:*]*")
_WITHOUT_PORT = re.compile(r"^http(s)?://(?:[^:]+|\[.*\])$")


def _owner(key: str) -> str:
    """Only this goes further in. Comparing digests also takes the same time however much of a key is right."""
    return hashlib.sha256(b"hotzone key " + key.encode()).hexdigest()


def _fits(origin: str, pattern: str) -> bool:
    # Anyone can have a name that starts like `localhost` or `192.168.1.`, so such a host may only go on in numbers.
    if _OPEN_HOST.fullmatch(pattern) and re.search("[^0-9.:]", origin[pattern.index("*") :]):
        return False
    # The brackets of an IPv6 address are no set of characters.
    return fnmatchcase(origin, pattern.replace("[", "[[]"))


@dataclass(frozen=True)
class Access:
    api_keys: Collection[str] = ()
    host_names: Collection[str] = ()
    """Under which a server with no key may be reached, beside addresses, localhost and the machine's own name."""
    max_requests: int = 256
    dashboard_secret: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    """Whoever knows it may read in the dashboard what was sent with no key, or with a salt."""
    origins: Collection[str] = ()
    """Of the web pages that may call the server, beside its own. A `*` stands for any text."""

    def allows(self, origin: str | None) -> bool:
        if origin is None:
            return False
        # A browser leaves the scheme's own port out, and a pattern may spell it.
        spellings = (
            origin.lower(),
            _WITHOUT_PORT.sub(lambda url: url[0] + (":443" if url[1] else ":80"), origin.lower()),
        )
        return any(_fits(spelling, pattern) for spelling in spellings for pattern in self.origins)

    @cached_property
    def owners(self) -> frozenset[str]:
        return frozenset(map(_owner, self.api_keys))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name.lower() for name in ("localhost", socket.gethostname(), *self.host_names))


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access, open_paths: Collection[str]) -> None:
        """`open_paths` need no key."""
        self._app, self._access, self._open_paths = app, access, open_paths
        # Only allowed origins get this far. It answers their preflights, which carry no key, and lets them read errors.
        self._with_cors = CORSMiddleware(
            self._admit,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            allow_private_network=True,
            expose_headers=["Retry-After", IGNORED_HEADER],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scope["trace"] = Trace(session=headers.get("x-session-id"))
        serve = self._with_cors if self._access.allows(headers.get("origin")) else self._admit
        return await serve(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        offered = (headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2].strip())
        scope["owner"] = next((owner for owner in map(_owner, offered) if owner in self._access.owners), None)
        if failure := self._refusal(scope, headers):
            challenge = {"WWW-Authenticate": "Bearer"} if failure.status == 401 else None
            return await failure.response(scope["path"], challenge)(scope, receive, send)
        # The client's address would prove nothing: behind a relay, every client has the relay's.
        shown = headers.get("x-dashboard-secret", "").encode()
        scope["knows_secret"] = secrets.compare_digest(shown, self._access.dashboard_secret.encode())
        return await self._app(scope, receive, send)

    def _refusal(self, scope: Scope, headers: Headers) -> Failure | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        foreign_page = (
            headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-mode") != "navigate"
        )
        foreign_origin = origin is not None and origin.lower().partition("://")[2] != host
        if (foreign_page or foreign_origin) and not self._access.allows(origin):
            remedy = f": start the server with --allowed-origins {origin[:200]}" if origin else ""
            return Failure(403, f"requests from web pages of other origins are refused{remedy}")
        # A page can point its own name at this machine. It cannot know a key, so with keys any name will do.
        if not self._access.api_keys and not self._is_ours(host):
            return Failure(
                403, "this host name is not known: start the server with --allowed-host NAME, or with --api-key"
            )
        if self._access.api_keys and scope["owner"] is None and scope["path"] not in self._open_paths:
            return Failure(401, "a valid API key is needed, as a bearer token or in x-api-key", "invalid_api_key")
        return None

    def _is_ours(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return not name or name in self._access.names
        return True
