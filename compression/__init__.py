"""Context compression for agents: a library by itself, with no server and no torch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hotzone.compression.library import Compressor, compress

__all__ = ["Compressor", "compress"]

# Python 3.14 has a package with this folder's name, which gzip needs. `python -m` and `python -c` in the repository's
# root find this one first, so under that name it hands out the standard library's modules.
if __name__ == "compression":
    __path__ = [os.path.join(os.path.dirname(os.__file__), __name__)]


def __getattr__(name: str) -> Any:
    """On demand, so that the command line can name the modes without compiling every fold's patterns."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("hotzone.compression.library"), name)
