"""How CPU kernels are compiled, kept between runs and given threads."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import torch  # noqa: F401  (first, so that numba finds torch's OpenMP runtime loaded and shares its threads)

Pointer: TypeAlias = Any
"""A typed address inside a kernel. Index it to read or write one element."""

Element: TypeAlias = Any
"""A scalar that stands for a dtype: numba compiles a kernel once for each type of it."""


def _cache_folder() -> str:
    # numba notices a change only in a kernel's own file, not in the helpers that it inlines.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    home = Path(numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return str(home / "hotzone" / "kernels" / hashlib.sha256(sources).hexdigest()[:16])


numba.config.CACHE_DIR = _cache_folder()
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

# Sums may be reordered, which lets loops be vectorised. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}

helper: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS, forceinline=True)
routine: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS)
kernel: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS, parallel=True, cache=True)
