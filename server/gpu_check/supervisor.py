"""Runs steps in worker processes, so that a crash, a hang or a lost CUDA context costs one step and no more."""

import faulthandler
import gc
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil
import torch

from hotzone.server.gpu_check.report import Report, anonymised
from hotzone.server.gpu_check.rig import Rig
from hotzone.server.gpu_check.step import Check, Choices, Finding, Outcome, Skipped, Step
from hotzone.server.sizes import GIB, format_size

_HOST_MEMORY, _CARD_MEMORY = 3 * GIB, 3 * GIB // 4
"""What a worker takes before it loads anything: its libraries, and its CUDA context."""
_LEAKED_MEMORY = GIB // 2
_CHECKS_START_BY, _CHECKS_END_BY = 0.35, 0.55
"""Shares of the time limit. The checks that have not started by then get whatever time the timings leave."""
_LEAST_PATIENCE, _PATIENCE_SHARE = 120, 0.25
"""A step has hung if it shows no sign of life for this many seconds, and for this share of the time limit."""
_OUT_OF_TIME = "the time limit was reached: raise --minutes, or choose steps with --only"
_NO_CARD = "the card cannot be used"


def run_here(steps: Sequence[Step], report: Report, *, toy: bool = False) -> None:
    """One after another in this process, with no time limit: for a debugger, a profiler or a simulated device."""
    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(toy, Path(scratch))
        for number, step in enumerate(steps):
            report.start(step)
            keep = _keeps_model(step, steps[number + 1 :])
            report.end(step, _perform(step, rig, partial(report.add, step), keep=keep))
            if not report.machine:
                break
            rig.machine = report.machine
    report.close(_NO_CARD)


