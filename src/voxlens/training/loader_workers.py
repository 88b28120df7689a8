"""Keep DataLoader workers alive through SIGINT and SIGTERM, so that the run can finish its step and save.

A terminal or a scheduler signals every process of a job, and torch's workers exit on either signal.
"""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import BaseContext, ForkContext, ForkProcess, SpawnContext, SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from voxlens.training.signals import STOP_SIGNALS


class _MaskedProcess(BaseProcess):
    """A process that inherits a mask of the stop signals, and that `terminate` stops with SIGUSR2."""

    def start(self) -> None:
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def run(self) -> None:
        signal.signal(signal.SIGUSR2, lambda number, frame: os._exit(0))  # torch reports any other status.
        super().run()

    def terminate(self) -> None:
        if self.pid and self.is_alive():
            os.kill(self.pid, signal.SIGUSR2)


class _MaskedForkProcess(_MaskedProcess, ForkProcess):
    pass


class _MaskedSpawnProcess(_MaskedProcess, SpawnProcess):
    pass


class _MaskedForkContext(ForkContext):
    Process = _MaskedForkProcess


class _MaskedSpawnContext(SpawnContext):
    Process = _MaskedSpawnProcess


@contextmanager
def mask_loader_workers() -> Iterator[None]:
    """Start the workers of every DataLoader with the stop signals blocked.

    A fork server is shared by the whole process and dies on SIGTERM, so it is never used. As Python's
    default it is replaced by fork, and as a loader's explicit choice by spawn.
    """
    original: Any = DataLoader.multiprocessing_context

    def get_context(loader: DataLoader[Any]) -> BaseContext | None:
        context = original.fget(loader)
        if not loader.num_workers:
            return context
        if context is None:
            default_method = multiprocessing.get_start_method(allow_none=True)
            uses_fork = (default_method or multiprocessing.get_all_start_methods()[0]) != "spawn"
        else:
            uses_fork = context.get_start_method() == "fork"
        return _MaskedForkContext() if uses_fork else _MaskedSpawnContext()

    DataLoader.multiprocessing_context = original.getter(get_context)  # type: ignore[method-assign]
    try:
        yield
    finally:
        DataLoader.multiprocessing_context = original  # type: ignore[method-assign]
