"""Thread pools and thread limits. WORLD and libsndfile release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from rich.console import Console
from rich.progress import Progress


def count_cores() -> int:
    """Return the number of cores that this process may use, which a scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Set torch's thread count temporarily. Its idle threads would otherwise compete with a thread pool."""
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@cache
def _get_blas_controller() -> Any:
    import scipy.linalg.cython_blas  # noqa: F401 (numba multiplies with this copy, so it must be found too)
    from threadpoolctl import ThreadpoolController

    # A build on OpenMP is left alone. Its limit would be torch's and numba's too.
    return ThreadpoolController().select(threading_layer="pthreads")


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context in which NumPy's and numba's matrix products use one thread."""
    return _get_blas_controller().limit(limits=1)


def map_in_threads[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], title: str = "", threads: int | None = None
) -> Iterator[Result]:
    """Yield `work(item)` in order, with a bounded queue, and with a progress bar if `title` is set."""
    console, threads = Console(stderr=True), threads or count_cores()
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        is_shown = bool(title) and console.is_terminal
        with Progress(console=console, transient=True, disable=not is_shown) as progress:
            task = progress.add_task(title, total=len(items))
            for submitted, item in enumerate(items, 1):
                pending.append(pool.submit(work, item))
                while pending and (len(pending) > 4 * threads or submitted == len(items)):
                    yield pending.popleft().result()
                    progress.advance(task)
    finally:
        pool.shutdown(cancel_futures=True)
