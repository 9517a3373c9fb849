"""The HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI

from hotzone.server.api import openai_chat, openai_completions, utility
from hotzone.server.api.context import Server
from hotzone.server.api.errors import handle_errors
from hotzone.server.api.metrics import Metrics
from hotzone.server.chat.service import Chat


def create_app(chat: Chat, model_name: str) -> FastAPI:
    # The documentation pages would load scripts from elsewhere. /openapi.json is served.
    app = FastAPI(title="hotzone", version=version("hotzone"), docs_url=None, redoc_url=None)
    app.state.server = Server(chat.engine, chat, Metrics(chat), model_name)
    handle_errors(app)
    for routes in (openai_chat, openai_completions, utility):
        app.include_router(routes.router)
    return app
