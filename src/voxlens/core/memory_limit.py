"""The process's address-space limit (`ulimit -v`), and the error for running out of memory."""

import math
import mmap
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voxlens.core.errors import VoxlensError

ALLOCATION_FAILURES = ("can't allocate memory", "out of memory", "bad_alloc", "can't start new thread")


def get_available_bytes() -> float:
    """Return how much more address space the process may take, which is infinite without a limit."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return math.inf
    return limit - int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE


def make_memory_error(problem: str) -> VoxlensError:
    """Return the error for `problem`, with the limit and the remedies."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    is_limited = limit != resource.RLIM_INFINITY
    cause = f" The process is limited to {limit / 1e9:.1f} GB by `ulimit -v`." if is_limited else ""
    return VoxlensError(
        f"{problem}{cause} Allow more memory, or choose fewer or narrower `layers`, or fewer `utterances`."
    )


@contextmanager
def report_memory_errors() -> Iterator[None]:
    """Turn a failed allocation into a VoxlensError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(text in str(error) for text in ALLOCATION_FAILURES):
            raise
        raise make_memory_error("The analysis ran out of memory.") from error
