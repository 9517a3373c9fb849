"""Where an engine core runs: on a thread of the caller's process, or in a process of its own.

Either way it gets the same commands, and sends the same events.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import TYPE_CHECKING

from hotzone.server.engine.request import EngineError
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.heap import settle_heap
from hotzone.server.logs import log_to_stderr

if TYPE_CHECKING:
    from hotzone.server.engine.loading import Loaded
    from hotzone.server.engine.messages import Command, Event

log = logging.getLogger("hotzone")

type Loader = Callable[[EngineSettings], Loaded]
type Receiver = Callable[[Event], object]


def _default_loader(settings: EngineSettings) -> "Loaded":
    """It is imported only where the core runs, so that an HTTP server's own process never loads torch."""
    from hotzone.server.engine.loading import load

    return load(settings)


class CoreHost(ABC):
    def __init__(self, settings: EngineSettings, loader: Loader = _default_loader) -> None:
        self.settings, self._loader = settings, loader
        self.commands: SimpleQueue[Command] = SimpleQueue()

    @abstractmethod
    def start(self, receive: Receiver) -> None:
        """`receive` gets every event in order, on one thread. The last is always `Stopped`."""

    @abstractmethod
    def join(self) -> None:
        """Wait until the core has ended."""


class CoreThread(CoreHost):
    """The model is loaded on the core's thread too.

    OpenMP keeps a team of workers for each thread that uses it, and wakes them slowly once they outnumber the cores.
    """

    loaded: "Loaded"

    def start(self, receive: Receiver) -> None:
        self._thread = threading.Thread(target=self.run, args=(receive,), name="hotzone-core", daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join()

    def run(self, emit: Receiver) -> None:
        """The core's whole life, on the calling thread."""
        from hotzone.server.engine.messages import Stopped

        try:
            self.loaded = self._loader(self.settings)
        except Exception as error:
            emit(Stopped(error))
            return
        core, failure = self.loaded.core, None
        try:
            core.warm_up()
            core.commands, core.emit = self.commands, emit
            emit(self.loaded.ready)
            core.run()
        except Exception as error:
            log.exception("The engine died")
            failure = EngineError(f"the engine died: {error}")
        core.cache.close()
        emit(Stopped(failure))


class CoreProcess(CoreHost):
    """It starts loading at once. If either process ends, the other finds their connection closed, and ends too."""

    def __init__(self, settings: EngineSettings, loader: Loader = _default_loader) -> None:
        """`loader` is sent to the other process, so it has to be importable."""
        super().__init__(settings, loader)
        self._connection, theirs = Pipe()
        with theirs:
            program = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(int(sys.argv[1]))"
            command = [sys.executable, "-c", program, str(theirs.fileno()), *sys.path]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._connection.send((settings, loader))

    def __enter__(self) -> "CoreProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.join()

    def start(self, receive: Receiver) -> None:
        # Sending has a thread of its own, because a long prompt may have to wait for the other process to read it.
        threading.Thread(target=self._send, name="hotzone-commands", daemon=True).start()
        threading.Thread(target=self._receive, args=(receive,), name="hotzone-events", daemon=True).start()

    def join(self) -> None:
        self.process.wait()

    def _send(self) -> None:
        with suppress(OSError):  # The other thread reports a core that has gone.
            while True:
                self._connection.send(self.commands.get())

    def _receive(self, receive: Receiver) -> None:
        from hotzone.server.engine.messages import Stopped

        event = None
        while not isinstance(event, Stopped):
            try:
                event = self._connection.recv()
            except (EOFError, OSError):
                status = self.process.wait()
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
                event = Stopped(EngineError(f"the engine died: its process {how}"))
            receive(event)


def main(descriptor: int) -> None:
    """The program of a `CoreProcess`."""
    # Ctrl-C and a supervisor's SIGTERM reach both processes, and this one has to outlast the other's last requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from hotzone.server.engine.messages import Ready, Signalled, Stopped

    connection = Connection(descriptor)
    host = CoreThread(*connection.recv())
    signal.signal(signal.SIGTERM, lambda *_: host.commands.put(Signalled()))
    log_to_stderr()

    def read_commands() -> None:
        try:
            while True:
                host.commands.put(connection.recv())
        finally:
            os._exit(1)

    def emit(event: "Event") -> None:
        if isinstance(event, Stopped) and event.error and not isinstance(event.error, EngineError):
            event = Stopped(_portable(event.error))
        try:
            connection.send(event)
        except OSError:
            os._exit(1)
        if isinstance(event, Ready):
            settle_heap()
        if isinstance(event, Stopped):
            os._exit(1 if event.error else 0)

    threading.Thread(target=read_commands, name="hotzone-commands", daemon=True).start()
    host.run(emit)


def _portable(error: Exception) -> Exception:
    """A library's own exception may not survive pickling, and its traceback never does."""
    if isinstance(error, ValueError | OSError):
        return ValueError(str(error))
    log.error("The engine could not start", exc_info=error)
    return EngineError(f"the engine could not start: {error}")
