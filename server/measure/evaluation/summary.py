"""From the replies to a comparison of each fold and mode with `off`, and to the flags that suit the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hotzone.compression.folds.catalogue import FOLDS
from hotzone.compression.modes import Mode
from hotzone.compression.openai_format import write_message
from hotzone.compression.policy import Policy
from hotzone.server.measure.evaluation.trial import Outcome

_Z = 1.96  # for a 95% interval
_TOLERATED_LOSS = 5.0  # points
_FEWEST_RIGHT = 10  # with fewer right in `off`, a model has next to nothing to lose, and a tie proves nothing


@dataclass(frozen=True)
class Comparison:
    """Of a fold or a mode with `off`, on the same items. Differences are in percentage points."""

    items: int
    right_off: int
    right: int
    lost: int
    """Items that were right in `off` alone."""
    won: int
    difference: float
    interval: tuple[float, float]
    prompt_tokens_off: int
    prompt_tokens: int
    prefill_seconds_off: float
    prefill_seconds: float

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], name: str) -> "Comparison":
        runs = [
            (outcome.items, outcome.runs[Mode.OFF], outcome.runs[name]) for outcome in outcomes if name in outcome.runs
        ]
        pairs = [
            (item.check(before), item.check(after))
            for items, off, run in runs
            for item, before, after in zip(items, off.replies, run.replies, strict=True)
        ]
        lost, won = pairs.count((True, False)), pairs.count((False, True))
        return cls(
            items=len(pairs),
            right_off=sum(before for before, _ in pairs),
            right=sum(after for _, after in pairs),
            lost=lost,
            won=won,
            difference=100 * (won - lost) / len(pairs),
            interval=paired_interval(len(pairs), lost, won),
            prompt_tokens_off=sum(off.prompt_tokens for _, off, _ in runs),
            prompt_tokens=sum(run.prompt_tokens for _, _, run in runs),
            prefill_seconds_off=sum(off.prefill_seconds for _, off, _ in runs),
            prefill_seconds=sum(run.prefill_seconds for _, _, run in runs),
        )

    @property
    def saved(self) -> float:
        """The share of prompt tokens."""
        return 1 - self.prompt_tokens / self.prompt_tokens_off

    @property
    def has_evidence(self) -> bool:
        return self.right_off >= _FEWEST_RIGHT

    @property
    def hurts(self) -> bool:
        return self.interval[1] < 0

    @property
    def is_harmless(self) -> bool:
        return self.has_evidence and self.interval[0] > -_TOLERATED_LOSS and not self.hurts


def paired_interval(items: int, lost: int, won: int) -> tuple[float, float]:
    """Agresti and Min's interval (2005) for a difference of paired proportions, which holds for few items too."""
    total, against, in_favour = items + 2, lost + 0.5, won + 0.5
    centre = (in_favour - against) / total
    reach = _Z * math.sqrt(against + in_favour - total * centre**2) / total
    return 100 * max(-1.0, centre - reach), 100 * min(1.0, centre + reach)


@dataclass(frozen=True)
class Summary:
    modes: dict[str, Comparison]
    folds: dict[str, Comparison]
    """Each fold alone, on the items whose scene it changes."""
    kinds: dict[str, Comparison]
    """The mode `cache` on each kind of output."""
    flags: list[str]
    unsettled: list[str]
    """The folds that these items neither clear nor convict."""

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], policy: Policy) -> "Summary":
        asked = {name for outcome in outcomes for name in outcome.runs} - {Mode.OFF}
        modes, folds = (
            {name: Comparison.of(outcomes, name) for name in names if name in asked} for names in (Mode, FOLDS)
        )
        kinds = {
            kind: Comparison.of([outcome for outcome in outcomes if outcome.kind == kind], Mode.CACHE)
            for kind in dict.fromkeys(outcome.kind for outcome in outcomes if Mode.CACHE in outcome.runs)
        }
        unsettled = [name for name, fold in folds.items() if not (fold.hurts or fold.is_harmless)]
        return cls(
            {str(name): mode for name, mode in modes.items()}, folds, kinds, _flags(modes, folds, policy), unsettled
        )


def _flags(modes: dict[str, Comparison], folds: dict[str, Comparison], policy: Policy) -> list[str]:
    """A fold is switched only on evidence: off if it measurably hurts, and on if it is shown not to."""
    hurting = {name for name, fold in folds.items() if fold.hurts}
    if Mode.CACHE in modes and modes[Mode.CACHE].hurts and not hurting & policy.folds:
        return ["--compression", "off"]
    chosen = policy.folds - hurting | {name for name, fold in folds.items() if fold.is_harmless}
    switches = [
        ("--fold" if name in chosen else "--no-fold", name) for name in FOLDS if name in chosen ^ policy.default_folds
    ]
    return [word for switch in switches for word in switch]


def details(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """Every item with its replies, so that a user can see how their model went wrong."""
    return [
        {
            "kind": outcome.kind,
            "form": item.form,
            "request": item.request,
            "expected": item.expected,
            "replies": {
                name: {"right": item.check(run.replies[number]), "message": write_message(run.replies[number])}
                for name, run in outcome.runs.items()
            },
        }
        for outcome in outcomes
        for number, item in enumerate(outcome.items)
    ]
