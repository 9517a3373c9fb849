"""Outputs on their way out of the core."""

import time
from collections.abc import Callable

from hotzone.server.engine.request import Output

_HOLD_SECONDS = 0.03


class Outbox:
    """While steps are quick, it sends the tokens of a few of them together.

    Each message wakes the HTTP process and then a client, and on a CPU both take their time from the model.
    """

    def __init__(self, send: Callable[[list[tuple[int, Output | Exception]]], object]) -> None:
        self._send = send
        self._held: list[tuple[int, Output | Exception]] = []
        self._is_urgent = False
        self._due = 0.0

    def put(self, request_id: int, output: Output | Exception, *, is_first: bool = False) -> None:
        """A reply's first and last outputs never wait."""
        self._held.append((request_id, output))
        self._is_urgent |= is_first or isinstance(output, Exception) or output.finish is not None

    def flush(self, *, may_hold: bool = False) -> None:
        if self._held and (self._is_urgent or not may_hold or time.monotonic() >= self._due):
            held, self._held, self._is_urgent = self._held, [], False
            self._due = time.monotonic() + _HOLD_SECONDS
            self._send(held)
