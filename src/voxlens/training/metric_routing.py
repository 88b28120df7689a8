"""Routing the values of `self.log` to the loggers, and describing their keys."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from voxlens.callbacks.live.metrics_logger import MetricsLogger
from voxlens.core.measures import Kind, Measure, read_measures, save_measures
from voxlens.training import lightning_private
from voxlens.training.signals import StopSignalError
from voxlens.training.wandb_logger import SafeWandbLogger


def describe_logged_keys(
    run_directory: Path, module: LightningModule, keys: Iterable[str], kind: Kind
) -> None:
    """Write the model's measures, and a default measure for each of `keys` that has none.

    A key below a described one, such as one direction of a conversion's score, is a detail.
    """
    model_measures = list(measures()) if callable(measures := getattr(module, "measures", None)) else []
    known_measures = [*model_measures, *read_measures(run_directory).values()]
    described_keys = {key for measure in known_measures for key in measure.keys()}  # noqa: SIM118 (it is no dict)
    default_measures = [
        Measure(
            key=key,
            label=key,
            kind=kind,
            better="lower" if "loss" in key.lower() else None,
            detail=key.rpartition("/")[0] in described_keys,
        )
        for key in keys
        if key not in described_keys
    ]
    save_measures(run_directory, [*model_measures, *default_measures])


class MetricRouter(Callback):
    """Logs the model's values under the number of completed updates. Lightning's step is one less."""

    def __init__(self, run_directory: Path) -> None:
        self.run_directory = run_directory
        self._described: set[str] = set()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        lightning_private.redirect_logs(trainer, partial(self._send, trainer))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Finish W&B runs after a clean stop, before Lightning or the exit status marks them as failed."""
        for logger in trainer.loggers if isinstance(exception, StopSignalError) else ():
            if isinstance(logger, SafeWandbLogger | WandbLogger):
                logger.finalize("success")
            if isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code=0)

    def _send(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        if not (trainer.is_global_zero and metrics):
            return
        values = {key: float(value) for key, value in metrics.items() if key != "step"}
        if new_keys := [key for key in values if key not in self._described]:
            kind: Kind = "loss" if trainer.training else "quality"
            describe_logged_keys(self.run_directory, trainer.lightning_module, new_keys, kind)
            self._described.update(new_keys)
        for logger in trainer.loggers:
            if isinstance(logger, MetricsLogger | SafeWandbLogger):
                logger.log_metrics(values, trainer.global_step)
            else:  # As in Lightning, the user's loggers get the epoch and any logged `step`.
                step = int(metrics.get("step", trainer.global_step))
                logger.log_metrics({"epoch": trainer.current_epoch, **values}, step)
                logger.save()
