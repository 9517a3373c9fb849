"""OpenAI's plain completions. The prompt is the client's to write, control tokens included."""

import time
import uuid
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import cast

from fastapi import APIRouter, Response
from pydantic import StrictInt

from hotzone.compression.openai_format import Json
from hotzone.models.tokenizer import encode_raw
from hotzone.server.api.context import Server, ThisServer
from hotzone.server.api.dialects.bodies import OpenAIBody, TextRoute
from hotzone.server.api.dialects.chat_body import OutputFormat, openai_constraints
from hotzone.server.api.streaming import ReplyResponse, Writer
from hotzone.server.chat.prompt.limits import TokenLimit
from hotzone.server.chat.reply.grammar import Grammars
from hotzone.server.chat.reply.parsing import Syntax
from hotzone.server.engine.request import MAX_CHOICES, Grammar, Logprob, Output, Request, RequestError

router = APIRouter(route_class=TextRoute)

_FILL_IN_SPELLINGS = ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
_FILL_IN_PARTS = ("prefix", "suffix", "middle")
_FILL_IN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


class CompletionBody(OpenAIBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool | None = None
    suffix: str | None = None
    add_special_tokens: bool = True
    response_format: OutputFormat | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], [self.prompt] if single else self.prompt)

    def requests(self, server: Server) -> list[Request]:
        prompts, sampling, grammar = self.prompts, self.sampling(server.engine.defaults), self._grammar(server)
        if self.suffix and self.echo:
            raise RequestError("suffix is not supported together with echo")
        ends = [*(_fill_in_tokens(server)[1] if self.suffix else ()), *(grammar.end_tokens if grammar else ())]
        sampling = replace(sampling, stop_token_ids=[*sampling.stop_token_ids, *ends])
        if len(prompts) * sampling.n > MAX_CHOICES:
            raise RequestError(f"the number of prompts times n must be at most {MAX_CHOICES}")
        score_from = 1 if self.echo and self.logprobs is not None else None
        requests = []
        for prompt in prompts:
            tokens = self._tokens(prompt, server)
            request = Request(tokens, sampling, self.scope(server.owner), score_from=score_from, grammar=grammar)
            server.engine.check(request)
            requests.append(replace(request, prompt=array("I", tokens)))
        return requests

    def _tokens(self, prompt: str | list[int], server: Server) -> Sequence[int]:
        tokenizer, limit = server.engine.tokenizer, TokenLimit(server.engine.context)
        if not isinstance(prompt, str):
            server.engine.check_tokens("prompt", prompt)
        if not self.suffix:
            if not isinstance(prompt, str):
                return prompt
            return limit.collect(encode_raw(tokenizer, prompt, add_special_tokens=self.add_special_tokens))
        # Both sides are the text of a file, so here nothing that they spell becomes a control token.
        (prefix, suffix, middle), pieces = _fill_in_tokens(server)[0], server.chat.template.control_tokens.pieces
        leading = next(encode_raw(tokenizer, "", add_special_tokens=self.add_special_tokens))
        before = pieces(prompt) if isinstance(prompt, str) else [prompt]
        return limit.collect(chain([leading, [prefix]], before, [[suffix]], pieces(self.suffix), [[middle]]))

    def _grammar(self, server: Server) -> Grammar | None:
        shape = self.shaped(openai_constraints(None, None, self.response_format))
        if not shape.shapes_answer:
            return None
        control_tokens = server.chat.template.control_tokens
        plain = Syntax(control_tokens.ids, None, False, None, {})
        grammars = Grammars(control_tokens, server.engine.token_bytes, server.engine.info.end_tokens)
        return grammars.for_reply(plain, shape, may_think=False)


def _fill_in_tokens(server: Server) -> tuple[list[int], list[int]]:
    """The tokens that go before the prefix, the suffix and the middle; and those that end a middle."""
    ids = server.chat.template.control_tokens.ids
    for spelling in _FILL_IN_SPELLINGS:
        markers = [spelling.format(part) for part in _FILL_IN_PARTS]
        if all(marker in ids for marker in markers):
            ends = (*markers, spelling.format("pad"), *_FILL_IN_ENDS)
            return [ids[marker] for marker in markers], [ids[end] for end in ends if end in ids]
    raise RequestError("suffix is not supported by this model, which has no tokens for filling in the middle")


@router.post("/v1/completions")
async def completions(body: CompletionBody, server: ThisServer) -> Response:
    requests = await server.chat.workers.run(lambda: body.requests(server))
    server.trace.ignored = body.ignored_names
    writer = _CompletionWriter(body, requests, server)
    return ReplyResponse(server.engine.stream(*requests), writer, server, stream=body.stream)


@dataclass
class _Choice:
    echo: Sequence[int]
    """The prompt, until it has been echoed."""
    text: str | None
    """The prompt as it was sent, if that was text. Its tokens may spell more, such as a BOS token."""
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
        self._choices = [
            _Choice(request.prompt if body.echo else (), prompt if isinstance(prompt, str) else None)
            for request, prompt in zip(requests, body.prompts, strict=True)
            for _ in range(request.sampling.n)
        ]

    def feed(self, event: Output) -> Iterator[Json]:
        choice = self._choices[event.choice]
        echo, choice.echo = choice.echo, ()
        echoed = b"".join(self._token_bytes[token] for token in echo).decode(errors="replace")
        if echo and choice.text is not None:
            # What the tokenizer put in front takes no room in the text, so the offsets start below zero.
            choice.characters, echoed = -max(0, echoed.find(choice.text)), choice.text
        logprobs = None
        if self._body.logprobs is not None:
            logprobs = self._logprobs(choice, echo[:1], event.prompt_logprobs + event.logprobs)
        if event.finish:
            self.finishes[event.choice] = event.finish
        text = echoed + event.text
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
            offsets.append(max(0, choice.characters))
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
