"""Routes that generate nothing: models, the tokenizer, health, metrics and the cache."""

import time
from array import array
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from hotzone.compression.openai_format import Json, WireConversation, WireMessage, WireTool
from hotzone.models.tokenizer import encode_raw
from hotzone.server.api.cache_state import cache_state
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import Body, EndingFields, TextRoute
from hotzone.server.api.dialects.media import as_text
from hotzone.server.chat.prompt.limits import TokenLimit, refuse_too_large, refuse_too_much_text
from hotzone.server.engine.request import RequestError

router = APIRouter(route_class=TextRoute)
_STARTED = int(time.time())


class TokenizeBody(Body, EndingFields):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[WireMessage] | None = None
    tools: list[WireTool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None

    def tokens(self, server: Server) -> "array[int]":
        template, limit = server.chat.template, TokenLimit(None)
        control_tokens, variables = template.control_tokens, self.chat_template_kwargs or {}
        if self.prompt is not None:
            refuse_too_much_text([self.prompt], control_tokens)
            tokenizer = server.engine.tokenizer
            return limit.collect(encode_raw(tokenizer, self.prompt, add_special_tokens=self.add_special_tokens))
        if self.messages is None:
            raise RequestError("give either prompt or messages")
        conversation = WireConversation.model_construct(messages=self.messages, tools=self.tools).conversation()
        conversation = as_text(conversation)
        refuse_too_large(conversation, variables, control_tokens)
        rendered = template.render(conversation, variables, self.ending())
        return control_tokens.encode(rendered, lambda text, first: limit.collect(control_tokens.pieces(text, first)))


class DetokenizeBody(Body):
    tokens: list[int]


@router.get("/v1/models")
async def models(server: ThisServer) -> Json:
    name = server.model_name
    return {"object": "list", "data": [_model(server)], "has_more": False, "first_id": name, "last_id": name}


@router.get("/v1/models/{name:path}")
async def model(name: str, server: ThisServer) -> Json:
    """Requests may name any model, so every name stands for the one that is served."""
    return _model(server)


def _model(server: Server) -> Json:
    """With the fields that OpenAI's clients read, those that Anthropic's do, and our own."""
    name, started = server.model_name, datetime.fromtimestamp(_STARTED, UTC).isoformat()
    return (
        {"id": name, "object": "model", "created": _STARTED, "owned_by": "hotzone"}
        | {"type": "model", "display_name": name, "created_at": started}
        | {"max_model_len": server.engine.context, "default_folds": sorted(server.chat.policy.model_folds)}
    )


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, server: ThisServer) -> Response:
    def tokenised() -> Response:
        tokens = body.tokens(server).tolist()
        names = None
        if body.return_token_strs:  # Each name is looked up once, so that its repeats share one string.
            distinct = list(set(tokens))
            name_of = dict(zip(distinct, server.engine.tokenizer.convert_ids_to_tokens(distinct), strict=True))
            names = [name_of[token] for token in tokens]
        sizes = {"count": len(tokens), "max_model_len": server.engine.context}
        return JSONResponse(sizes | {"tokens": tokens, "token_strs": names})

    return await server.chat.workers.run(tokenised)


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, server: ThisServer) -> Json:
    server.engine.check_tokens("tokens", body.tokens)
    return {"prompt": server.engine.tokenizer.backend_tokenizer.decode(body.tokens, skip_special_tokens=False)}


@router.get("/health")
async def health(server: ThisServer) -> Json:
    if server.engine.failure:
        raise HTTPException(503, server.engine.failure)
    return {"status": "ok"}


@router.get("/metrics")
def metrics(server: ThisServer) -> Response:
    return Response(generate_latest(server.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/cache")
def cache(server: ThisServer) -> Json:
    return cache_state(server.engine, [server.owner])


@router.delete("/cache")
def clear_cache(server: ThisServer) -> Json:
    try:
        server.chat.clear(server.owner)
    except OSError as error:
        cause = error.strerror or error
        raise HTTPException(500, f"the cache is cleared in memory, but not in the cache directory: {cause}") from error
    return cache_state(server.engine, [server.owner])
