"""Steps an engine core on the caller's own thread, so that its batches are the same on every run."""

from collections.abc import Sequence

from hotzone.server.engine.core import EngineCore
from hotzone.server.engine.messages import Add, Event, StepOutputs
from hotzone.server.engine.request import Output, Request


def run_together(core: EngineCore, requests: Sequence[Request]) -> list[Output | Exception]:
    """All the requests arrive before the first step. Each has one choice, whose outputs are returned joined."""
    outputs: list[list[Output]] = [[] for _ in requests]
    errors: dict[int, Exception] = {}

    def collect(event: Event) -> None:
        for id, output in event.outputs if isinstance(event, StepOutputs) else ():
            if isinstance(output, Exception):
                errors[id] = output
            else:
                outputs[id].append(output)

    core.emit = collect
    for id, request in enumerate(requests):
        core.commands.put(Add(id, request, arrived=0))
    while core.step() or core.busy:
        pass
    return [errors.get(id) or Output.joined(own) for id, own in enumerate(outputs)]


def generate_together(core: EngineCore, requests: Sequence[Request]) -> list[Output]:
    """The same, for requests that are meant to succeed."""
    outputs = []
    for result in run_together(core, requests):
        if isinstance(result, Exception):
            raise result
        outputs.append(result)
    return outputs
