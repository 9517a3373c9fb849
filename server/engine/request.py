"""What goes into the engine, and what comes out."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hotzone.server.cache.hashing import Scope

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 10_000
MAX_STOP_TOKENS = 10_000


class RequestError(ValueError):
    """A request that cannot be served as it is. The message says why."""


class ContextOverflowError(RequestError):
    def __init__(self, tokens: int, maximum: int, *, exact: bool = True) -> None:
        # Agents look for these words before they compact their history.
        super().__init__(
            f"prompt is too long: {tokens} tokens > {maximum} maximum" + ("" if exact else " (counting stopped there)")
        )
        self.tokens = tokens


class EngineError(RuntimeError):
    """The engine failed while serving a request."""


@dataclass(frozen=True)
class Sampling:
    """How to generate. `Engine.defaults` has the values from the model's generation config."""

    max_tokens: int | None = None
    """Cut down to the room left in the context. None takes all of it."""
    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each token's log-probability, with this many of the likeliest alternatives."""

    def __post_init__(self) -> None:
        ranges = {
            "max_tokens": (0, math.inf),
            "n": (1, MAX_CHOICES),
            "temperature": (0, 100),
            "top_k": (-1, math.inf),
            "top_p": (0, 1),
            "min_p": (0, 1),
            "presence_penalty": (-2, 2),
            "frequency_penalty": (-2, 2),
            "repetition_penalty": (0.01, 100),
            "seed": (-1e100, 1e100),
            "logprobs": (0, MAX_LOGPROBS),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise RequestError(f"{name} must be {allowed}, not {value}")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be between -100 and 100")
        if isinstance(self.stop, str) or len(self.stop) > MAX_STOP_STRINGS:
            raise RequestError(f"stop must be a list of at most {MAX_STOP_STRINGS} strings")
        if any(len(stop) > MAX_STOP_CHARACTERS for stop in self.stop):
            raise RequestError(f"a stop string may have at most {MAX_STOP_CHARACTERS:,} characters")
        if len(self.stop_token_ids) > MAX_STOP_TOKENS:
            raise RequestError(f"stop_token_ids may have at most {MAX_STOP_TOKENS:,} entries")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1 or self.top_p == 0


REPLY_START, CALL_END = "\x02", "\x03"
"""For a trigger's patterns, these stand before the answer's first character and after a part that was matched."""


class Trigger(NamedTuple):
    """Where in a reply's text a grammar takes hold. It lets go as soon as it is matched, until the next such place."""

    pattern: str
    """The grammar starts where this ends. If it cannot take the text that has followed by then, it does not start."""
    asides: tuple[tuple[str, str], ...] = ()
    """Patterns for the start and the end of each kind of passage in which the trigger is off."""
    starts_in_aside: bool = False
    """Whether the reply starts in the first kind."""
    spellings: tuple[tuple[int, bytes], ...] = ()
    """As in the request."""


class Grammar(NamedTuple):
    """What a reply has to match."""

    lark: str
    """In llguidance's dialect of Lark."""
    end_tokens: frozenset[int]
    """Any of these may follow once the grammar is complete."""
    trigger: Trigger | None = None
    """With one, the grammar is for parts of the reply, and any token that has a spelling is text to it."""


class ThoughtBudget(NamedTuple):
    """How many tokens a reply may spend on reasoning."""

    tokens: int
    opening: bytes
    """The marker that opens a thought, as it is spelt in the reply's text."""
    closing: bytes
    closing_tokens: tuple[int, ...]
    starts_in_thought: bool
    vocabulary: int
    """How many tokens a mask has to cover."""


@dataclass(frozen=True)
class Request:
    """A prompt of token ids, and how to continue it."""

    prompt: Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    scope: Scope = field(default_factory=Scope)
    score_from: int | None = None
    """Report the log-probabilities of the prompt's own tokens, from this index (at least 1) on."""
    grammar: Grammar | None = None
    spellings: Mapping[int, bytes] = field(default_factory=dict)
    """What to write in the text for these tokens. Other special tokens are left out of it."""
    lifetimes: Mapping[int, int] = field(default_factory=dict)
    """By seconds: how many of the leading tokens are last in line for eviction for that long."""
    resume_points: Collection[int] = ()
    """Lengths of the prompt's prefixes that later requests are likely to go on from, besides the whole."""
    label: str = ""
    """The name under which `Engine.holdings` counts its blocks."""
    group: str = ""
    """Requests with the same name here have one request's share of the device between them."""
    thought_budget: ThoughtBudget | None = None


class Logprob(NamedTuple):
    """The model's own log-probabilities, before any bias, penalty or temperature."""

    token: int
    value: float
    alternatives: list[tuple[int, float]]


type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Finish:
    """How a choice ended, with the engine's own counts for it."""

    reason: FinishReason
    stop_string: str | None
    prompt_tokens: int
    reused_tokens: int
    generated_tokens: int
    prefill_seconds: float
    """Device time of the steps that held the prompt, shared out by tokens."""
    first_token_seconds: float
    total_seconds: float


@dataclass(frozen=True)
class Output:
    """What one step added to one of a request's `n` choices."""

    choice: int
    tokens: list[int]
    text: str
    """Whole characters only, and never part of a stop string."""
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    """All of them, in a choice's first output."""
    finish: Finish | None
    first_counts: Finish | None = None
    """In a choice's first output, the counts as they stood then. They serve a caller that ends the choice itself."""

    @classmethod
    def joined(cls, outputs: Sequence["Output"]) -> "Output":
        tokens, logprobs = [t for one in outputs for t in one.tokens], [x for one in outputs for x in one.logprobs]
        text = "".join(one.text for one in outputs)
        first = outputs[0]
        return cls(first.choice, tokens, text, logprobs, first.prompt_logprobs, outputs[-1].finish, first.first_counts)
