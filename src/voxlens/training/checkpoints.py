"""Saving checkpoints and samples, and stopping on a signal or a non-finite loss."""

import logging
import math
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning_utilities import apply_to_collection

from voxlens.callbacks.live.schedule import get_planned_step_count
from voxlens.core.errors import VoxlensError
from voxlens.core.files import write_atomically
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.audio.files import write_wav
from voxlens.training import signals
from voxlens.training.config import is_serializable
from voxlens.training.signals import StopSignalError
from voxlens.zoo.checkpoint import CheckpointMetadata

log = logging.getLogger("voxlens")
VALIDATION_LOSS = re.compile(
    r"((val|valid|validation)[/_-]loss|loss[/_]val(id(ation)?)?)(/dataloader_idx_0)?"
)
MAX_STOP_POLL_STEPS = 50
"""The maximum number of steps between checks for a stop signal on several GPUs."""


class DivergenceError(VoxlensError):
    """The loss or the weights are not finite. Every rank raises this at the same step."""


def find_monitored_metric(trainer: Trainer) -> tuple[str, int] | None:
    """Return the logged key that selects the best checkpoint, with 1 to minimize it or -1 to maximize it.

    It is the model's `monitor`, or else its validation loss, or else what its own callbacks monitor.
    """
    logged, model_key = trainer.callback_metrics, getattr(trainer.lightning_module, "monitor", None)
    candidates = [(key, 1) for key in (model_key, *filter(VALIDATION_LOSS.fullmatch, logged))]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ModelCheckpoint | EarlyStopping) and "val" in (callback.monitor or ""):
            candidates.append((callback.monitor, 1 if callback.mode == "min" else -1))
    return next(((key, sign) for key, sign in candidates if isinstance(key, str) and key in logged), None)


