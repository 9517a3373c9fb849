"""Routes that generate nothing: models, the tokenizer, health, metrics and the cache."""

import time
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from hotzone.compression.openai_format import read_conversation
from hotzone.server.api.cache_state import cache_state
from hotzone.server.api.context import ThisServer
from hotzone.server.api.dialects.bodies import Body, TextRoute
from hotzone.server.api.streaming import Json
from hotzone.server.chat.prompt.template import Ending
from hotzone.server.engine.request import RequestError

router = APIRouter(route_class=TextRoute)
_STARTED = int(time.time())


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: list[int]


@router.get("/v1/models")
async def models(server: ThisServer) -> Json:
    model = {"id": server.model_name, "object": "model", "created": _STARTED, "owned_by": "hotzone"}
    own = {"max_model_len": server.engine.context, "default_folds": sorted(server.chat.policy.model_folds)}
    return {"object": "list", "data": [model | own]}


@router.post("/tokenize")
def tokenize(body: TokenizeBody, server: ThisServer) -> Json:
    tokenizer, template = server.engine.tokenizer, server.chat.template
    if body.prompt is not None:
        tokens = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens, verbose=False)
    elif body.messages is not None:
        conversation = read_conversation(body.messages, body.tools)
        ending: Ending = "reply" if body.add_generation_prompt else "closed"
        rendered = template.render(conversation, body.chat_template_kwargs or {}, ending)
        tokens = list(template.control_tokens.encode(rendered))
    else:
        raise RequestError("give either prompt or messages")
    names = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": server.engine.context, "tokens": tokens, "token_strs": names}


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
    server.chat.clear(server.owner)
    return cache_state(server.engine, [server.owner])
