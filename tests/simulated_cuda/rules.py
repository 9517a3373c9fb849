"""What an engine may not do on the device, although CUDA would let it. Its steps are recorded on the way."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest.mock import patch
from weakref import WeakSet

from hotzone.server.engine.core import EngineCore
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.scheduling.plan import PendingStep, StepPlan
from simulated_cuda.device import Device, Step


@contextmanager
def engine_rules(device: Device) -> Iterator[None]:
    warm_up, step, launch = EngineCore.warm_up, EngineCore.step, ModelRunner.launch
    warm: WeakSet[EngineCore] = WeakSet()

    def noted_warm_up(core: EngineCore) -> None:
        warm_up(core)
        warm.add(core)

    def strict_step(core: EngineCore) -> bool:
        rule = device.forbidding("compile", "run out of memory", when="after the warm-up")
        with rule if core in warm else nullcontext():
            return step(core)

    def strict_launch(runner: ModelRunner, plan: StepPlan) -> PendingStep:
        stream, device.operations = device.thread.stream, []
        device.steps.append(Step(plan, device.operations, overlapped=stream.is_computing))
        is_warm = any(core.runner is runner for core in warm)  # Before that, kernels are still being tried.
        with device.forbidding("wait", when="while a step is launched") if is_warm else nullcontext():
            return launch(runner, plan)

    with (
        patch.multiple(EngineCore, warm_up=noted_warm_up, step=strict_step),
        patch.object(ModelRunner, "launch", strict_launch),
    ):
        yield
