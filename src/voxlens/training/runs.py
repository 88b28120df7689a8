"""Creating, locking, rewinding and opening run directories."""

import os
import secrets
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning.pytorch import LightningModule
from torch import Tensor

from voxlens.core.errors import VoxlensError
from voxlens.core.files import TEMPORARY_PREFIX, remove_path
from voxlens.core.metrics import HEADER, MetricsFile
from voxlens.core.result_files import OUT_REMEDY, ResultFiles
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.batch import Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.training.unrelated import make_unrelated_factory
from voxlens.training.user_data import is_user_data
from voxlens.zoo.checkpoint import Checkpoint, CheckpointKind, ModelLike, read_checkpoint


@dataclass(frozen=True)
class OpenedRun:
    """A checkpoint with the module that was built from it."""

    stored: Checkpoint
    module: LightningModule

    @property
    def step(self) -> int:
        return self.stored.step

    @property
    def checkpoint(self) -> Path:
        return self.stored.path

    @property
    def directory(self) -> Path:
        return self.stored.run_directory

    def check_directory(self) -> None:
        """Raise VoxlensError if results would be written to a user's files beside a copied checkpoint."""
        MetricsFile(self.directory).check()
        ResultFiles(RunDirectory(self.directory).report).check()

    @property
    def initial_weights(self) -> dict[str, Tensor]:
        """The parameters and buffers at step 0."""
        states = self.stored.contents["callbacks"].values()
        return next(state["initial"] for state in states if state.get("initial"))

    @property
    def control_factory(self) -> Callable[[], LightningModule] | None:
        """A factory of independently initialized models, for a module that does not provide one."""
        return make_unrelated_factory(self.module, self.stored.metadata)

    def load_data(self, **overrides: Any) -> SpeechData:
        """Return the run's corpus, with the splits and statistics of its training.

        Args:
            **overrides: New values of `root` and `labels`, if the corpus has moved.
        """
        metadata = self.stored.metadata
        if metadata.summary is None or is_user_data(metadata.config["data"]["corpus"]):
            raise VoxlensError(
                f"{self.directory} trained on your own data, which a checkpoint does not store. "
                "Specify the data with --data."
            )
        data = SpeechData(**metadata.config["data"] | {"download": False} | overrides)
        data.prepare(get_needs(self.module), metadata.seed, metadata.summary)
        return data


def get_needs(module: LightningModule) -> Needs:
    """Return the module's data requirements, or the defaults."""
    return getattr(module, "needs", Needs())


def open_run(
    run: str | os.PathLike[str], model: ModelLike | None = None, which: CheckpointKind = "latest"
) -> OpenedRun:
    """Load `run`: a checkpoint file, a run directory, or a `voxlens.Run`, whose model is the default."""
    checkpoint = read_checkpoint(run, which)
    return OpenedRun(
        checkpoint, checkpoint.load_module(getattr(run, "model", None) if model is None else model)
    )


def make_run_path(model_name: str) -> Path:
    """Return a unique path under runs/, without creating it."""
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    return Path("runs", f"{model_name.rpartition(':')[2]}-{timestamp}-{secrets.token_hex(2)}")


def check_directory_empty(directory: Path) -> None:
    """Raise VoxlensError if `directory` holds more than a run leaves when it is killed before config.yaml."""
    run = RunDirectory(directory)
    entries = set(directory.glob("*")) - {run.lock, *directory.glob(f"{TEMPORARY_PREFIX}*")}
    if run.metrics.is_file() and run.metrics.read_bytes().strip() == ",".join(HEADER).encode():
        entries.remove(run.metrics)
    if entries or directory.is_file():
        raise VoxlensError(
            f"{directory} is not an empty directory. {OUT_REMEDY}, or continue with --resume {directory}."
        )


def discard_run(directory: Path) -> None:
    """Delete what a run wrote before its first step, so that a corrected command can use `directory`."""
    run = RunDirectory(directory)
    report_files = run.report, ResultFiles(run.report).manifest
    for path in (run.analysis, run.checkpoints, run.wandb, run.config, run.metrics, *report_files):
        remove_path(path)


def lock_directory(directory: Path) -> FileLock:
    """Create and lock `directory`, and return the acquired lock.

    Raises:
        VoxlensError: If another process holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(RunDirectory(directory).lock, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise VoxlensError(f"Another process is training in {directory}.") from None
    return lock


def rewind_run(directory: Path, checkpoint: Checkpoint | None) -> None:
    """Reset the history in `directory` to that of `checkpoint`, and delete leftover temporary files."""
    if checkpoint and directory.resolve() != checkpoint.run_directory.resolve():
        source = RunDirectory(checkpoint.run_directory)
        for path in filter(Path.exists, (source.metrics, source.layers, source.measures, source.notices)):
            destination = directory / path.relative_to(source.path)
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, destination)
    MetricsFile(directory).truncate(checkpoint.step if checkpoint else -1)
    for temporary_path in list(directory.rglob(f"{TEMPORARY_PREFIX}*")):
        remove_path(temporary_path)
