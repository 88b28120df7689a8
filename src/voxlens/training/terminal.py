"""The terminal output of `fit`: progress and measures by layer during training, and then the findings."""

import logging
import math
import textwrap
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.columns import Columns
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from voxlens.callbacks.live.panels import list_logged_layers
from voxlens.callbacks.live.schedule import get_planned_step_count
from voxlens.core.measures import Measure, read_measures
from voxlens.core.run_directory import RunDirectory
from voxlens.report.plots import shorten_layer_names, subsample
from voxlens.report.terminal import WIDTH, create_console, print_directory
from voxlens.training.request import Request
from voxlens.zoo.registry import find_presets

log = logging.getLogger("voxlens")
LINE_INTERVAL_SECONDS = 30.0
"""The time between progress lines if stdout is not a terminal."""
MAX_LAYERS = 36
BAR_WIDTH = 8
"""Characters in a layer's bar."""


class LayerScore(NamedTuple):
    """A layer's name, the filled fraction of its bar, and its value with the control's in parentheses."""

    layer: str
    fraction: float
    text: str


class TerminalProgress(Callback):
    """Shows the step, the remaining time and the latest measures by layer."""

    def __init__(self, request: Request, precision: str) -> None:
        self.request, self.precision = request, precision
        self._live: Live | None = None
        self._printed_blocks: dict[str, list[LayerScore]] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        parameter_count = sum(parameter.numel() for parameter in pl_module.parameters())
        preset = f", preset {self.request.preset}" if self.request.preset else ""
        device = f"{trainer.world_size} x {trainer.strategy.root_device.type}"
        if trainer.is_global_zero:
            model = f"{self.request.model_name}{preset}"
            print(f"{model}: {parameter_count:,} parameters on {device}, {self.precision}", flush=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = get_planned_step_count(trainer)
        self._start, self._first_step = time.monotonic(), trainer.global_step
        self._last_update_time = self._last_print_time = self._start
        request = self.request
        self._may_suggest_preset = request.preset == "paper" and "small" in find_presets(request.model_class)
        console = create_console()
        if trainer.is_global_zero and console.is_terminal:
            self._live = Live(console=console, transient=True, auto_refresh=False)
            self._live.start()

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        now, step = time.monotonic(), trainer.global_step
        if not trainer.is_global_zero or now < self._last_update_time + 0.5 or step == self._first_step:
            return
        self._last_update_time = now
        text = f"step {step:,}"
        if self._steps:
            seconds_per_step = (now - self._start) / (step - self._first_step)
            remaining = timedelta(seconds=round(max(self._steps - step, 0) * seconds_per_step))
            text += f" of {self._steps:,}, {remaining} left"
            if self._may_suggest_preset and now > self._start + 10 and step > self._first_step + 1:
                self._may_suggest_preset = False
                if remaining.days:
                    log.warning(
                        f"The paper preset takes about {remaining / timedelta(days=1):.0f} day(s) here. "
                        "--preset small suits this machine."
                    )
        if self._live is None and now < self._last_print_time + LINE_INTERVAL_SECONDS:
            return
        measures = list(read_measures(Path(trainer.default_root_dir)).values())
        metrics = trainer.callback_metrics
        main_measures = [measure for measure in measures if not measure.detail]
        score_keys = [measure.key for measure in main_measures if measure.kind == "quality"]
        for key in [key for key in score_keys if key in metrics][:1]:
            text += f", {key} {float(metrics[key]):.4g}"
        # Probes and weight statistics have too many series for one screen.
        blocks = {
            _format_heading(measure): scores
            for measure in main_measures
            if measure.kind not in ("probe", "health")
            and (scores := _read_layer_scores(measure, measures, metrics))
        }
        if self._live is not None:
            parts = [
                part for heading, scores in blocks.items() for part in (Text(heading), _render_bars(scores))
            ]
            self._live.update(Group(*parts, ProgressBar(self._steps, step), Text(f"\n{text}")), refresh=True)
            return
        self._last_print_time = now
        print(text, flush=True)
        for heading, scores in blocks.items():
            if scores != self._printed_blocks.get(heading):
                print(f"  {heading}:", _wrap_scores(scores), sep="\n", flush=True)
        self._printed_blocks = blocks

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._live is not None:
            self._live.stop()

    on_exception = on_train_end


def _format_heading(measure: Measure) -> str:
    heading = f"{measure.label} to the initial weights" if measure.kind == "similarity" else measure.label
    return f"{heading} ({measure.controls[0].label.lower()})" if measure.controls else heading


def _read_layer_scores(
    measure: Measure, measures: Sequence[Measure], metrics: Mapping[str, Any]
) -> list[LayerScore]:
    """Return the latest value of `measure` for up to `MAX_LAYERS` evenly spaced layers."""
    layers = subsample(list_logged_layers(measure, measures, metrics), MAX_LAYERS)
    values = [float(metrics[f"{measure.key}/{layer}"]) for layer in layers]
    is_bounded = measure.limits is not None and math.isfinite(measure.limits[1])
    full_scale = (
        measure.limits[1] if measure.limits and is_bounded else max([1, *filter(math.isfinite, values)])
    )
    number_format, scores = ".2f" if is_bounded else ".3g", []
    for name, layer, value in zip(shorten_layer_names(layers), layers, values, strict=True):
        text = format(value, number_format)
        for control in measure.controls[:1]:
            control_value = metrics.get(f"{control.key}/{layer}", metrics.get(control.key))
            text += "" if control_value is None else f" ({float(control_value):{number_format}})"
        scores.append(
            LayerScore(name, min(value / full_scale, 1) if value > 0 and full_scale > 0 else 0, text)
        )
    return scores


def _render_bars(scores: Sequence[LayerScore]) -> Columns:
    width = max(len(score.layer) for score in scores)
    cells = [
        Text(f"{layer:<{width}} {'#' * round(BAR_WIDTH * fraction):.<{BAR_WIDTH}} {text}")
        for layer, fraction, text in scores
    ]
    return Columns(cells, padding=(0, 2), column_first=True)


def _wrap_scores(scores: Sequence[LayerScore]) -> str:
    """Wrap the scores to `WIDTH`. No-break spaces keep each layer's cell on one line."""
    cells = ", ".join(f"{layer} {text}".replace(" ", "\xa0") for layer, _, text in scores)
    return textwrap.fill(cells, WIDTH, initial_indent="    ", subsequent_indent="    ").replace("\xa0", " ")


def print_outcome(directory: Path) -> None:
    """Print a finished run's findings, scores and main files."""
    print()
    print_directory(directory)
    run = RunDirectory(directory)
    paths = filter(Path.exists, [run.report, run.metrics, run.checkpoints, run.samples])
    names = [f"{path.name}/" if path.is_dir() else path.name for path in paths]
    print(f"\nThe run is in {directory}\n  {', '.join(names)}")
