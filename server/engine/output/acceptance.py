"""Gives each sequence its tokens from a step, which is also how a draft is verified."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from hotzone.server.engine.output.request_state import RequestState
from hotzone.server.engine.request import EngineError, Output
from hotzone.server.engine.scheduling.plan import Draw, PendingStep, ScheduledSequence, StepResult

_NOT_A_NUMBER = "the model's output is not a number"


@dataclass
class Accepted:
    """What came of a step for its sequences."""

    outputs: dict[RequestState, list[Output]] = field(default_factory=dict)
    """One for each token. A chunk in the middle of a prompt has an empty list."""
    errors: dict[RequestState, EngineError] = field(default_factory=dict)
    """Faults of one sequence alone."""
    failure: Exception | None = None
    """What the runner raised, if sampling stopped there. The outputs that were taken before it are sound."""

    def collect(self, states: Iterable[RequestState], wanted: Callable[[RequestState], list[Draw]]) -> list[Draw]:
        """A sequence whose grammar fails gets the error, and no draw from then on."""
        draws: list[Draw] = []
        for state in states:
            try:
                draws += [] if state in self.errors else wanted(state)
            except EngineError as error:
                self.errors[state] = error
                self.outputs.pop(state, None)
        return draws


def accept_tokens(
    sequences: Mapping[RequestState, ScheduledSequence], step: PendingStep, result: StepResult
) -> Accepted:
    """Each sequence takes its token, and goes on to its next row for as long as that token is the drafted one.

    So every token is sampled just as it would be without a draft. A row that has not been drawn yet is drawn now,
    and one whose token a grammar forbids is drawn again.
    """
    accepted, samples, going = Accepted(), dict(result.samples), []
    for state, scheduled in sequences.items():
        if state.id in result.not_finite:
            accepted.errors[state] = EngineError(_NOT_A_NUMBER)
            continue
        state.prompt_logprobs += result.prompt_logprobs.get(state.id, ())
        if scheduled.samples:
            going.append(state)
        else:
            accepted.outputs[state] = []

    def lacking(state: RequestState) -> list[Draw]:
        return [] if (state.id, row) in samples else state.draws(row=row)

    def forbidden(state: RequestState) -> list[Draw]:
        return state.redraws(samples[state.id, row].token, row=row)

    row = 0
    while going:
        try:
            for wanted in lacking, forbidden:
                draws = accepted.collect(going, wanted)
                samples |= step.sample(draws) if draws else {}
        except Exception as error:
            accepted.failure = error
            break
        taking, going = [state for state in going if state not in accepted.errors], []
        for state in taking:
            sampled, draft = samples[state.id, row], sequences[state].draft
            if sampled.token < 0:
                accepted.errors[state] = EngineError(_NOT_A_NUMBER)
                accepted.outputs.pop(state, None)
                continue
            accepted.outputs.setdefault(state, []).append(output := state.accept(sampled))
            if not output.finish and row < len(draft) and sampled.token == draft[row]:
                going.append(state)
        row += 1
    return accepted
