"""What every route works with."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from fastapi import Depends, Request

from hotzone.server.api.metrics import Metrics, Trace
from hotzone.server.chat.service import Chat
from hotzone.server.dashboard.overview import Dashboard
from hotzone.server.engine.engine import Engine


@dataclass(frozen=True)
class Server:
    engine: Engine
    chat: Chat
    metrics: Metrics
    dashboard: Dashboard
    model_name: str
    owner: str | None = None
    """Stands for the API key of the request at hand."""
    trace: Trace = field(default_factory=Trace)


async def _server(request: Request) -> Server:
    return replace(request.app.state.server, owner=request.scope["owner"], trace=request.scope["trace"])


ThisServer = Annotated[Server, Depends(_server)]
