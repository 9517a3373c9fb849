"""One choice of a turn: generate, parse, answer the model's retrievals, and go on."""

import secrets
import time
from array import array
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile

from hotzone.compression.conversation import Message, ToolCall
from hotzone.server.chat.prompt import retrieval
from hotzone.server.chat.prompt.builder import Prompt
from hotzone.server.chat.prompt.echoes import text_digest
from hotzone.server.chat.prompt.retrieval import MAX_EXCHANGES, RETRIEVE
from hotzone.server.chat.prompt.template import ChatTemplate
from hotzone.server.chat.prompt.tools import functions_of
from hotzone.server.chat.reply.budget import thought_budget
from hotzone.server.chat.reply.events import Arguments, CallStarted, Content, Ended, Event, Scored, Text
from hotzone.server.chat.reply.grammar import Grammars
from hotzone.server.chat.reply.parsing import Halt, ReplyParser, Syntax, message_of
from hotzone.server.chat.reply.tool_formats.source import TOKEN_SIGN
from hotzone.server.chat.sessions.outline import Generated
from hotzone.server.chat.types import Turn
from hotzone.server.chat.workers import Workers
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.request import Finish, Grammar, Output, Request, RequestError


class RequestBuilder:
    """Makes the engine's request for a prompt, with the end tokens and the grammar that its reply needs."""

    def __init__(self, engine: Engine, template: ChatTemplate) -> None:
        self.engine, self.template = engine, template
        ids, form = template.control_tokens.ids, template.adapter.call_format
        closing = template.control_tokens.pattern.match(template.adapter.after_reply.lstrip())
        self.end_tokens = engine.info.end_tokens | {
            ids[name] for name in (closing and closing[0], form.end_of_turn) if name in ids
        }
        self._grammars = Grammars(template.control_tokens, engine.token_bytes, self.end_tokens)

    def request(self, turn: Turn, prompt: Prompt, *, may_retrieve: bool = True) -> tuple[Request, Syntax]:
        """Raises RequestError if the constraints cannot be met."""
        constraints, sampling, ids = turn.request.constraints, turn.request.sampling, self.template.control_tokens.ids
        functions = functions_of(turn.builder.tools)
        if unknown := set(constraints.only or ()) - functions.keys():
            raise RequestError(f"tool_choice names {min(unknown)!r}, which is not among the tools")
        may_retrieve &= constraints.allow_retrieval
        callable_ = [
            function
            for name, function in functions.items()
            if constraints.calls != "none"
            and name in (constraints.only or [name])
            and (may_retrieve or name != RETRIEVE)
        ]
        if constraints.calls == "required" and not callable_:
            raise RequestError("tool_choice requires a call, but there are no tools")

        form, thinking = self.template.adapter.call_format, self.template.thinking
        ending = prompt.rendered[-40:].rstrip()
        in_thought = bool(thinking and ending.endswith(thinking.opening + thinking.label))
        may_think = in_thought or not (
            turn.request.ending == "open" or (thinking and ending.endswith(thinking.closing))
        )
        allowed = {function.name: function for function in callable_}
        syntax = Syntax(
            ids,
            thinking,
            in_thought,
            form if functions else None,
            allowed,
            constraints.several_calls,
            constraints.shapes_answer,
        )
        visible = [*(thinking[:2] if thinking else ()), *((form.opening, *form.markers) if functions else ())]
        spellings = {ids[marker]: (TOKEN_SIGN + marker).encode() for marker in visible if marker in ids}

        is_whole_reply = (
            constraints.shapes_answer
            or constraints.calls == "required"
            or len(callable_) < len(functions)
            or any(function.strict for function in callable_)
            or bool(functions and form.is_list and not constraints.several_calls)
        )
        grammar: Grammar | None
        if is_whole_reply:
            grammar = self._grammars.for_reply(syntax, constraints, may_think=may_think)
        else:
            grammar = self._grammars.for_calls(syntax, form, spellings) if functions else None
        marked = turn.request.lifetimes.items()
        lifetimes = {
            seconds: turn.builder.tokens_through(turn.plan.compressed.conversation, count) for seconds, count in marked
        }
        stops = [*sampling.stop_token_ids, *(() if sampling.ignore_eos and not is_whole_reply else self.end_tokens)]
        request = Request(
            prompt.tokens,
            replace(sampling, n=1, stop=(), stop_token_ids=stops),
            turn.request.scope,
            grammar=grammar,
            spellings=spellings,
            lifetimes=lifetimes,
            resume_points=turn.resume_points,
            label=turn.conversation_id,
            group=secrets.token_hex(8),
            thought_budget=thought_budget(
                constraints.thinking_tokens, syntax, self.template.control_tokens, self.engine.info.vocabulary
            ),
        )
        self.engine.check(request)
        return request, syntax


