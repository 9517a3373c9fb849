"""OpenAI's plain completions. The prompt is the client's to write, control tokens included."""

import time
import uuid
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from fastapi import APIRouter, Response
from pydantic import StrictInt

from hotzone.compression.openai_format import Json
from hotzone.models.tokenizer import encode_raw
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import OpenAIBody, TextRoute
from hotzone.server.api.streaming import ReplyResponse, Writer
from hotzone.server.chat.prompt.limits import TokenLimit
from hotzone.server.engine.request import MAX_CHOICES, Logprob, Output, Request, RequestError

router = APIRouter(route_class=TextRoute)


class CompletionBody(OpenAIBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool | None = None
    suffix: str | None = None
    add_special_tokens: bool = True

    def requests(self, server: Server) -> list[Request]:
        if self.suffix:
            raise RequestError("suffix is not supported")
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = cast(list[str | list[int]], [self.prompt] if single else self.prompt)
        sampling = self.sampling(server.engine.defaults)
        if len(prompts) * sampling.n > MAX_CHOICES:
            raise RequestError(f"the number of prompts times n must be at most {MAX_CHOICES}")
        score_from = 1 if self.echo and self.logprobs is not None else None
        requests = []
        for prompt in prompts:
            tokens = _tokenised(prompt, self.add_special_tokens, server) if isinstance(prompt, str) else prompt
            request = Request(tokens, sampling, self.scope(server.owner), score_from)
            server.engine.check(request)
            requests.append(replace(request, prompt=array("I", tokens)))
        return requests


def _tokenised(prompt: str, add_special_tokens: bool, server: Server) -> Sequence[int]:
    pieces = encode_raw(server.engine.tokenizer, prompt, add_special_tokens=add_special_tokens)
    return TokenLimit(server.engine.context).collect(pieces)


@router.post("/v1/completions")
async def completions(body: CompletionBody, server: ThisServer) -> Response:
    requests = await server.chat.workers.run(lambda: body.requests(server))
    writer = _CompletionWriter(body, requests, server)
    return ReplyResponse(server.engine.stream(*requests), writer, server, stream=body.stream)


@dataclass
class _Choice:
    echo: Sequence[int]
    """The prompt, until it has been echoed."""
    parts: list[Json] = field(default_factory=list)
    characters: int = 0


class _CompletionWriter(Writer[Output]):
    def __init__(self, body: CompletionBody, requests: list[Request], server: Server) -> None:
        super().__init__(body.n or 1)
        self._body = body
        self._token_bytes = server.engine.token_bytes
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": server.model_name,
        }
        self._choices = [_Choice(r.prompt if body.echo else ()) for r in requests for _ in range(r.sampling.n)]

    def feed(self, event: Output) -> Iterator[Json]:
        choice = self._choices[event.choice]
        echo, choice.echo = choice.echo, ()
        logprobs = None
        if self._body.logprobs is not None:
            logprobs = self._logprobs(choice, echo[:1], event.prompt_logprobs + event.logprobs)
        if event.finish:
            self.finishes[event.choice] = event.finish
        text = b"".join(self._token_bytes[token] for token in echo).decode(errors="replace") + event.text
        reason = event.finish and event.finish.reason
        choice.parts.append({"index": event.choice, "text": text, "logprobs": logprobs, "finish_reason": reason})
        yield {**self._head, "choices": choice.parts[-1:]}

    def end(self) -> Iterator[Json]:
        if self._body.streams_usage:
            yield {**self._head, "choices": [], "usage": self.usage.for_openai()}

    def heartbeat(self) -> Json:
        return {**self._head, "choices": []}

    def whole(self) -> Json:
        choices = []
        for choice in self._choices:
            joined = {**choice.parts[-1], "text": "".join(part["text"] for part in choice.parts)}
            if columns := joined["logprobs"]:
                joined["logprobs"] = {
                    name: [x for part in choice.parts for x in part["logprobs"][name]] for name in columns
                }
            choices.append(joined)
        return {**self._head, "choices": choices, "usage": self.usage.for_openai()}

    def _logprobs(self, choice: _Choice, unscored: Sequence[int], scored: list[Logprob]) -> Json:
        """Nothing predicts a prompt's first token, so that one is `unscored`."""
        tokens = [*unscored, *(logprob.token for logprob in scored)]
        offsets = []
        for token in tokens:
            offsets.append(choice.characters)
            choice.characters += sum(byte & 0xC0 != 0x80 for byte in self._token_bytes[token])
        blanks = [None] * len(unscored)
        tops = [{self._name(token): value for token, value in [*x.alternatives, (x.token, x.value)]} for x in scored]
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [*blanks, *(logprob.value for logprob in scored)],
            "top_logprobs": [*blanks, *tops],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """Names are keys here, so parts of a character must not all turn into U+FFFD."""
        spelling = self._token_bytes[token]
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
