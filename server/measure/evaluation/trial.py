"""Asks each scene's items once without compression, and once under each fold and mode."""

import asyncio
import json
import secrets
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hotzone.compression.conversation import Message
from hotzone.compression.library import Compressor
from hotzone.compression.modes import Mode
from hotzone.compression.policy import Policy
from hotzone.server.measure.evaluation.items import Item, Scene
from hotzone.server.measure.evaluation.respondents import Answer, Respondent

_REPLY_TOKENS = {"question": 64, "action": 128}
_THINKING_TOKENS = 4096


class Run(NamedTuple):
    """One scene in one form."""

    replies: list[Message]
    prompt_tokens: int
    prefill_seconds: float
    """Both of its first item's prompt, computed from nothing while no other request of ours runs."""


class Outcome(NamedTuple):
    kind: str
    items: list[Item]
    runs: dict[str, Run]
    """By the name of the mode or fold. A fold that leaves the scene as it is has none."""


class _Variant(NamedTuple):
    """How a scene is sent. Two that have the same key give the same prompt, so only one of them is asked."""

    messages: list[dict[str, Any]]
    mode: Mode
    key: str


@dataclass(frozen=True)
class Trial:
    """Folds are applied here and sent with compression off, so that any server can be asked about them.

    Only `token` and `auto` are left to the server, because it has to answer the model's retrievals.
    """

    respondent: Respondent
    policy: Policy
    modes: Collection[Mode]
    folds: Collection[str]
    thinking: bool = False

    async def run(self, scenes: Iterable[tuple[str, Scene]], advance: Callable[[int], None]) -> list[Outcome]:
        outcomes = []
        for kind, scene in scenes:
            outcomes.append(Outcome(kind, scene.items, await self._runs(scene)))
            advance(len(scene.items))
        return outcomes

    def _variants(self, scene: Scene) -> dict[str, _Variant]:
        messages, policy = scene.messages, self.policy

        def folded(mode: Mode, **options: Any) -> _Variant:
            compressor = Compressor(self.respondent.count, policy.kept_tools, **options)
            form = compressor(messages, mode)
            if compressor.failures:  # its results would go out as they are, and so look harmless
                raise ValueError("the compressor failed on a tool result, as the traceback above shows")
            return _Variant(form, Mode.OFF, json.dumps(form))

        own = {"folds": policy.folds, "compressor": policy.compressor}
        off, cache = folded(Mode.OFF), folded(Mode.CACHE, **own)
        variants: dict[str, _Variant] = {Mode.OFF: off}
        for mode in self.modes:
            if mode.elides:
                # While nothing can be elided, the two modes give the same prompt.
                key = "with retrieval" if folded(Mode.TOKEN, **own) == cache else mode
                variants[mode] = _Variant(messages, mode, key)
            elif mode is Mode.CACHE:
                variants[mode] = cache
        alone = {name: folded(Mode.CACHE, folds=[name]) for name in self.folds}
        return variants | {name: variant for name, variant in alone.items() if variant != off}

    async def _runs(self, scene: Scene) -> dict[str, Run]:
        variants = self._variants(scene)
        bodies: dict[str, list[dict[str, Any]]] = {}
        firsts: dict[str, Answer] = {}
        for key, variant in {variant.key: variant for variant in variants.values()}.items():
            salt = secrets.token_hex(8)  # no form may reuse another's states, or its prefill would look cheaper
            own = [self._body(scene, variant, item) | {"cache_salt": salt} for item in scene.items]
            first = await self.respondent.answer(own[0] | {"max_tokens": 1})
            if first.from_hotzone or not variant.mode.elides:  # another server would ignore the mode
                bodies[key], firsts[key] = own, first

        async def run(key: str) -> Run:
            answers = await asyncio.gather(*map(self.respondent.answer, bodies[key]))
            return Run([answer.reply for answer in answers], firsts[key].prompt_tokens, firsts[key].prefill_seconds)

        runs = dict(zip(bodies, await asyncio.gather(*map(run, bodies)), strict=True))
        return {name: runs[variant.key] for name, variant in variants.items() if variant.key in runs}

    def _body(self, scene: Scene, variant: _Variant, item: Item) -> dict[str, Any]:
        return {
            "messages": [*variant.messages, {"role": "user", "content": item.request}],
            "tools": scene.tools,
            # Left to themselves, small models meet most questions by running the command again.
            "tool_choice": "none" if item.form == "question" else "auto",
            "temperature": 0,
            "max_tokens": _REPLY_TOKENS[item.form] + _THINKING_TOKENS * self.thinking,
            "chat_template_kwargs": {"enable_thinking": self.thinking},
            "compression": variant.mode,
        }