class AtomicIO(TorchCheckpointIO):
    """Writes checkpoints atomically. Lightning's temporary file may be on another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Scheduler and callback state may hold NumPy scalars, which `weights_only=True` rejects.
        other_state = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        checkpoint = checkpoint | apply_to_collection(
            other_state, np.generic, np.generic.item, allow_frozen=True
        )
        try:
            with write_atomically(Path(path), sync=True) as temporary_path, temporary_path.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as RuntimeError.
            cause = error.__context__ or error
            raise VoxlensError(f"Couldn't write {path}: {cause}. Earlier checkpoints are intact.") from error

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)


class Checkpoints(Callback):
    """Saves checkpoints and samples. Its class name is the key of its state in a checkpoint."""

    run_directory: Path
    metadata: CheckpointMetadata

    def __init__(self, every: int | None = None, keep: int = 20, patience: int | None = None) -> None:
        """Configure last.ckpt, best.ckpt, and the periodic checkpoints with their samples.

        Args:
            every: Steps between periodic checkpoints. By default, a fifth of the run.
            keep: How many periodic checkpoints stay. The oldest go first.
            patience: Stop after this many validations in a row without a new best.
        """
        if keep < 0:
            raise VoxlensError(
                f"checkpoints.keep can't be negative, got {keep}. To keep all, pass a large number."
            )
        self.every, self.keep, self.patience = every, keep, patience
        self.best, self.best_step, self.since_best = math.inf, 0, 0
        self._saved_step = -1
        self._validated = self._diverged = self._finished = self._warned = False

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step, "since_best": self.since_best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if RunDirectory(self.run_directory).best_checkpoint.exists():  # A new branch has none yet.
            self.best = state["best"]
            self.best_step = state["best_step"]
            self.since_best = state["since_best"]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        in_place = trainer.strategy.broadcast(RunDirectory(self.run_directory).last_checkpoint.exists())
        self._saved_step = checkpoint["global_step"] if in_place else -1

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["voxlens"] = self.metadata.to_dict() | {"finished": self._finished}
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):  # Keep only loadable values.
            if key in checkpoint:
                checkpoint[key] = {
                    name: value for name, value in checkpoint[key].items() if is_serializable(value)
                }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.every is None:
            step_count = get_planned_step_count(trainer)
            self.every = 1000 if step_count is None else max(step_count // 5, 1)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        # Reading a GPU tensor synchronizes the device, so it is read only on logged steps.
        if isinstance(loss, torch.Tensor) and (loss.is_cpu or _is_logged(trainer)):
            self._diverged |= not bool(loss.isfinite().all())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._validated = True
        if (monitor := find_monitored_metric(trainer)) is None:
            if not self._warned:
                key = getattr(pl_module, "monitor", "val_loss")
                log.warning(f"Validation doesn't log {key}, so there is no best.ckpt. last.ckpt is used.")
            self._warned = True
            return
        key, sign = monitor
        self.since_best += 1
        if (value := trainer.strategy.broadcast(sign * float(trainer.callback_metrics[key]))) < self.best:
            self.best, self.best_step, self.since_best = value, trainer.global_step, 0
        trainer.should_stop |= self.patience is not None and self.since_best >= self.patience

    def on_batch_boundary(self, trainer: Trainer, starts_step: bool) -> None:
        """Save any checkpoint that is due, and raise StopSignalError after a signal."""
        step = trainer.global_step
        is_unsaved = starts_step and step != self._saved_step
        periodic = bool(is_unsaved and step and self.every and step % self.every == 0)
        is_due = periodic or self._validated or self._saved_step < 0
        # The all-reduce synchronizes the GPUs, so it runs only on steps that synchronize anyway.
        can_poll = (
            trainer.world_size == 1 or trainer.strategy.root_device.type == "cpu" or _is_logged(trainer)
        )
        stop_signal = self._synchronize_stop(trainer) if is_due or can_poll else 0
        if is_due or (stop_signal and is_unsaved):
            if periodic:
                self._write_samples(trainer)
            self._save(trainer, periodic)
        if stop_signal and starts_step:
            raise StopSignalError(stop_signal)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._synchronize_stop(trainer)
        self._write_samples(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the final checkpoint, after every `on_train_end` has had the chance to average weights."""
        self._finished = True
        self._save(trainer, periodic=True)

    def _synchronize_stop(self, trainer: Trainer) -> int:
        """Return the signal that any rank received, or 0. Raise if any rank diverged."""
        stop_signal, diverged = signals.get_deferred_signal(), self._diverged
        if trainer.world_size > 1:
            flags = torch.tensor([stop_signal, diverged], device=trainer.strategy.root_device)
            torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
            stop_signal, diverged = flags.tolist()
        if diverged:
            raise self._make_divergence_error("loss is", trainer)
        return stop_signal

    def _make_divergence_error(self, subject: str, trainer: Trainer) -> DivergenceError:
        return DivergenceError(
            f"The {subject} not finite at step {trainer.global_step}. Earlier checkpoints are in "
            f"{self.run_directory}. Try a lower learning rate, or --trainer.precision 32."
        )

    def _check_weights(self, trainer: Trainer) -> None:
        if not all(weights.isfinite().all() for weights in trainer.lightning_module.parameters()):
            raise self._make_divergence_error("weights are", trainer)

    def _save(self, trainer: Trainer, periodic: bool) -> None:
        self._check_weights(trainer)
        step, run = trainer.global_step, RunDirectory(self.run_directory)
        paths = [run.get_periodic_checkpoint(step)] if periodic and self.keep else []
        paths += [run.best_checkpoint] if step == self.best_step and self.best < math.inf else []
        # last.ckpt is written last, so a run killed in between resumes earlier and writes them all again.
        first_path, *copies = [*paths, run.last_checkpoint]
        trainer.save_checkpoint(first_path, weights_only=False)
        if trainer.is_global_zero:
            if self._saved_step < 0 and (
                classes := torch.serialization.get_unsafe_globals_in_checkpoint(first_path)
            ):
                raise VoxlensError(
                    f"This run's checkpoints would hold {', '.join(classes)}, and so couldn't be opened "
                    "safely. Keep to tensors and plain values in `state_dict` and `on_save_checkpoint`."
                )
            for path in copies:
                with write_atomically(path, sync=True) as temporary_path:
                    shutil.copyfile(first_path, temporary_path)
            for old_path in list(run.list_periodic_checkpoints().values())[: -self.keep]:
                old_path.unlink()
        self._saved_step, self._validated = step, False

    def _write_samples(self, trainer: Trainer) -> None:
        self._check_weights(trainer)
        module, summary = trainer.lightning_module, self.metadata.summary
        if not (trainer.is_global_zero and summary and callable(samples := getattr(module, "samples", None))):
            return
        modes = {layer: layer.training for layer in module.modules()}
        module.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[module.device] if module.on_gpu else []):
            waveforms = samples(trainer.datamodule)  # type: ignore[attr-defined]
        for layer, training in modes.items():
            layer.training = training
        sample_directory = RunDirectory(self.run_directory).get_sample_directory(trainer.global_step)
        for name, waveform in waveforms.items():
            write_wav(sample_directory / f"{name}.wav", waveform, summary.features.sample_rate)


def _is_logged(trainer: Trainer) -> bool:
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return trainer.global_step % (every if 0 < every < MAX_STOP_POLL_STEPS else MAX_STOP_POLL_STEPS) == 0
