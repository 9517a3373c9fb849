"""Chooses among an operation's kernels by trying them on the user's card, and remembers the choice."""

import fcntl
import functools
import hashlib
import json
import logging
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import triton

from hotzone.kernels.trials import TOLERANCE, Result, relative_error

log = logging.getLogger("hotzone")

type Trial = Callable[[], Result]
"""Runs a kernel once. It may be called many times, and only its first result is checked."""
type Candidate = Callable[[], Trial]
"""Builds the inputs of a trial."""
type Verdict = float | str
"""The seconds that a right kernel took (0 if it was not timed), or why a kernel cannot be used."""
type Note = Verdict | int
"""What is remembered of a kernel: its verdict, or for how many more starts it is left out."""

# A kernel that takes the process down leaves no verdict, so a note is written before its trial. But Ctrl-C kills the
# engine's process too. So the kernel is left out of one start, or of many if it happens again, and never for good.
_FIRST_PAUSE, _LATER_PAUSE = 1, 50
_PAUSED = "an earlier start ended during its trial, so it is left out for now (delete {} to try it again)"
_LOST_CONTEXT = "it crashed the GPU at an earlier start"

_TIMED_RUNS = 20


class NoUsableKernel(RuntimeError):
    """Every candidate for an operation was passed over."""


class Chooser:
    """Checks each candidate against the reference, and picks the fastest that is right.

    On a card, verdicts are kept in the user's cache folder, so that later starts try nothing. Elsewhere they are kept
    only if a `file` is given, and the first candidate that is right wins.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, file: Path | None = None) -> None:
        self._device, self._dtype, self._on_card = device, dtype, device.type == "cuda"
        self._notes = _Notes(file or (_cache_file(device, dtype) if self._on_card else None))
        self.chosen: dict[str, str] = {}
        self.verdicts: dict[str, dict[str, Verdict]] = {}
        """By operation, then by candidate."""

    def choose(
        self, name: str, candidates: Mapping[str, Candidate], expected: Trial, tolerance: float | None = None
    ) -> str:
        """`name` describes the operation and its shape. Raises NoUsableKernel if no candidate is right."""
        if name not in self.verdicts:
            if self._on_card and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{name} was first used while a graph was being recorded")
            with self._notes.opened():
                verdicts = self._judge(name, candidates, expected, tolerance or TOLERANCE[self._dtype])
            self.verdicts[name] = verdicts
            for candidate, verdict in verdicts.items():
                if isinstance(verdict, str):
                    log.warning("Kernel %r is passed over for %s: %s", candidate, name, verdict)
            if times := _times(verdicts):
                self.chosen[name] = min(times, key=times.__getitem__)
        if name not in self.chosen:
            raise NoUsableKernel(f"no kernel for {name} works on this GPU")
        return self.chosen[name]

    def _judge(
        self, name: str, candidates: Mapping[str, Candidate], expected: Trial, tolerance: float
    ) -> dict[str, Verdict]:
        noted, expected = self._notes.of(name), functools.cache(expected)
        verdicts: dict[str, Verdict] = {}
        lasting: dict[str, Verdict] = {}
        # One whose pause ends with this start comes last, and is tried after all if nothing else works.
        for candidate in sorted(candidates, key=lambda one: noted.get(one) == 1):
            note = noted.get(candidate)
            if isinstance(note, float | str):
                verdicts[candidate] = note
            elif note and (note > 1 or _times(verdicts)):
                verdicts[candidate] = _PAUSED.format(self._notes.file)
                self._notes.write(name, {candidate: note - 1})
            else:
                try:
                    with _progress(f"Trying kernels on this GPU, only this once: {name}, {candidate}"):
                        verdicts[candidate] = lasting[candidate] = self._try(
                            name, candidate, candidates, expected=expected(), tolerance=tolerance
                        )
                except (torch.OutOfMemoryError, MemoryError, OSError) as error:
                    verdicts[candidate] = _first_line(error)  # This says nothing of the kernel, so it is not kept.
        # If nothing works, the fault may be the installation's, and may be mended by the next start.
        if lasting and _times(verdicts):
            self._notes.write(name, lasting)
        if lasting and self._on_card:
            expected.cache_clear()
            torch.cuda.empty_cache()
        return verdicts

    def _try(
        self, name: str, candidate: str, candidates: Mapping[str, Candidate], *, expected: Result, tolerance: float
    ) -> Verdict:
        self._synchronize()  # An earlier kernel's crash must not be blamed on this one.
        note = self._notes.of(name).get(candidate)
        self._notes.write(name, {candidate: _FIRST_PAUSE if note is None else _LATER_PAUSE})
        try:
            trial = candidates[candidate]()
            if (error := relative_error(trial(), expected)) > tolerance:
                return f"its result is wrong (error {error:.2g}, limit {tolerance:.2g})"
            return _device_seconds(trial, self._device) if self._on_card and len(candidates) > 1 else 0.0
        except (torch.OutOfMemoryError, MemoryError, OSError):
            raise
        except Exception as failure:
            try:
                self._synchronize()
            except RuntimeError:
                note = _LOST_CONTEXT
                raise RuntimeError(
                    f"kernel {candidate!r} for {name} crashed the GPU; start again, and it will be passed over"
                ) from failure
            return _first_line(failure)
        finally:
            self._notes.write(name, {candidate: note})

    def _synchronize(self) -> None:
        if self._on_card:
            torch.cuda.synchronize(self._device)


def _times(verdicts: Mapping[str, Verdict]) -> dict[str, float]:
    return {candidate: verdict for candidate, verdict in verdicts.items() if not isinstance(verdict, str)}


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


@contextmanager
def _progress(line: str) -> Iterator[None]:
    def show(text: str) -> None:
        if sys.stderr.isatty():
            # Wrapping is off while the text is written, so that a long line can be erased too.
            print(f"\r\x1b[K\x1b[?7l{text}\x1b[?7h", end="", file=sys.stderr, flush=True)

    show(line)
    try:
        yield
    finally:
        show("")


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream on which to record every graph. cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)


@contextmanager
def _waits_forbidden() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _device_seconds(trial: Trial, device: torch.device) -> float:
    """Time a trial as a step would run it: in a graph, and with none of its weights in the L2 cache."""
    properties: Any = torch.cuda.get_device_properties(device)
    stream, graph = capture_stream(device), torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        # A kernel that waits for the device cannot be recorded, and torch does not recover well from the attempt.
        with _waits_forbidden():
            trial()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            trial()
    # Reading this also keeps the device busy while the host queues the replay, which hides the host's time.
    filler = torch.zeros(max(2**26, 2 * properties.L2_cache_size) // 4, dtype=torch.float32, device=device)
    runs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_TIMED_RUNS)]
    for start, end in runs:
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize(device)
    milliseconds = sorted(start.elapsed_time(end) for start, end in runs)
    return statistics.fmean(milliseconds[: _TIMED_RUNS // 2]) / 1000


def _cache_file(device: torch.device, dtype: torch.dtype) -> Path:
    """A verdict holds only for one card, driver, set of libraries and version of our kernels."""
    driver = b""
    with suppress(OSError):
        driver = Path("/proc/driver/nvidia/version").read_bytes()
    card = torch.cuda.get_device_properties(device).name
    identity = hashlib.sha256(repr((card, driver, torch.__version__, triton.__version__, dtype)).encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        identity.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "hotzone", "kernels", f"choices-{identity.hexdigest()[:16]}.json")


class _Notes:
    """Notes by operation and candidate, in a JSON file. If that cannot be used, they last for one start."""

    def __init__(self, file: Path | None) -> None:
        self.file, self._has_warned = file, False
        self._notes: dict[str, dict[str, Note]] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Servers that start together take turns, or one would mistake another's running trial for a crash."""
        with ExitStack() as stack:
            if self.file:
                with suppress(OSError):
                    self.file.parent.mkdir(parents=True, exist_ok=True)
                    fcntl.flock(stack.enter_context(self.file.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
                with suppress(OSError, ValueError, AttributeError):
                    self._notes = {
                        name: {one: note for one, note in notes.items() if isinstance(note, float | str | int)}
                        for name, notes in json.loads(self.file.read_bytes()).items()
                    }
            yield

    def of(self, name: str) -> dict[str, Note]:
        return self._notes.get(name, {})

    def write(self, name: str, changes: Mapping[str, Note | None]) -> None:
        """None removes a candidate's note."""
        changed = {**self.of(name), **changes}
        self._notes[name] = {one: note for one, note in changed.items() if note is not None}
        if not self.file:
            return
        try:
            draft = self.file.with_suffix(".draft")
            draft.write_text(json.dumps(self._notes, indent=1))
            draft.replace(self.file)
        except OSError as error:
            if not self._has_warned:
                log.warning("Kernels are tried at each start, because %s cannot be written: %s", self.file, error)
            self._has_warned = True
