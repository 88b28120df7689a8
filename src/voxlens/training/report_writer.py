"""A callback that periodically rewrites the report during training."""

import logging
import math
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from voxlens.core.run_directory import RunDirectory

log = logging.getLogger("voxlens")
MIN_INTERVAL_SECONDS = 30.0
"""The minimum time between reports, and before the first."""
MAX_TIME_FRACTION = 0.004
"""The fraction of wall time that writing reports may take."""


class ReportWriter(Callback):
    """Rewrites the report when metrics.csv has grown, within `MAX_TIME_FRACTION` of the wall time."""

    def __init__(self, directory: Path) -> None:
        self.run = RunDirectory(directory)
        self._duration = 3.0  # Seconds, estimated until the first report.
        self._next_time = MIN_INTERVAL_SECONDS
        self._reported_size = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start, self._first_step = time.monotonic(), trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        step, elapsed = trainer.global_step, time.monotonic() - self._start
        seconds_per_step = elapsed / max(step - self._first_step, 1)
        remaining = (trainer.max_steps - step) * seconds_per_step if trainer.max_steps > 0 else math.inf
        # The report is always written at the end, so skip it if the end is near.
        is_due = (
            trainer.is_global_zero
            and elapsed > self._next_time
            and remaining > self._duration / MAX_TIME_FRACTION
        )
        if is_due and self._get_metrics_size() != self._reported_size:
            self.write_report()
            self._duration = time.monotonic() - self._start - elapsed
            self._next_time = (
                elapsed + self._duration + max(self._duration / MAX_TIME_FRACTION, MIN_INTERVAL_SECONDS)
            )

    def write_report(self) -> None:
        """Write the report of the metrics so far. A failure is only logged as a warning."""
        self._reported_size = self._get_metrics_size()
        try:
            from voxlens.report import write_report

            if self._reported_size:
                write_report([self.run.path], self.run.report)
        except Exception as error:
            log.warning(f"The report couldn't be drawn. That doesn't affect training. ({error!r})")

    def _get_metrics_size(self) -> int:
        return self.run.metrics.stat().st_size if self.run.metrics.exists() else 0
