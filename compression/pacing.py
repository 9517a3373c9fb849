"""Lets whoever runs long work pause it or give it up, without an argument for that in every function."""

from collections.abc import Callable
from contextvars import ContextVar

pacer: ContextVar[Callable[[], None] | None] = ContextVar("pacer", default=None)


def checkpoint() -> None:
    """Call it between pieces of work. The pacer may block here, or raise a BaseException that nothing should catch."""
    if pace := pacer.get():
        pace()
