"""Failures, as each dialect words them."""

from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from hotzone.compression.conversation import ConversationError
from hotzone.server.engine.request import ContextOverflowError, EngineError, RequestError


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case ContextOverflowError():
                return cls(400, str(error), "context_length_exceeded")
            case RequestError() | ConversationError():
                return cls(400, str(error))
            case RequestValidationError():
                return cls(400, "; ".join(_describe(problem) for problem in error.errors()[:3]))
            case HTTPException():
                return cls(error.status_code, error.detail)
        return cls(500, str(error))

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}


def _describe(problem: dict[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        return f"the body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}"
    if isinstance(problem.get("input"), bytes):
        return "the body must be sent with Content-Type: application/json"
    return f"{'.'.join(map(str, problem['loc'][1:])) or 'body'}: {problem['msg']}"


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        failure = Failure.of(error)
        return JSONResponse(failure.for_openai(), failure.status, getattr(error, "headers", None))

    for kind in (RequestError, ConversationError, EngineError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond)
