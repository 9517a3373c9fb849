"""Reading request bodies: what the dialects share."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import fields, replace
from itertools import islice
from typing import Annotated, Any, Self, get_args

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import Field, ModelWrapValidatorHandler, model_validator

from hotzone.compression.conversation import ConversationError, parse_json
from hotzone.compression.openai_format import Wire, unsupported
from hotzone.server.api.dialects.extras import Extras
from hotzone.server.cache.hashing import Scope
from hotzone.server.chat.prompt.abilities import Ending
from hotzone.server.engine.request import RequestError, Sampling

_LONG_BODY = 2**18
"""In characters. Checking a longer one on the event loop could stall other clients' streams."""
_LONGEST_SALT = 4096
_MOST_NAMED = 10
_WITHOUT_EFFECT = frozenset(
    """
    user metadata client_metadata safety_identifier user_profile_id workspace_id request_id billing_policy diagnostics
    store storage_routing service_tier speed priority inference_geo server_timeout_minutes background_options
    prompt_cache_key prompt_cache_options prompt_cache_retention prediction stream_options betas
    access_programs fallbacks fallback_credit_token max_tool_calls image mm_processor_kwargs
    length_penalty spaces_between_special_tokens
    """.split()  # noqa: SIM905
)
"""Fields that cannot change an answer here. docs/fields.md says why."""


class _TextRequest(Request):
    def __init__(self, request: Request, model: type[Wire]) -> None:
        super().__init__(request.scope, request.receive)
        self._model = model

    async def json(self) -> Any:
        try:
            text = (await self.body()).decode("utf-8-sig", "replace")
            return parse_json(text) if len(text) < _LONG_BODY else await asyncio.to_thread(self._validated, text)
        except ConversationError as error:  # FastAPI would word anything else for us.
            raise HTTPException(400, str(error)) from error

    def _validated(self, text: str) -> Wire:
        """FastAPI takes a finished model as it is."""
        return self._model.checked(parse_json(text))


class TextRoute(APIRoute):
    """A route whose `body`, if it has one, holds only valid text."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, model = super().get_route_handler(), self.endpoint.__annotations__.get("body", Wire)

        async def handle_as_text(request: Request) -> Response:
            return await handle(_TextRequest(request, model))

        return handle_as_text


def by_type(*models: type[Wire], otherwise: type[Wire]) -> Callable[[Any], str]:
    """Chooses a union's member, by its class's name, from the `type` field. Unknown types go to `otherwise`."""
    names = {str(kind): model.__name__ for model in models for kind in get_args(model.model_fields["type"].annotation)}

    def member(value: Any) -> str:
        if isinstance(value, Wire):
            return type(value).__name__
        return names.get(str(value.get("type")) if isinstance(value, dict) else "", otherwise.__name__)

    return member


class Body(Wire):
    model: str | None = None
    cache_salt: str | None = Field(None, max_length=_LONGEST_SALT)

    def scope(self, owner: str | None) -> Scope:
        return Scope(owner, self.cache_salt)


class EndingFields(Wire):
    """vLLM's fields for how a prompt ends."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def ending(self) -> Ending:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "reply"
        if self.add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
        return "open"


class GenerationBody(Body, Extras):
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
    moderation: Annotated[Any, unsupported("there is no moderation model")] = None
    _unknown: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _note_unknown(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        body = handler(value)
        if isinstance(value, dict):
            known = _WITHOUT_EFFECT.union(cls.model_fields)
            unknown = (name for name, given in value.items() if name not in known and given not in (None, [], {}))
            body._unknown = tuple(islice(unknown, _MOST_NAMED))
        return body

    def ignored(self) -> Iterator[str]:
        """The fields that are passed over although they might have changed the answer."""
        yield from self._unknown

    @property
    def ignored_names(self) -> str:
        """They are safe for a header and for the log."""
        names = islice(dict.fromkeys(self.ignored()), _MOST_NAMED)
        return ", ".join(re.sub(r"(?a)[^\w.\[\]-]", "?", name[:60]) or "?" for name in names)

    def sampling(self, defaults: Sampling, **renamed: Any) -> Sampling:
        stated = {field.name: getattr(self, field.name, None) for field in fields(Sampling)} | renamed
        sampling = replace(defaults, **{name: value for name, value in stated.items() if value is not None})
        limits = [limit for limit in (sampling.max_tokens, defaults.max_tokens) if limit is not None]
        return replace(sampling, max_tokens=min(limits, default=None))


class StreamOptions(Wire):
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
    best_of: int | None = None

    def sampling(self, defaults: Sampling, **renamed: Any) -> Sampling:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported: ask for n choices with logprobs, and pick among them")
        return super().sampling(defaults, stop=[self.stop] if isinstance(self.stop, str) else self.stop, **renamed)

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)
