"""Sending callbacks' metrics to metrics.csv and to the loggers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from voxlens.callbacks.live import panels
from voxlens.core.measures import Measure, save_measures
from voxlens.core.metrics import MetricsFile


class MetricsLogger(Logger):
    """Appends every logged value to `directory/metrics.csv`."""

    def __init__(self, directory: str | Path) -> None:
        super().__init__()
        self.file = MetricsFile(directory)

    @property
    def name(self) -> str:
        return self.file.path.parent.name

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return os.fspath(self.file.path.parent)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.file.append(step or 0, metrics)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: config.yaml stores the hyperparameters."""


def publish(
    trainer: Trainer,
    metrics: Mapping[str, float],
    step: int,
    out: str | Path | None = None,
    measures: Sequence[Measure] = (),
) -> None:
    """On rank 0, send metrics to every logger, and to `out/metrics.csv` once. `measures` describe them."""
    if not trainer.is_global_zero or not metrics:
        return
    if measures:
        if out is not None:
            save_measures(Path(out), measures)
        panels.update_panels(trainer.loggers, measures, metrics, step, out)
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step)
    logger_paths = {
        logger.file.path.resolve() for logger in trainer.loggers if isinstance(logger, MetricsLogger)
    }
    if out is not None and (file := MetricsFile(out)).path.resolve() not in logger_paths:
        file.append(step, metrics)
