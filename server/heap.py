"""What each of a server's processes does with its memory once it has started."""

import ctypes
import gc
import platform


def return_freed_memory() -> None:
    """glibc would keep the hundreds of megabytes that loading weights and tokenizers has used and freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def settle_heap() -> None:
    """For a process that has started. A later full collection over all that it imported would stall every stream."""
    gc.collect()
    gc.freeze()
    return_freed_memory()
