"""Context compression for agents: a library by itself, with no server and no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hotzone.compression.library import Compressor, compress

__all__ = ["Compressor", "compress"]


def __getattr__(name: str) -> Any:
    """On demand, so that the command line can name the modes without compiling every fold's patterns."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("hotzone.compression.library"), name)
