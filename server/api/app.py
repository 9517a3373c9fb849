"""The HTTP application."""

import gc
import signal
import socket
import sys
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI

from hotzone.server.api.access import Access, AccessMiddleware
from hotzone.server.api.context import Server
from hotzone.server.api.dialects import anthropic_messages, openai_chat, openai_completions, openai_responses
from hotzone.server.api.errors import handle_errors
from hotzone.server.api.metrics import Metrics
from hotzone.server.api.routes import dashboard, utility
from hotzone.server.chat.service import Chat
from hotzone.server.dashboard.overview import Dashboard

DRAIN_SECONDS = 30


def create_app(chat: Chat, model_name: str, access: Access | None = None) -> FastAPI:
    # The documentation pages would load scripts from elsewhere. /openapi.json is served.
    app = FastAPI(title="hotzone", version=version("hotzone"), docs_url=None, redoc_url=None)
    app.state.server = Server(chat.engine, chat, Metrics(chat), Dashboard(chat), model_name)
    handle_errors(app)
    app.add_middleware(AccessMiddleware, access=access or Access())
    for routes in (openai_chat, openai_completions, openai_responses, anthropic_messages, utility, dashboard):
        app.include_router(routes.router)
    return app


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until SIGTERM or SIGINT. Then requests in progress get some time to finish."""
    # uvicorn raises the signal again once it has drained, which by default would skip saving the cache.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
    uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=DRAIN_SECONDS)
    ).run([listener])
