"""Failures, as each dialect words them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from hotzone.compression.conversation import ConversationError
from hotzone.compression.openai_format import describe
from hotzone.server.chat.prompt.limits import TooLargeError
from hotzone.server.engine.request import ContextOverflowError, EngineError, RequestError

_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case ContextOverflowError() | TooLargeError():
                return cls(400, str(error), "context_length_exceeded")
            case RequestError() | ConversationError():
                return cls(400, str(error))
            case RequestValidationError():
                return cls(400, _describe(error.errors()))
            case HTTPException():
                return cls(error.status_code, error.detail)
        return cls(500, str(error))

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message, "code": self.code}}

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return _FailureResponse(self, path, headers)


class _FailureResponse(JSONResponse):
    """Whichever layer refuses a request answers with this, so that none goes without its log line and its count."""

    def __init__(self, failure: Failure, path: str, headers: Mapping[str, str] | None) -> None:
        body = failure.for_anthropic() if path.startswith("/v1/messages") else failure.for_openai()
        super().__init__(body, failure.status, headers)
        self._failure = failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        metrics, request = scope["app"].state.server.metrics, f"{scope['method']} {scope['path']}"
        metrics.refused(request, self._failure.status, self._failure.message, scope["trace"])
        await super().__call__(scope, receive, send)


def _describe(problems: Sequence[dict[str, Any]]) -> str:
    problem = problems[0]
    if problem["type"] == "json_invalid":
        return f"the body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}"
    if isinstance(problem.get("input"), bytes):
        return "the body must be sent with Content-Type: application/json"
    return describe(problems)


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        return Failure.of(error).response(request.url.path, getattr(error, "headers", None))

    for kind in (RequestError, ConversationError, EngineError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond)
