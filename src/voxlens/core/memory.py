"""Settings of glibc's allocator and of oneDNN, which trade memory for time. Elsewhere they do nothing."""

import ctypes
import os
import platform

GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. By default each is mapped afresh, and faults in page by page.

    It can't be undone, so only the commands call it.
    """
    if GLIBC:
        trim_threshold, mmap_max = -1, -4  # mallopt's parameter numbers
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def release_freed_memory() -> None:
    """Return free heap memory to the operating system."""
    if GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def limit_kernel_cache() -> None:
    """Limit oneDNN's kernel cache, since utterance lengths rarely repeat. Call it before any kernel runs."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
