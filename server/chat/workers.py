"""Threads for the work that would stall the event loop: compressing, rendering and tokenising."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

from hotzone.compression.pacing import pacer

_THREADS = 256
_QUICK_SECONDS = 0.02
"""Work that takes longer is long, and gets this much CPU time at each of its turns."""


class Abandoned(BaseException):
    """No one waits for this work any more. It is no Exception, so that no handler on the way takes it for a fault."""


class Workers:
    """Quick work starts at once. Long work takes turns, so that it uses one core however much of it there is.

    While there is long work, `share_cpu` asks the engine to leave that core free.
    """

    def __init__(self, share_cpu: Callable[[bool], None]) -> None:
        self._share_cpu = share_cpu
        self._threads = ThreadPoolExecutor(_THREADS, "hotzone-worker")
        self._line: deque[object] = deque()
        """The long work. Only the first in line runs."""
        self._slow = 0
        """How much work has not ended quickly, whether or not it has reached a checkpoint yet."""
        self._moved = threading.Condition()

    async def run[T](self, work: Callable[[], T]) -> T:
        """If the caller is cancelled, the work stops at its next checkpoint."""
        abandoned, is_slow = threading.Event(), False
        result = asyncio.wrap_future(self._threads.submit(Context().run, self._paced, work, abandoned))
        try:
            await asyncio.wait([result], timeout=_QUICK_SECONDS)
            if is_slow := not result.done():
                self._count_slow(+1)
            return await result
        except asyncio.CancelledError:
            result.cancel()
            abandoned.set()
            with self._moved:
                self._moved.notify_all()
            raise
        finally:
            if is_slow:
                self._count_slow(-1)

    def _count_slow(self, change: int) -> None:
        with self._moved:
            self._slow += change
            self._share_cpu(self._slow > 0)

    def start[T](self, work: Callable[[], T]) -> "asyncio.Future[T]":
        """For quick work that has to be done whether or not anyone waits for it."""
        return asyncio.shield(asyncio.wrap_future(self._threads.submit(work)))

    def _paced[T](self, work: Callable[[], T], abandoned: threading.Event) -> T:
        turn_ends = time.thread_time() + _QUICK_SECONDS

        def pace() -> None:
            nonlocal turn_ends
            if time.thread_time() > turn_ends:
                self._wait_for_turn(abandoned)
                turn_ends = time.thread_time() + _QUICK_SECONDS
            if abandoned.is_set():
                raise Abandoned

        pacer.set(pace)
        try:
            return work()
        finally:
            self._leave_line(abandoned)

    def _wait_for_turn(self, abandoned: threading.Event) -> None:
        with self._moved:
            self._leave_line(abandoned)
            self._line.append(abandoned)
            self._moved.wait_for(lambda: self._line[0] is abandoned or abandoned.is_set())

    def _leave_line(self, abandoned: threading.Event) -> None:
        with self._moved:
            if abandoned in self._line:
                self._line.remove(abandoned)
                self._moved.notify_all()
