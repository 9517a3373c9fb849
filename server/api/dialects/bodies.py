"""Reading request bodies: what the dialects share."""

from collections.abc import Callable, Coroutine
from dataclasses import fields, replace
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict

from hotzone.compression.conversation import ConversationError, parse_json
from hotzone.server.cache.hashing import Scope
from hotzone.server.engine.request import Sampling


class _TextRequest(Request):
    async def json(self) -> Any:
        try:
            return parse_json((await self.body()).decode("utf-8-sig", "replace"))
        except ConversationError as error:  # FastAPI would word anything else for us
            raise HTTPException(400, str(error)) from error


class TextRoute(APIRoute):
    """A route whose body holds only valid text."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_text(request: Request) -> Response:
            return await handle(_TextRequest(request.scope, request.receive))

        return handle_as_text


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    model: str | None = None
    cache_salt: str | None = None

    def scope(self, owner: str | None) -> Scope:
        return Scope(owner, self.cache_salt)


class GenerationBody(Body):
    """Fields that are named as in `Sampling`. Null takes the model's default."""

    stream: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None

    def sampling(self, defaults: Sampling, **renamed: Any) -> Sampling:
        stated = {field.name: getattr(self, field.name, None) for field in fields(Sampling)} | renamed
        return replace(defaults, **{name: value for name, value in stated.items() if value is not None})


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class OpenAIBody(GenerationBody):
    """What chat and plain completions have in common."""

    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None

    def sampling(self, defaults: Sampling, **renamed: Any) -> Sampling:
        return super().sampling(defaults, stop=[self.stop] if isinstance(self.stop, str) else self.stop, **renamed)

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)
