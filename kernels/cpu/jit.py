"""How CPU kernels are compiled, kept between runs and given threads."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch  # noqa: F401  (first, so that numba finds torch's OpenMP runtime loaded and shares its threads)

log = logging.getLogger("hotzone")

type Pointer = Any
"""A typed address inside a kernel. Index it to read or write one element."""

type Element = Any
"""A scalar that stands for a dtype: numba compiles a kernel once for each type of it."""


def _cache_folder() -> str:
    """numba notices a change only in a kernel's own file, and not in the helpers and constants that it takes in."""
    kernels = Path(__file__).parent.parent
    sources = b"".join(path.read_bytes() for path in sorted([*kernels.glob("*.py"), *kernels.glob("cpu/*.py")]))
    home = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return str(Path(home, "hotzone", "kernels", hashlib.sha256(sources).hexdigest()[:16]))


def _is_writable(folder: str) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning(
            "CPU kernels are compiled at each start, because they cannot be kept in %s: %s", folder, error.strerror
        )
        return False
    return True


numba.config.CACHE_DIR = _cache_folder()
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

# Sums may be reordered, which lets loops be vectorised. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}

helper: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS, forceinline=True)
routine: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS)
kernel: Callable[[Callable[..., Any]], Any] = numba.njit(
    **_OPTIONS, parallel=True, cache=_is_writable(numba.config.CACHE_DIR)
)
