"""The dashboard's page, and the routes that it reads. Only the page is open to those without a key."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from hotzone.compression.openai_format import Json
from hotzone.server import dashboard
from hotzone.server.api.cache_state import cache_state
from hotzone.server.api.context import ThisServer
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
    return Viewer(request.scope["owner"], request.scope["knows_secret"])


ThisViewer = Annotated[Viewer, Depends(_viewer)]


@router.get("/")
@router.get("/static/{name}")
def page(name: str = "index.html") -> Response:
    if not (file := PAGE.get(f"/static/{name}")):
        raise HTTPException(404)
    return FileResponse(file, headers=_PAGE_HEADERS)


@router.get("/dashboard/overview")
def overview(server: ThisServer, viewer: ThisViewer, after: int = 0) -> Response:
    about = {"model": server.model_name, "context": server.engine.context, "shows_text": bool(viewer.shelves)}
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
        raise HTTPException(
            404, "the text of this turn is no longer kept, or needs the link that the server printed when it started"
        )
    return JSONResponse(content, headers={"Cache-Control": "no-store"})
