"""The HTTP application."""

import signal
import socket
import sys
from importlib.metadata import version

from fastapi import FastAPI

from hotzone.server.api.access import Access, AccessMiddleware
from hotzone.server.api.connections import HttpServer
from hotzone.server.api.context import Server
from hotzone.server.api.dialects import anthropic_messages, openai_chat, openai_completions, openai_responses
from hotzone.server.api.errors import handle_errors
from hotzone.server.api.limits import LimitsMiddleware
from hotzone.server.api.metrics import Metrics
from hotzone.server.api.routes import dashboard, utility
from hotzone.server.chat.service import Chat
from hotzone.server.dashboard.overview import Dashboard
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import EngineError
from hotzone.server.heap import settle_heap

_SWITCH_SECONDS = 0.001
"""How long a thread that compresses may keep the event loop from the GIL. The loop needs it many times a token."""


def create_app(chat: Chat, model_name: str, access: Access) -> FastAPI:
    # The documentation pages would load scripts from elsewhere. /openapi.json is served.
    app = FastAPI(title="hotzone", version=version("hotzone"), docs_url=None, redoc_url=None)
    app.state.server = Server(chat.engine, chat, Metrics(chat), Dashboard(chat), model_name)
    handle_errors(app)
    app.add_middleware(LimitsMiddleware, max_requests=access.max_requests)
    app.add_middleware(AccessMiddleware, access=access, open_paths={"/health", *dashboard.PAGE})
    for routes in (openai_chat, openai_completions, openai_responses, anthropic_messages, utility, dashboard):
        app.include_router(routes.router)
    return app


def run(app: FastAPI, engine: Engine, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT. Raises EngineError if the engine ends first."""
    # uvicorn raises the signal again once it has drained, which by default would skip saving the cache.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    sys.setswitchinterval(_SWITCH_SECONDS)
    settle_heap()
    HttpServer(app, engine).run([listener])
    if engine.ending.done():
        raise EngineError(engine.ending.result())
