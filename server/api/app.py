"""The HTTP application."""

import gc
import socket
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI

from hotzone.server.api import anthropic_messages, openai_chat, openai_completions, openai_responses, utility
from hotzone.server.api.context import Server
from hotzone.server.api.errors import handle_errors
from hotzone.server.api.metrics import Metrics
from hotzone.server.chat.service import Chat


def create_app(chat: Chat, model_name: str) -> FastAPI:
    # The documentation pages would load scripts from elsewhere. /openapi.json is served.
    app = FastAPI(title="hotzone", version=version("hotzone"), docs_url=None, redoc_url=None)
    app.state.server = Server(chat.engine, chat, Metrics(chat), model_name)
    handle_errors(app)
    for routes in (openai_chat, openai_completions, openai_responses, anthropic_messages, utility):
        app.include_router(routes.router)
    return app


def run(app: FastAPI, listener: socket.socket) -> None:
    gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=75)).run([listener])
