"""Process-wide state that a run changes and restores, and the collection of its notices."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_only

from voxlens.core.files import write_atomically
from voxlens.core.run_directory import RunDirectory

log = logging.getLogger("voxlens")
IGNORED_WARNINGS = (
    "Grad strides do not match",
    ".*find_unused_parameters=True was specified",
    ".*LeafSpec",
    "The number of training batches .* is smaller than the logging interval",  # Steps run across epochs.
    "You passed in a `val_dataloader` but have no",  # A corpus always has one.
    "Checkpoint directory .* exists and is not empty",
    "This process .* is multi-threaded, use of fork",  # DataLoader workers.
)
# Lightning and the W&B logger set these.
MODIFIED_VARIABLES = (
    "PL_GLOBAL_SEED",
    "PL_SEED_WORKERS",
    "CUBLAS_WORKSPACE_CONFIG",
    "MASTER_ADDR",
    "MASTER_PORT",
    "WANDB_ERROR_REPORTING",
    "WANDB_SILENT",
)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables, or unset those that are None, and restore them on exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    _update_environment(variables)
    try:
        yield
    finally:
        _update_environment(previous_values)


@contextmanager
def restore_process_state() -> Iterator[None]:
    """Silence Lightning's logging, and on exit restore it and the global state that a Trainer changes."""
    with ExitStack() as cleanup:
        cleanup.enter_context(warnings.catch_warnings())
        for pattern in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            cleanup.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        cleanup.callback(_update_environment, {name: os.environ.get(name) for name in MODIFIED_VARIABLES})
        cleanup.callback(setattr, rank_zero_only, "rank", rank_zero_only.rank)  # type: ignore[attr-defined]
        cleanup.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        cleanup.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        yield


class NoticeCollector(logging.Handler):
    """Saves a run's notices in analysis/notices.json, and prints them if no other handler exists."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.prints, self.messages = not log.hasHandlers(), list[str]()
        self.path: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.prints:
            print(record.getMessage(), file=sys.stderr)
        if record.getMessage() not in self.messages:
            self.messages.append(record.getMessage())
            self._write()

    def save_to(self, run_directory: Path) -> None:
        """Append past and future notices to those stored in `run_directory`."""
        self.path = RunDirectory(run_directory).notices
        with suppress(FileNotFoundError, ValueError):  # A damaged file must not prevent resuming.
            self.messages = list(dict.fromkeys([*json.loads(self.path.read_bytes()), *self.messages]))
        self._write()

    def _write(self) -> None:
        if self.path is not None:
            # A full disk is reported elsewhere.
            with suppress(OSError), write_atomically(self.path) as temporary_path:
                temporary_path.write_text(json.dumps(self.messages, indent=1), encoding="utf-8")


@contextmanager
def collect_notices(first_rank: bool) -> Iterator[NoticeCollector]:
    """Collect the voxlens logger's messages. Unless `first_rank` is true, only errors are logged."""
    notices, level = NoticeCollector(), log.level
    log.addHandler(notices)
    log.setLevel((level or logging.INFO) if first_rank else logging.ERROR)
    try:
        yield notices
    finally:
        log.removeHandler(notices)
        log.setLevel(level)