def run_in_workers(steps: Sequence[Step], report: Report, *, toy: bool, deadline: float) -> None:
    """The first step examines the card. Checks then run several at once, as they mostly compile, and timings alone."""
    first, *others = steps
    checks, timings = ([step for step in others if step.is_timing == wanted] for wanted in (False, True))
    now = time.monotonic()
    seconds = deadline - now
    width = max(1, min(len(checks), _cores(), psutil.virtual_memory().available // _HOST_MEMORY))
    with tempfile.TemporaryDirectory() as scratch:
        patience = max(_LEAST_PATIENCE, _PATIENCE_SHARE * seconds)
        pool = WorkerPool(report, partial(Worker, toy, Path(scratch)), deadline=deadline, patience=patience)
        try:
            pool.resize(width)  # The others import their libraries during the first step.
            pool.run([first], width=1)
            if report.machine:
                width = max(1, min(width, report.machine.free // (_CARD_MEMORY + 2 * GIB)))
                pool.resize(width)
                start_by, end_by = (now + share * seconds for share in (_CHECKS_START_BY, _CHECKS_END_BY))
                late = pool.run(checks, width=width, start_by=start_by, end_by=end_by) if timings else checks
                pool.resize(1 if timings else width)
                pool.run(timings, width=1)
                pool.run(late, width=width)
        finally:
            pool.resize(0)
    report.failed |= not report.machine
    report.close(_OUT_OF_TIME if report.machine or time.monotonic() >= deadline else _NO_CARD)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _keeps_model(step: Step, later: Sequence[Step]) -> bool:
    return step.is_timing and bool(later) and later[0].kind == step.kind


class Worker:
    """A process that performs one step at a time. What it prints goes to a log, which explains a crash."""

    def __init__(self, toy: bool, scratch: Path) -> None:
        self._log = Path(tempfile.mkdtemp(dir=scratch), "log")
        self._log.touch()
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, toy, self._log), daemon=True)
        self.process.start()
        theirs.close()
        self.last_heard = time.monotonic()

    def is_silent_for(self, seconds: float) -> bool:
        """Compiling can take minutes and find nothing, but it notes each kernel's verdict in a file as it goes."""
        if time.monotonic() - self.last_heard < seconds:
            return False
        return all(time.time() - file.stat().st_mtime >= seconds for file in self._log.parent.glob("*/*.json"))

    def stop(self) -> str:
        """Returns the end of its log, to which SIGTERM adds where each thread was."""
        self.process.terminate()
        self.process.join(2)
        self.process.kill()
        self.process.join(2)
        self.connection.close()
        return self._log.read_text(errors="replace")[-8000:]


class WorkerPool:
    """A worker goes on to further steps for as long as it ends them cleanly, which saves its imports and compiles."""

    def __init__(self, report: Report, spawn: Callable[[], Worker], *, deadline: float, patience: float) -> None:
        self._report, self._spawn, self._deadline, self._patience = report, spawn, deadline, patience
        self._idle: list[Worker] = []
        self._busy: dict[Worker, Step] = {}

    def resize(self, size: int) -> None:
        """Keep this many idle workers, and no busy one."""
        surplus = [*self._busy, *self._idle[size:]]
        for worker in surplus:
            worker.process.kill()  # All at once, because each takes a while to give the card back.
        for worker in surplus:
            worker.stop()
        self._busy, self._idle = {}, self._idle[:size]
        self._idle += [self._spawn() for _ in range(size - len(self._idle))]

    def run(
        self, steps: Sequence[Step], *, width: int, start_by: float = math.inf, end_by: float = math.inf
    ) -> list[Step]:
        """At most `width` at once. Returns those that there was no time to start."""
        waiting, start_by, end_by = list(steps), min(start_by, self._deadline), min(end_by, self._deadline)
        while True:
            while waiting and len(self._busy) < width and time.monotonic() < start_by:
                if not (step := next(filter(self._fits, waiting), None)):
                    break
                waiting.remove(step)
                self._start(step, keep=_keeps_model(step, waiting))
            if not self._busy:
                return waiting
            self._listen(end_by)

    def _fits(self, step: Step) -> bool:
        if not (self._busy and self._report.machine):
            return True
        contexts = _CARD_MEMORY * (len(self._busy) + max(1, len(self._idle)))
        return contexts + sum(other.memory for other in (step, *self._busy.values())) <= self._report.machine.free

    def _start(self, step: Step, *, keep: bool) -> None:
        worker = self._idle.pop(0) if self._idle else self._spawn()
        self._busy[worker], worker.last_heard = step, time.monotonic()
        self._report.start(step)
        try:
            worker.connection.send((step, self._report.machine, self._deadline, keep))
        except OSError:
            self._bury(worker)

    def _listen(self, end_by: float) -> None:
        ready = wait([worker.connection for worker in self._busy], timeout=0.2)
        for worker, step in list(self._busy.items()):
            if worker.connection in ready:
                self._receive(worker, step)
            elif time.monotonic() >= end_by:
                self._end(worker, Outcome(skipped=_OUT_OF_TIME, traceback=worker.stop()))
            elif worker.is_silent_for(self._patience):
                self._end(worker, Outcome(error=f"it hung for {self._patience:.0f} s", traceback=worker.stop()))

    def _receive(self, worker: Worker, step: Step) -> None:
        try:
            message, is_sound = worker.connection.recv()
        except (EOFError, OSError):
            self._bury(worker)
            return
        worker.last_heard = time.monotonic()
        if not isinstance(message, Outcome):
            self._report.add(step, message)
        elif is_sound:
            self._idle.insert(0, worker)
            self._end(worker, message)
        else:
            worker.process.kill()
            log = worker.stop()
            self._end(worker, message._replace(traceback=message.traceback and log + message.traceback))

    def _bury(self, worker: Worker) -> None:
        worker.process.join(2)
        log = worker.stop()
        self._end(worker, Outcome(error=f"its process ended with status {worker.process.exitcode}", traceback=log))

    def _end(self, worker: Worker, outcome: Outcome) -> None:
        self._report.end(self._busy.pop(worker), outcome)


def _work(connection: Connection, toy: bool, log: Path) -> None:
    """Each message says too whether this process is sound enough for another step."""
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    torch.set_num_threads(1)
    rig = Rig(toy, log.parent)
    while True:
        step, machine, rig.deadline, keep = connection.recv()
        if machine:
            rig.machine = machine
        outcome = _perform(step, rig, lambda finding: connection.send((finding, True)), keep=keep)
        has_leaked = not (toy or keep or outcome.error) and torch.cuda.memory_allocated() > _LEAKED_MEMORY
        connection.send((outcome, not (outcome.error or has_leaked)))


def _perform(step: Step, rig: Rig, tell: Callable[[Finding], object], *, keep: bool) -> Outcome:
    outcome = Outcome()
    known = {operation for chooser in rig.choosers.values() for operation in chooser.verdicts}
    try:
        if not step.is_timing and step.memory > rig.machine.free:
            raise Skipped(f"it needs {format_size(step.memory)} of the card's memory")
        for finding in step.run(rig):
            tell(finding)
        if not rig.toy:
            torch.cuda.synchronize()  # A kernel's fault must not be blamed on the next step.
    except Skipped as reason:
        outcome = Outcome(skipped=str(reason))
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        outcome = Outcome(error=summary.removeprefix("ValueError: "), traceback=traceback.format_exc())
    for finding in _choices(rig, known):
        tell(finding)
    if outcome.error:
        rig.kept = None  # The card may be lost, so nothing more is asked of it.
        gc.collect()
    elif not keep:
        rig.clear()
    return outcome


def _choices(rig: Rig, known: set[str]) -> Iterator[Finding]:
    """A server passes a faulty kernel over, but here it fails the step that met it. Lacking room is no fault."""
    kernels = {}
    for dtype, chooser in rig.choosers.items():
        for operation, verdicts in chooser.verdicts.items():
            name = f"{operation}, in {str(dtype).removeprefix('torch.')}"
            faults = {one: anonymised(verdict) for one, verdict in verdicts.items() if isinstance(verdict, str)}
            kernels[name] = {"chosen": chooser.chosen.get(operation), "seconds": verdicts | faults}
            for candidate, fault in faults.items():
                if operation not in known and not fault.startswith(("OutOfResources", "OutOfMemoryError")):
                    yield Check(f"kernel {candidate!r} for {name} was passed over: {fault}", 1, 0)
    if kernels:
        yield Choices(kernels)