class Reply:
    """It takes several rounds of the model if the server answers calls to its retrieval tool within it."""

    def __init__(
        self, turn: Turn, choice: int, *, first: tuple[Request, Syntax], requests: RequestBuilder, workers: Workers
    ) -> None:
        self._workers = workers
        self._requests, self._turn, self._choice, self._first = requests, turn, choice, first
        self.rounds: list[Generated] = []
        self.finishes: list[Finish] = []
        self._shown: list[Content] = []

    @property
    def message(self) -> Message:
        """As the client saw it."""
        return message_of(self._shown)

    async def events(self, on_first_token: Callable[[], object]) -> AsyncGenerator[Event, None]:
        prompt, (request, syntax) = self._turn.prompt, self._first
        while True:
            async with aclosing(self._round(prompt, request, syntax)) as events:
                async for event in events:
                    on_first_token()
                    if event:
                        yield event
            calls, finish = self.rounds[-1].message.tool_calls, self.finishes[-1]
            retrievals = [call for call in calls if self._is_hidden(call.name)]
            if not retrievals:
                break
            await self._workers.run(partial(self._answer, retrievals))
            if len(retrievals) < len(calls) or finish.reason == "length":
                break
            try:
                prompt, (request, syntax) = await self._workers.run(self._next_round)
            except RequestError:  # no room is left to go on in
                self.finishes[-1] = replace(finish, reason="length")
                break
        yield Ended(self._choice, self.finishes[-1])

    def _is_hidden(self, tool: str) -> bool:
        return self._turn.retrieves and tool == RETRIEVE

    async def _round(self, prompt: Prompt, request: Request, syntax: Syntax) -> AsyncGenerator[Event | None, None]:
        """It yields at least once for each of the engine's outputs."""
        sampling = request.sampling
        spent = sum(finish.generated_tokens for finish in self.finishes)
        seed = None if sampling.seed is None else sampling.seed + self._choice * 2**64
        limit = None if sampling.max_tokens is None else sampling.max_tokens - spent
        request = replace(request, sampling=replace(sampling, seed=seed, max_tokens=limit), group=self._first[0].group)

        parser = ReplyParser(syntax, self._choice, self._turn.request.sampling.stop)
        parsed: list[Content] = []
        outputs: list[Output] = []
        first_at, hiding, needs_break = 0.0, False, any(isinstance(event, Text) for event in self._shown)
        async with aclosing(self._requests.engine.stream(request)) as stream:
            async for output in stream:
                first_at = first_at if outputs else time.monotonic()
                outputs.append(output)
                is_cut = bool(output.finish and output.finish.reason == "length")
                events = parser.feed(output.text, last=bool(output.finish), cut=is_cut)
                if parser.halt:
                    outputs = self._until_halt(request, outputs, parser.halt, seconds=time.monotonic() - first_at)
                yield Scored(self._choice, outputs[-1].logprobs) if outputs[-1].logprobs else None
                for event in events:
                    parsed.append(event)
                    hiding = self._is_hidden(event.name) if isinstance(event, CallStarted) else hiding
                    if hiding and isinstance(event, CallStarted | Arguments):
                        continue
                    if needs_break and isinstance(event, Text):  # between what two rounds say
                        event, needs_break = replace(event, text="\n\n" + event.text), False
                    self._shown.append(event)
                    yield event
                if parser.halt:
                    break
        whole = Output.joined(outputs)
        assert whole.finish
        # Whatever ended a reply in mid-call, no client should take it for a call to run.
        self.finishes.append(replace(whole.finish, reason="length") if parser.in_call else whole.finish)
        if parser.halt:
            delivered, tail = self._split(request, whole.tokens, _text(whole)[: parser.halt.delivered])
        else:
            delivered, tail = whole.tokens[:-1] if whole.finish.reason == "stop" else whole.tokens, ""
        digest, text = text_digest(prompt.rendered), self._requests.engine.token_bytes.spell(delivered) + tail
        self.rounds.append(
            Generated(message_of(parsed), len(prompt.rendered), digest, array("I", delivered), tail, text)
        )

    def _until_halt(self, request: Request, outputs: list[Output], halt: Halt, *, seconds: float) -> list[Output]:
        """The outputs as if the engine had stopped there, however many tokens it sent at once.

        `seconds` have passed since the first.
        """
        whole, last = Output.joined(outputs), outputs[-1]
        tokens, tail = self._split(request, whole.tokens, _text(whole)[: halt.delivered + len(halt.stop_string or "")])
        count = min(len(whole.tokens), len(tokens) + bool(tail))
        assert whole.first_counts
        elapsed = whole.first_counts.total_seconds + seconds
        finish = replace(
            whole.first_counts,
            reason="stop",
            stop_string=halt.stop_string,
            generated_tokens=count,
            total_seconds=elapsed,
        )
        logprobs = last.logprobs[: max(0, count - len(whole.tokens) + len(last.tokens))]
        return [*outputs[:-1], replace(last, logprobs=logprobs, finish=finish)]

    def _split(self, request: Request, tokens: list[int], text: str) -> tuple[list[int], str]:
        """The start of a reply's text, as the tokens that lie wholly within it and the characters after those."""
        data, spellings = text.encode(), self._requests.engine.token_bytes
        sizes = (len(spellings[t] if t in request.spellings else spellings.as_text(t)) for t in tokens)
        ends = list(takewhile(len(data).__ge__, accumulate(sizes)))
        while ends and data[ends[-1] : ends[-1] + 1] and data[ends[-1]] & 0xC0 == 0x80:  # in mid-character
            ends.pop()
        # The end token has no text either, and must not be taken along.
        while ends and tokens[len(ends) - 1] in request.sampling.stop_token_ids:
            ends.pop()
        return tokens[: len(ends)], data[ends[-1] if ends else 0 :].decode(errors="ignore")

    def _answer(self, calls: list[ToolCall]) -> None:
        turn, finish, control_tokens = self._turn, self.finishes[-1], self._requests.template.control_tokens
        room = (self._requests.engine.context - finish.prompt_tokens - finish.generated_tokens) // (2 * len(calls))

        def result(call: ToolCall) -> Message:
            text = retrieval.answer(call, turn.plan.compressed, room, control_tokens.count)
            return Message.of("tool", text, tool_call_id=call.id)

        self.rounds[-1] = replace(self.rounds[-1], results=tuple(map(result, calls)))

    def _next_round(self) -> tuple[Prompt, tuple[Request, Syntax]]:
        prompt = self._turn.builder.after(self._turn.plan.compressed.conversation, self.rounds)
        return prompt, self._requests.request(self._turn, prompt, may_retrieve=len(self.rounds) < MAX_EXCHANGES)


def _text(output: Output) -> str:
    return output.text.replace(TOKEN_SIGN, "")
