"""The dashboard's page, and the routes that it reads. Only the page is open to those without a key."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from hotzone.server import dashboard
from hotzone.server.api.cache_state import cache_state
from hotzone.server.api.context import ThisServer
from hotzone.server.api.streaming import Json
from hotzone.server.dashboard.texts import Viewer

router = APIRouter(include_in_schema=False)

_STATIC = Path(dashboard.__file__).with_name("static")
PAGE = {f"/static/{file.name}": file for file in _STATIC.iterdir()} | {"/": _STATIC / "index.html"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def _viewer(request: Request) -> Viewer:
    """A proxy on this machine says who its client is, in a header."""
    is_proxied = any(name in request.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
    is_local = not is_proxied and request.client is not None and ip_address(request.client.host).is_loopback
    return Viewer(request.scope["owner"], is_local)


ThisViewer = Annotated[Viewer, Depends(_viewer)]


@router.get("/")
@router.get("/static/{name}")
def page(name: str = "index.html") -> Response:
    if not (file := PAGE.get(f"/static/{name}")):
        raise HTTPException(404)
    return FileResponse(file, headers=_PAGE_HEADERS)


@router.get("/dashboard/overview")
def overview(server: ThisServer, viewer: ThisViewer, after: int = 0) -> Response:
    about = {"model": server.model_name, "context": server.engine.context}
    cache = cache_state(server.engine, [server.owner])
    return _private(about | {"cache": cache} | server.dashboard.overview(viewer, after))


@router.get("/dashboard/turns/{number}")
def turn(server: ThisServer, viewer: ThisViewer, number: int) -> Response:
    return _private(server.dashboard.texts.turn(viewer, number))


@router.get("/dashboard/turns/{number}/messages/{place}")
def message(server: ThisServer, viewer: ThisViewer, number: int, place: int) -> Response:
    return _private(server.dashboard.texts.message(viewer, number, place))


def _private(content: Json | None) -> Response:
    if content is None:
        raise HTTPException(404, "the text of this turn is no longer kept, or not shown to other machines")
    return JSONResponse(content, headers={"Cache-Control": "no-store"})
