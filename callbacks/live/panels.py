"""W&B's panels: a few charts for each measure that is by layer, instead of a panel for each key."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from voxlens.core.measures import Measure
from voxlens.core.metrics import read_metrics

log = logging.getLogger("voxlens")
STEP_KEY = "trainer/global_step"
MAX_ROWS = 2000
"""Rows in one chart. W&B uploads a chart's whole table each time that it changes."""
TIMEOUT_SECONDS = 10.0
"""The time to wait for the last charts to be sent."""

Lines = dict[str, dict[int, float]]
"""By label, and then by x."""


def list_logged_layers(measure: Measure, measures: Iterable[Measure], keys: Iterable[str]) -> list[str]:
    """Return the layers of `measure` among `keys`, excluding the keys of its targets in `measures`."""
    prefix = f"{measure.key}/"
    targets = tuple(f"{other.key}/" for other in measures if other.key.startswith(prefix))
    return [
        key.removeprefix(prefix)
        for key in keys
        if measure.by_layer and key.startswith(prefix) and not f"{key}/".startswith(targets)
    ]


class Panels:
    """The charts of one W&B run.

    Logging a chart blocks on a request to the server, so a background thread sends them.
    """

    def __init__(self, run: Any, out: str | Path | None) -> None:
        self.run = run
        # A resumed run's charts start from the points that it has already measured.
        self.curves: Lines = defaultdict(dict, read_metrics(out) if out else {})
        self._hidden: set[str] = set()
        self._pending: dict[str, tuple[int, Lines, str, str]] = {}
        self._sender: threading.Thread | None = None
        self._lock = threading.Lock()

    def hide(self, keys: Iterable[str]) -> None:
        """Exclude `keys` from the automatic panels. W&B still stores them."""
        for key in keys:
            if key not in self._hidden and "*" not in key:  # W&B treats `*` as a glob.
                self._hidden.add(key)
                self.run.define_metric(key, step_metric=STEP_KEY, hidden=True)

    def update(self, measures: Sequence[Measure], metrics: Mapping[str, float], step: int) -> None:
        """Record `metrics`, and queue the charts of the `measures` that are by layer."""
        for key, value in metrics.items():
            self.curves[key][step] = float(value)
        main_measures = [measure for measure in measures if not measure.detail]
        scalar_keys = {measure.key for measure in main_measures if not measure.by_layer}
        self.hide(key for key in metrics if key not in scalar_keys)
        charts = {}
        for measure in main_measures:
            layers = list_logged_layers(measure, measures, metrics)
            if not layers or measure.kind == "health":
                continue
            name = f"layers/{measure.key.replace('/', '_')}"
            title = f"{measure.label} by layer, from {layers[0]} to {layers[-1]}"
            charts[name] = step, self._get_layer_lines(measure, layers), title, "layer"
            if measure.kind != "probe":  # A run has many probe targets, so each gets one chart.
                title = f"{measure.label} during training"
                charts[f"{name}_by_step"] = step, self._get_step_lines(measure, layers), title, "step"
        with self._lock:
            self._pending |= charts
            if charts and self._sender is None:
                self._sender = threading.Thread(target=self._send, daemon=True)
                self._sender.start()

    def wait(self) -> None:
        """Wait up to the timeout for the queued charts to be sent."""
        sender = self._sender
        if sender is not None:
            sender.join(TIMEOUT_SECONDS)

    def _get_layer_lines(self, measure: Measure, layers: Sequence[str]) -> Lines:
        """Return the latest values of the measure, its controls and its baselines. Layers count from 1."""
        lines: Lines = defaultdict(dict)
        for series in (measure, *measure.controls, *measure.baselines):
            for number, layer in enumerate(layers, 1):
                if curve := self.curves.get(f"{series.key}/{layer}") or self.curves.get(series.key):
                    lines[series.label][number] = curve[max(curve)]
        return lines

    def _get_step_lines(self, measure: Measure, layers: Sequence[str]) -> Lines:
        lines: Lines = {}
        for layer in layers:
            points = sorted(self.curves[f"{measure.key}/{layer}"].items())
            stride = 1 + len(points) * len(layers) // MAX_ROWS
            lines[layer] = dict(points[::stride] + points[-1:])
        return lines

    def _send(self) -> None:
        from wandb.plot import line_series

        while True:
            with self._lock:
                pending, self._pending = self._pending, {}
                if not pending:
                    self._sender = None
                    return
            try:
                row: dict[str, Any] = {STEP_KEY: max(step for step, *_ in pending.values())}
                for name, (_, lines, title, axis) in pending.items():
                    xs = [list(line) for line in lines.values()]
                    ys = [list(line.values()) for line in lines.values()]
                    row[name] = line_series(xs, ys, list(lines), title, axis, split_table=True)
                self.run.log(row)
            except Exception as error:
                log.warning(f"Updating the W&B charts failed. Training continues. ({error})")


_panels_by_logger: WeakKeyDictionary[Any, Panels] = WeakKeyDictionary()


def get_panels(logger: Any, out: str | Path | None = None) -> Panels | None:
    """Return the panels of `logger`, or None unless it writes to W&B."""
    run = getattr(logger, "experiment", None)
    if not type(run).__module__.startswith("wandb.") or getattr(run, "disabled", True):
        return None
    if logger not in _panels_by_logger or _panels_by_logger[logger].run is not run:
        _panels_by_logger[logger] = Panels(run, out)
    return _panels_by_logger[logger]


def update_panels(
    loggers: Iterable[Any],
    measures: Sequence[Measure],
    metrics: Mapping[str, float],
    step: int,
    out: str | Path | None = None,
) -> None:
    """Update the charts of each W&B logger. Call this before the loggers receive `metrics`."""
    for logger in loggers:
        try:
            if panels := get_panels(logger, out):
                panels.update(measures, metrics, step)
        except Exception as error:
            log.warning(f"Updating the W&B charts failed. Training continues. ({error})")


def wait_for_panels(loggers: Iterable[Any]) -> None:
    """Wait for each logger's queued charts. Call this before finishing the W&B run."""
    for logger in loggers:
        if logger in _panels_by_logger:
            _panels_by_logger[logger].wait()
