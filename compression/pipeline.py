"""One tool result, compressed to a given level."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from hotzone.compression.classify import Origin, classify, names_json_file
from hotzone.compression.conversation import ToolCall
from hotzone.compression.elisions.choice import Level, lines_to_keep
from hotzone.compression.elisions.marker import OMITTED, omit
from hotzone.compression.folds.catalogue import AFTER_ELISION, BEFORE_ELISION
from hotzone.compression.folds.fold import Context, Fold, Lines
from hotzone.compression.folds.references import REREADS, RERUNS
from hotzone.compression.folds.sources import Sources
from hotzone.compression.pacing import checkpoint
from hotzone.compression.policy import Policy
from hotzone.compression.text.wrapper import Wrapper, unwrap

log = logging.getLogger("hotzone")

type TokenCounter = Callable[[str], int]

_SAMPLES, _SAMPLE_LENGTH = 64, 1000
_SHORTEST = 80  # characters


class Form(NamedTuple):
    """A tool result as the model gets it."""

    text: str
    saved: int = 0
    """Tokens."""
    folds: Mapping[str, Any] = {}
    """The folds that were used, in order, each with the layout under which its inverse holds."""
    omitted: Mapping[str, str] = {}
    """What each elision dropped, by the id in its marker."""
    failed: bool = False

    @property
    def refers(self) -> bool:
        return REREADS.name in self.folds or RERUNS.name in self.folds

    @property
    def size(self) -> int:
        """In bytes of memory."""
        return sum(text.__sizeof__() for text in (self.text, *self.omitted.values()))


class Result(NamedTuple):
    text: str
    call: ToolCall | None
    level: Level
    number: int
    """Its place among its conversation's results."""
    sources: Callable[[], Sources] | None
    """Without it, no reference is made."""


def open_result(text: str, call: ToolCall | None) -> tuple[str, Wrapper | None, Origin]:
    """The output itself, the client's wrapper if it has one, and what the call shows about it."""
    output, wrapper = (text, None) if names_json_file(call) else unwrap(text)
    return output, wrapper, classify(call, output)


def compress_result(result: Result, policy: Policy, count: TokenCounter) -> Form:
    text = result.text
    if result.level is Level.AS_SENT or len(text) < _SHORTEST or OMITTED.search(text):
        return Form(text)
    count = cache(partial(_sampled, count))
    try:
        form = _compress(result, policy, count)
        saved = 0 if form.text == text else count(text) - count(form.text)
    except (Exception, SystemExit):  # Whatever went wrong, the request can still be served.
        log.exception("A compressor failed, so a tool result is left as sent")
        return Form(text, failed=True)
    return form._replace(saved=saved) if saved > 0 else Form(text)


def _sampled(count: TokenCounter, text: str) -> int:
    """Tokenising megabytes would take longer than all the folds do."""
    stride = len(text) // _SAMPLES
    if stride <= _SAMPLE_LENGTH:
        return count(text)
    sample = "".join(text[start : start + _SAMPLE_LENGTH] for start in range(0, len(text), stride))
    return count(sample) * len(text) // len(sample)


def _compress(result: Result, policy: Policy, count: TokenCounter) -> Form:
    def pays(old: Lines, new: Lines) -> bool:
        checkpoint()
        before, after = "\n".join(old), "\n".join(new)
        return before != after and (len(before) > 4 * len(after) or count(after) < count(before))

    def fold_with(folds: Iterable[Fold], lines: Lines) -> Lines:
        for fold in folds:
            if fold.name in policy.folds and origin.kind in fold.kinds:
                checkpoint()
                folded = fold.apply(lines, context)
                for layout in fold.layouts if folded != lines else ():
                    checkpoint()
                    if fold.invert is None or fold.invert(folded, context, layout) == lines:
                        lines, used[fold.name] = folded, layout
                        break
        return lines

    output, wrapper, origin = open_result(policy.run_compressor(result.text, result.call), result.call)
    context = Context(origin, result.sources, pays)
    used: dict[str, Any] = {}
    omitted: dict[str, str] = {}
    lines = fold_with(BEFORE_ELISION, output.split("\n"))
    if choice := lines_to_keep(lines, origin.kind, result.level):
        lines, omitted = omit(lines, *choice, result.number)
    output = "\n".join(fold_with(AFTER_ELISION, lines))
    return Form(wrapper.around(output) if wrapper else output, folds=used, omitted=omitted)
