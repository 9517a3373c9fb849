"""What a recorded turn can be replayed on: the engine in this process, or another server."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from hotzone.compression.conversation import Message
from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import read_conversation
from hotzone.server.cache.hashing import Scope
from hotzone.server.client import Refused, Remote
from hotzone.server.engine.request import ContextOverflowError, Request, Sampling

if TYPE_CHECKING:
    from hotzone.server.chat.service import Chat
    from hotzone.server.chat.types import Turn


@dataclass(frozen=True)
class Played:
    report: dict[str, Any]
    """The fields of a reply's `hotzone` report that the server could give."""
    prompt: str | None
    reply_tokens: int = 0
    reply_nll: float = 0.0
    """The negative log-likelihood of the recorded reply, in nats."""


class Player(Protocol):
    async def play(self, body: dict[str, Any], mode: Mode, reply: Message | None) -> Played | None:
        """`body` has `messages`, `tools` and `cache_salt`. None if the prompt does not fit the context."""

    def chill(self) -> bool:
        """Empty the KV cache, if it is ours to empty."""


class LocalPlayer:
    def __init__(self, chat: "Chat", *, quality: bool) -> None:
        self._chat, self._quality = chat, quality

    async def play(self, body: dict[str, Any], mode: Mode, reply: Message | None) -> Played | None:
        from hotzone.server.chat.reply.events import Reported
        from hotzone.server.chat.types import ChatRequest

        conversation = read_conversation(body["messages"], body.get("tools"))
        request = ChatRequest(conversation, Sampling(max_tokens=0), Scope(salt=body["cache_salt"]), mode=mode)
        turn = self._chat.prepare(request)
        try:
            (report,) = [event.report async for event in self._chat.run(turn) if isinstance(event, Reported)]
            played = Played(asdict(report), turn.prompt.text)
            return await self._scored(played, turn, reply) if self._quality and reply else played
        except ContextOverflowError:
            return None

    async def _scored(self, played: Played, turn: "Turn", reply: Message) -> Played:
        tokens = self._chat.reply_tokens(turn, reply)
        prompt = turn.prompt.tokens
        request = Request([*prompt, *tokens], Sampling(max_tokens=0), turn.request.scope, score_from=len(prompt))
        (output,) = [output async for output in self._chat.engine.stream(request)]
        return replace(played, reply_tokens=len(tokens), reply_nll=-sum(x.value for x in output.prompt_logprobs))

    def chill(self) -> bool:
        self._chat.engine.clear_cache()
        return True


class RemotePlayer:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._last_prompt = ("", 0)

    async def play(self, body: dict[str, Any], mode: Mode, reply: Message | None) -> Played | None:
        body = body | {"compression": mode, "max_tokens": 1}
        try:
            prompt = (await self._remote.post("/v1/chat/completions/render", body)).get("prompt")
        except Refused:
            prompt = None  # so there is no recall to report
        try:
            timing, last = await self._remote.generate("/v1/chat/completions", body)
        except Refused as refusal:
            if refusal.status == 400 and any(words in str(refusal) for words in ("context", "too long")):
                return None
            raise
        tokens = last["usage"]["prompt_tokens"]
        reused = (last["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        (salt, before), self._last_prompt = self._last_prompt, (body["cache_salt"], tokens)
        from_usage = {
            "prompt_tokens": tokens,
            "hot_tokens": min(before, tokens - 1) if salt == body["cache_salt"] else 0,
            "reused_tokens": reused,
            "computed_tokens": tokens - reused,
            "prefill_ms": 1000 * (timing.first_token - timing.sent),
        }
        return Played(last.get("hotzone") or from_usage, prompt)

    def chill(self) -> bool:
        return False
