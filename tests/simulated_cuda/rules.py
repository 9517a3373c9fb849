"""What an engine may not do on the device once it has warmed up, although CUDA would let it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

from hotzone.server.engine.core import EngineCore
from hotzone.server.engine.scheduling.plan import StepPlan
from simulated_cuda.device import Device, Restricted, Step


@contextmanager
def engine_rules(device: Device) -> Iterator[None]:
    """It records the engine's steps too."""
    warm_up, step, launch, finish = EngineCore.warm_up, EngineCore.step, EngineCore._launch, EngineCore._finish
    warm: WeakSet[EngineCore] = WeakSet()

    def forbidding(core: EngineCore, *actions: Restricted, when: str) -> AbstractContextManager[None]:
        return device.forbidding(*actions, when=when) if core in warm else nullcontext()

    def noted_warm_up(core: EngineCore) -> None:
        warm_up(core)
        warm.add(core)

    def strict_step(core: EngineCore) -> bool:
        with forbidding(core, "compile", "run out of memory", when="after the warm-up"):
            return step(core)

    def strict_launch(core: EngineCore, plan: StepPlan) -> Any:
        device.operations = []
        device.steps.append(Step(plan, device.operations, overlapped=device.thread.stream.is_computing))
        with forbidding(core, "wait", when="while a step is launched"):
            return launch(core, plan)

    def strict_finish(core: EngineCore, *arguments: Any) -> Any:
        with forbidding(core, "wait", when="while a step's last draws are queued"):
            return finish(core, *arguments)

    with patch.multiple(
        EngineCore, warm_up=noted_warm_up, step=strict_step, _launch=strict_launch, _finish=strict_finish
    ):
        yield
