"""The log of `hotzone serve`, which both of its processes write."""

import logging
import time

_SECONDS_BETWEEN_COMPLAINTS = 10


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("hotzone").setLevel(logging.INFO)


class Complaints:
    """Warnings about a fault that lasts, such as a full disk. One for each failed write would flood the log."""

    def __init__(self, what: str) -> None:
        self._what, self._next = what, 0.0

    def add(self, error: Exception) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + _SECONDS_BETWEEN_COMPLAINTS
            logging.getLogger("hotzone").warning("%s: %s", self._what, error)
