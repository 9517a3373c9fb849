"""What every route works with."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from hotzone.server.api.metrics import Metrics
from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine


@dataclass(frozen=True)
class Server:
    engine: Engine
    chat: Chat
    metrics: Metrics
    model_name: str


async def _server(request: Request) -> Server:
    return request.app.state.server


ThisServer = Annotated[Server, Depends(_server)]
