"""Every step, the most valuable first, because a slow machine will not reach the last ones in time."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from hotzone.kernels import trials
from hotzone.kernels.parameters import DeltaShape
from hotzone.kernels.trials import Heads
from hotzone.server.gpu_check import correctness, peer, timing
from hotzone.server.gpu_check.rig import examine
from hotzone.server.gpu_check.shapes import MODELS
from hotzone.server.gpu_check.step import Finding, Step
from hotzone.server.sizes import GIB
from hotzone.server.testing.tiny_models import TINY_MODELS

_ONE_OF_EACH_KIND = "qwen3_5_moe_text", "gemma4_text"
"""Between them, these families have every kind of layer."""

# A batch is a list of (cached tokens, new tokens).
_BATCHES = {
    "one stream": [(9000, 1)],
    "drafts on a shared prefix": [(1100, 1 + n % 16) for n in range(20)],
    "one long among many short": [(12000, 1), *((13 * n, 1) for n in range(70))],
    "prompts beside streams": [(0, 1500), (700, 1), (333, 3), (4100, 190)],
}
_TOY_BATCHES = {"one stream": [(70, 1)], "a prompt beside streams": [(0, 45), (260, 7), (260, 1)]}

# The first four are the likeliest in use, and are tried in float16 too.
_KERNELS: dict[str, tuple[Callable[..., Any], object]] = {
    "attention-32x8x128": (trials.attention, Heads(32, 8, 128, normed=True)),
    "by-token-960": (trials.by_token, 960),
    "recurrence-16": (trials.recurrence, DeltaShape(16, 16, 128, 128, 4)),
    "attention-8x4x256-window": (trials.attention, Heads(8, 4, 256, normed=True, window=1024)),
    "by-token-4096": (trials.by_token, 4096),
    "attention-15x5x64": (trials.attention, Heads(15, 5, 64)),
    "attention-28x4x128": (trials.attention, Heads(28, 4, 128)),
    "attention-16x2x256": (trials.attention, Heads(16, 2, 256, normed=True)),
    "attention-8x1x512": (trials.attention, Heads(8, 1, 512, normed=True)),
    "attention-32x32x64": (trials.attention, Heads(32, 32, 64)),
    "recurrence-48": (trials.recurrence, DeltaShape(16, 48, 128, 128, 4)),
}
_TOY_KERNELS: dict[str, tuple[Callable[..., Any], object]] = {
    "attention": (trials.attention, Heads(6, 2, 24, normed=True)),
    "by-token": (trials.by_token, 144),
    "recurrence": (trials.recurrence, DeltaShape(1, 2, 24, 40, 4)),
    "attention-window": (trials.attention, Heads(2, 1, 16, window=70)),
}


def all_steps(toy: bool = False, families: Sequence[str] = ()) -> list[Step]:
    """The first examines the card, and all others need it. A toy leaves out steps that repeat another's code."""
    if unknown := set(families) - set(TINY_MODELS):
        raise ValueError(f"there is no family {min(unknown)!r}; choose from {', '.join(TINY_MODELS)}")
    families = families or (_ONE_OF_EACH_KIND if toy else list(dict.fromkeys([*_ONE_OF_EACH_KIND, *TINY_MODELS])))
    return [Step("card", examine, is_timing=True), *_checks(toy, families), *_timings(toy)]


def select(steps: Sequence[Step], names: Iterable[str]) -> list[Step]:
    """A name is a step's, a kind's, `checks` or `timing`. No names select all, and the first step is always kept."""

    def names_of(step: Step) -> set[str]:
        return {step.name, step.kind, "timing" if step.is_timing else "checks"}

    wanted = set(names) - {""}
    if unknown := wanted.difference(*map(names_of, steps)):
        raise ValueError(f"there is no step {min(unknown)!r}; --list prints their names")
    return [steps[0], *(step for step in steps[1:] if not wanted or wanted & names_of(step))]


def _checks(toy: bool, families: Sequence[str]) -> list[Step]:
    def kernel(kind: str, name: str) -> Step:
        trial, shape = (_TOY_KERNELS if toy else _KERNELS)[name]
        batches = _TOY_BATCHES if toy else _BATCHES
        run = partial(correctness.kernel, trial=trial, shape=shape, batches=batches, float16=kind == "float16")
        return Step(f"{kind}/{name}", run, memory=3 * GIB)

    def family(name: str) -> Step:
        return Step(f"family/{name}", partial(correctness.family, name=name, thorough=not toy or name == families[0]))

    kernels = [kernel("kernels", name) for name in (_TOY_KERNELS if toy else _KERNELS)]
    widths = [
        Step(f"full-width/{model}", partial(correctness.full_width, model=model), memory=6 * GIB)
        for model in list(MODELS)[: 3 if toy else None]
    ]
    overlaps, tiers = (
        [Step(f"{check.__name__}/{name}", partial(check, name=name)) for name in names[: 1 if toy else None]]
        for check, names in (
            (correctness.overlap, ("qwen3", *_ONE_OF_EACH_KIND)),
            (correctness.tiers, _ONE_OF_EACH_KIND),
        )
    )
    return [
        *widths[:2],
        *map(family, families[:2]),
        *overlaps[:1],
        Step("sampling", correctness.sampling),
        *kernels[:4],
        *tiers[:1],
        *widths[2:],
        *overlaps[1:],
        *tiers[1:],
        Step("bytes", correctness.bytes_against_allocator),
        *([] if toy else [kernel("float16", name) for name in list(_KERNELS)[:4]]),
        *kernels[4:],
        *map(family, families[2:]),
    ]


def _timings(toy: bool) -> list[Step]:
    brief: dict[str, Callable[..., Iterable[Finding]]] = {
        "start": timing.start,
        "decode-1k": partial(timing.decode, context=1024),
        "prefill": timing.prefill,
        "streams": timing.streams,
    }
    # The long ones come last and in order of length, so that each goes on from the tokens that the last has cached.
    whole: dict[str, Callable[..., Iterable[Finding]]] = {
        **brief,
        "batch": timing.batch,
        "prefill-beside-stream": timing.prefill_beside_stream,
        "sample-session": timing.sample_session,
        "decode-32k": partial(timing.decode, context=32 * 1024),
        "warm-turn": timing.warm_turn,
        "long-among-short": timing.long_among_short,
        "decode-128k": partial(timing.decode, context=128 * 1024),
    }

    def of(*models: str) -> list[Step]:
        return [
            Step(f"{model}/{name}", partial(run, model=model), is_timing=True)
            for model in models
            for name, run in (whole if model == "bf16" else brief).items()
        ]

    def transformers(name: str, *, graphs: bool) -> Step:
        return Step(f"transformers/{name}", partial(peer.generate_batch, graphs=graphs), is_timing=True, is_ours=False)

    attention = Step("attention", timing.attention, is_timing=True)
    if toy:
        return [*of("bf16"), attention, transformers("default", graphs=False)]
    peers = transformers("default", graphs=False), transformers("graphs", graphs=True)
    return [*of("bf16", "int4", "fp8"), attention, *of("experts"), *peers, *of("qwen3.5", "gemma4")]
