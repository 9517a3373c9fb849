"""One step on the device, from its launch until its tokens have been taken."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from hotzone.kernels.spans import Span
from hotzone.kernels.transfer import download, upload
from hotzone.server.engine.execution import sampler
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.execution.sampler import Draw
from hotzone.server.engine.output.request_state import RequestState
from hotzone.server.engine.request import EngineError, Output

Sample: TypeAlias = Callable[[Tensor, Sequence[Draw]], Tensor]

_SCORED_AT_ONCE = 128  # rows of logits, which are as wide as the vocabulary


class ScheduledSequence(NamedTuple):
    generation: RequestState
    span: Span
    """Its pending tokens, or some of them; then any draft."""
    draft: Sequence[int] = ()
    samples: bool = True
    """False in a chunk that does not reach the end of its prompt."""


class PendingStep:
    """Making one only queues work for the device. `land` waits for it."""

    def __init__(
        self, runner: ModelRunner, sample: Sample, works: list[ScheduledSequence], after: "PendingStep | None" = None
    ) -> None:
        """`after` is a step that has not landed, and whose tokens are this one's input."""
        self.works = works
        self._model, self._sample = runner.model, sample
        stop_clock = runner.stopwatch()
        self._hidden = hidden = runner.forward([work.span for work in works], after.tokens if after else None)
        self._finite = download(hidden.sum(dim=1).isfinite())

        self._rows: dict[RequestState, int] = {}  # the first of each one's rows of logits
        wanted: list[int] = []
        end = 0
        for generation, span, draft, samples in works:
            end += span.outputs
            if samples:
                self._rows[generation] = len(wanted)
                wanted += range(end - 1 - len(draft), end)
        if wanted:
            self._logits = self._model.logits(_select(hidden, wanted))

        # On a CPU, a row that follows a rejected token is better left unsampled. On a GPU, each wait costs more.
        at_once = hidden.is_cuda or after is not None
        self._early = [
            (generation, offset)
            for generation, _, draft, samples in works
            if samples and generation.memoryless
            for offset in range(1 + len(draft) * at_once)
        ]
        self.tokens: Tensor | None = self._draw(self._early, ahead=after is not None) if self._early else None
        self._early_tokens = download(self.tokens) if self.tokens is not None else list
        self.seconds = stop_clock()

    @property
    def can_be_followed(self) -> bool:
        """Whether the next step can be launched on this one's tokens before anyone has seen them."""
        return len(self._early) == len(self.works) and all(
            work.span.outputs == 1 and work.samples and work.generation.sampling.logprobs is None for work in self.works
        )

    def _draw(self, places: list[tuple[RequestState, int]], *, ahead: int) -> Tensor:
        """`ahead` is how many tokens the generations are yet to take before this step's first."""
        logits = _select(self._logits, [self._rows[generation] + offset for generation, offset in places])
        return self._sample(
            logits, [Draw(generation, generation.generated + ahead + offset) for generation, offset in places]
        )

    def land(self) -> Iterator[tuple[ScheduledSequence, list[Output] | EngineError]]:
        """Each generation takes its token, and goes on for as long as that is the one that was drafted.

        So every token is sampled just as it would be without a draft, and a draft only saves steps.
        """
        results: dict[RequestState, list[Output] | EngineError] = {}
        finite, end = self._finite(), 0
        for generation, span, draft, samples in self.works:
            start, end = end, end + span.outputs
            if generation.ended:
                continue
            results[generation] = [] if all(finite[start:end]) else EngineError("the model's output is not a number")
            if results[generation] == []:
                self._score_prompt(generation, span, self._hidden[start : end - len(draft) - samples])

        known = dict(zip(self._early, self._early_tokens(), strict=True))
        going = [work for work in self.works if work.samples and results.get(work.generation) == []]
        offset = 0
        while going:
            unknown = []
            for generation, *_ in going:
                try:
                    if (generation, offset) not in known:
                        generation.prepare_mask()
                        unknown.append((generation, offset))
                except EngineError as error:
                    results[generation] = error
            if unknown:
                known |= zip(unknown, self._draw(unknown, ahead=-offset).tolist(), strict=True)
            going = [work for work in going if self._take(work, offset, known.get((work.generation, offset)), results)]
            offset += 1
        return ((work, results[work.generation]) for work in self.works if work.generation in results)

    def _take(
        self,
        work: ScheduledSequence,
        offset: int,
        token: int | None,
        results: dict[RequestState, list[Output] | EngineError],
    ) -> bool:
        """Returns whether the next row is valid too."""
        generation, outputs = work.generation, results[work.generation]
        if token is None or isinstance(outputs, EngineError):
            return False
        logprob = None
        if (alternatives := generation.sampling.logprobs) is not None:
            row = self._rows[generation] + offset
            (logprob,) = sampler.logprobs(self._logits[row : row + 1], [token], alternatives)
        outputs.append(generation.accept(token, logprob))
        return not outputs[-1].finish and offset < len(work.draft) and token == work.draft[offset]

    def _score_prompt(self, generation: RequestState, span: Span, hidden: Tensor) -> None:
        if len(hidden) and span.start + len(span.tokens) > generation.reuse_limit:
            for part in hidden.split(_SCORED_AT_ONCE):
                first = generation.reuse_limit + 1
                tokens = generation.request.prompt[first : first + len(part)]
                alternatives = generation.sampling.logprobs or 0
                generation.prompt_logprobs += sampler.logprobs(self._model.logits(part), tokens, alternatives)


def _select(rows: Tensor, wanted: list[int]) -> Tensor:
    """`wanted` is ascending."""
    if wanted[-1] - wanted[0] == len(wanted) - 1:
        return rows[wanted[0] : wanted[-1] + 1]
    return rows.index_select(0, upload(wanted, rows.device))
