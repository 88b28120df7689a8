"""The checkpoint format. A checkpoint alone rebuilds its model, and never names code to import."""

import copy
import os
import pickle
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import LightningModule

from voxlens.core.errors import VoxlensError
from voxlens.core.migrations import migrate_model_settings
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.summary import Summary
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.initialization import copy_model
from voxlens.zoo.registry import MODELS, ModelClass, find_model

FORMAT = 2
CheckpointKind = Literal["best", "latest"]
ModelLike = str | ModelClass | LightningModule
"""A registered name, FILE.py:Class, a class or an instance."""


@dataclass(frozen=True)
class CheckpointMetadata:
    """What voxlens adds to a Lightning checkpoint, under the key `voxlens`."""

    model: str
    """The registered name, or else the FILE.py:Class that the user gave, or the class's name."""
    settings: dict[str, Any]
    summary: Summary | None
    """None for a run on the user's own loaders."""
    seed: int
    config: dict[str, Any]
    """The run's config.yaml."""
    objects: list[str] = field(default_factory=list)
    """The settings that were given as Python objects, which are not stored."""

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "summary": self.summary and self.summary.to_dict(), "format": FORMAT}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        summary = fields["summary"] and Summary.from_dict(fields["summary"])
        return cls(
            fields["model"], fields["settings"], summary, fields["seed"], fields["config"], fields["objects"]
        )


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint file."""

    path: Path
    metadata: CheckpointMetadata
    contents: dict[str, Any]
    """All but the optimisers' state."""

    @property
    def step(self) -> int:
        return int(self.contents["global_step"])

    @property
    def finished(self) -> bool:
        """Whether training ended here, by its length or by early stopping."""
        return bool(self.contents["voxlens"]["finished"])

    @property
    def run_directory(self) -> Path:
        """The run directory, or the directory that the file was copied to."""
        return RunDirectory.from_checkpoint(self.path).path

    def load_module(self, model: ModelLike | None = None) -> LightningModule:
        """Return the trained model, on the CPU and in eval mode. An instance passed as `model` is copied."""
        metadata = self.metadata
        if model is None and metadata.model not in MODELS:
            raise VoxlensError(
                f"{self.path} holds the model {metadata.model!r}, which isn't registered, and a checkpoint "
                "never imports code. Pass --model FILE.py:Class again, or in Python an instance."
            )
        try:
            with torch.random.fork_rng(devices=[]):
                if isinstance(model, LightningModule):
                    return self.load_into(copy_model(model).cpu()).eval()
                return self.load_into(find_model(model or metadata.model)(**metadata.settings)).eval()
        except (TypeError, RuntimeError) as error:
            model_name = (
                type(model).__name__ if isinstance(model, LightningModule) else model or metadata.model
            )
            raise VoxlensError(
                f"{self.path} holds {metadata.model!r} and doesn't fit {model_name}: {error}"
            ) from error

    def load_into(self, module: LightningModule) -> LightningModule:
        """Build `module` if it isn't built, and give it these weights."""
        if self.metadata.summary and not is_built(module):
            build_model(module, self.metadata.summary, self.metadata.seed, self)
        module.configure_model()
        module.on_load_checkpoint(self.contents)
        module.load_state_dict(self.contents["state_dict"], strict=module.strict_loading)
        return module


def is_built(module: LightningModule) -> bool:
    """Return whether the model has already built its layers for a corpus."""
    return callable(getattr(module, "build", None)) and isinstance(getattr(module, "summary", None), Summary)


def build_model(
    module: LightningModule, summary: Summary, seed: int, origin: Checkpoint | None = None
) -> LightningModule:
    """Set `summary` on any LightningModule, and call its `build` if it has one.

    Where the weights will come from the checkpoint `origin`, a model's `recall` can first take from it what
    `build` would otherwise download.
    """
    if origin and callable(recall := getattr(module, "recall", None)):
        recall(origin.contents)
    if isinstance(module, SpeechModel):
        return module.initialise(summary, seed)
    module.summary = summary  # type: ignore[assignment]
    if callable(build := getattr(module, "build", None)):
        build(summary)
    return module


def find_checkpoint_file(run: str | os.PathLike[str], which: CheckpointKind) -> Path:
    """Return `run` if it is a file, or else its checkpoint. The latest substitutes for a missing best."""
    directory = RunDirectory(Path(run).expanduser().absolute())
    candidates = [directory.best_checkpoint] if which == "best" else []
    for path in (directory.path, *candidates, directory.last_checkpoint):
        if path.is_file():
            return path
    name = directory.last_checkpoint.relative_to(directory.path).as_posix()
    if advice := _describe_intact_checkpoint(directory.checkpoints):
        raise VoxlensError(f"{directory.path} has no {name}.{advice}")
    raise VoxlensError(f"{directory.path} is neither a checkpoint file nor a run directory with {name}.")


def _describe_intact_checkpoint(directory: Path) -> str:
    """Return a sentence that names the intact checkpoint with the highest step in `directory`, if any."""
    steps = {}
    for path in sorted(directory.glob("[!.]*.ckpt")):
        with suppress(VoxlensError):
            steps[path] = _load_mapped(path)["global_step"]
    for path in sorted(steps, key=lambda path: (steps[path], path), reverse=True):
        if _verify_checksums(path):
            return (
                f" The newest intact checkpoint is {path}, from step {steps[path]}. Name that file instead."
            )
    return ""


def _verify_checksums(path: Path) -> bool:
    """Verify the archive's CRCs. torch doesn't, and would read corrupted bytes as weights."""
    try:
        with zipfile.ZipFile(path) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError):
        return False


def _load_mapped(path: Path) -> dict[str, Any]:
    """Load a checkpoint with memory-mapped tensors, without running any of its code."""
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise VoxlensError(
            f"{path} holds more than weights and plain values, so it isn't safe to open."
        ) from error
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        raise VoxlensError(f"{path} is damaged, or isn't a checkpoint.") from error
    if not isinstance(contents, dict) or "voxlens" not in contents:
        raise VoxlensError(f"{path} wasn't written by `voxlens fit`.")
    version = contents["voxlens"]["format"]
    if version > FORMAT:
        raise VoxlensError(f"{path} has format {version}, and the latest known is {FORMAT}. Upgrade voxlens.")
    return contents


def read_checkpoint(run: str | os.PathLike[str], which: CheckpointKind) -> Checkpoint:
    """Open the checkpoint of `run`, migrated to the current format."""
    path = find_checkpoint_file(run, which)
    if not _verify_checksums(path):
        raise VoxlensError(
            f"{path} is damaged, or isn't a checkpoint.{_describe_intact_checkpoint(path.parent)}"
        )
    # Copied, since Windows can't replace a file while it is mapped.
    contents = copy.deepcopy(
        {key: part for key, part in _load_mapped(path).items() if key != "optimizer_states"}
    )
    metadata = {"objects": []} | contents["voxlens"]  # Format 1 has no `objects`.
    migrate_model_settings(metadata["settings"])
    migrate_model_settings(metadata["config"].get("model", {}))
    return Checkpoint(path, CheckpointMetadata.from_dict(metadata), contents)


def load(run: str | os.PathLike[str], model: ModelLike | None = None) -> LightningModule:
    """Return the model in a checkpoint file, or a run directory's best, on the CPU and in eval mode.

    `model` is FILE.py:Class, a class or an instance, for a model that isn't registered.
    """
    return read_checkpoint(run, "best").load_module(model)
