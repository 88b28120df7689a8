"""The base class of the live callbacks: measurement scheduling and metric publishing."""

import copy
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.activations.extractor import Contract
from voxlens.callbacks.activations.layers import Layer
from voxlens.callbacks.activations.state import snapshot_weights
from voxlens.callbacks.analysis import Analysis, AnalysisContext
from voxlens.callbacks.live import panels
from voxlens.callbacks.live.metrics_logger import MetricsLogger, publish
from voxlens.callbacks.live.schedule import is_due_in_run, is_instance_by_name, is_last_update
from voxlens.callbacks.live.shared_pass import SharedPass
from voxlens.callbacks.runner import Control
from voxlens.core.contract import Contents, DataRequirement, Tap
from voxlens.core.errors import VoxlensError
from voxlens.core.files import move_to_archive
from voxlens.core.metrics import MetricsFile
from voxlens.core.results import ResultTable

log = logging.getLogger("voxlens")


class AnalysisCallback(Callback):
    """Measures on every rank at step 0, on a schedule and at the last step, or once in `Trainer.validate`.

    A step is one update: accumulated batches count once, and so do a GAN's two optimizers.
    """

    def __init__(
        self,
        analyses: Sequence[Analysis],
        every: int | None = None,
        out: str | Path | None = None,
        layers: str | Sequence[str | Tap] | None = None,
        data: Iterable[Any] | None = None,
        feed: Callable[[Any, Any], object] | None = None,
        contents: Callable[[Any], Contents] | None = None,
        unit_axis: int | None = None,
        hop: float | None = None,
        name: str | None = None,
    ) -> None:
        """Validate and store the settings.

        Args:
            analyses: What to measure. Each run works on shallow copies of them.
            every: Updates between measurements. The default gives about 20 over the run, and 0 gives none.
            out: The output directory for metrics.csv and analysis/, which `voxlens report` reads.
            layers: Names, patterns such as `encoder.layers.*`, or Taps. The default is the model's blocks.
            data: Held-out batches, all read once. The default is a sample of the validation loader.
            feed: Runs a batch, as `feed(model, batch)`. The default is `model(batch[0])`.
            contents: Gives a batch's lengths, utterance ids and labels.
            unit_axis: The axis that holds the units, for layers that don't state one.
            hop: Seconds between positions, for layers that don't state it.
            name: Distinguishes its keys from another callback's, as in `svcca_noisy/<layer>`. By default,
                a second callback is named 2.
        """
        if every is not None and (every < 0 or every != int(every)):
            raise VoxlensError(f"`every` is {every}. Give a whole number of updates, or 0 for no measuring.")
        if name is not None and not re.fullmatch(r"[\w-]+", name):
            raise VoxlensError(f"The callback's name {name!r} may hold only letters, digits, _ and -.")
        self.every, self.name, self._configured_analyses = every, name, analyses
        self.unrelated: Callable[[], nn.Module] | None = None
        self.out = None if out is None else Path(out).expanduser()
        self.contract = Contract(layers, data, feed, contents, unit_axis, hop)
        self.suffix: str | None = None
        """The suffix of the first component of its metric keys. It is set in `setup`."""
        self.reset()

    def get_data_requirement(self, layers: Sequence[Layer]) -> DataRequirement:
        """Return the amount of speech that the analyses require for `layers`."""
        return reduce(
            or_, (analysis.get_data_requirement(layers) for analysis in self.analyses), DataRequirement()
        )

    def reset(self) -> None:
        """Reset all per-run state."""
        self.step = 0
        """The number of completed updates."""
        self.last_measured_step = -1
        """The step of the latest measurement."""
        self.is_due = self.is_final = self._is_validation_starting = False
        self.has_swapped_weights = False
        """Whether validation is known to use other weights than training does."""
        self.shared_pass: SharedPass | None = None
        self._published: dict[str, float] = {}
        self._global_step = 0
        self.initial_weights: dict[str, Tensor] = {}
        """The parameters and buffers at step 0, on the CPU, if an analysis needs them."""
        self.analyses = [copy.copy(analysis) for analysis in self._configured_analyses]
        self.controls = [Control(analysis) for analysis in self.analyses]

    @property
    def state_key(self) -> str:
        # A Trainer refuses two callbacks with one key before either can see the other and take a number.
        return f"{type(self).__qualname__}{id(self) if self.suffix is None else self.suffix}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "measured": self.last_measured_step,
            "final": self.is_final,
            "due": self.is_due,
            "swapped": self.has_swapped_weights,
            "values": self._published,
            "initial": self.initial_weights,
            "controls": [control.state_dict() for control in self.controls],
            "analyses": [analysis.state_dict() for analysis in self.analyses],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step, self.last_measured_step, self.is_final = (
            state_dict[name] for name in ("step", "measured", "final")
        )
        self.is_due, self._published = state_dict.get("due", False), state_dict.get("values", {})
        self.has_swapped_weights = state_dict.get("swapped", False)
        self.initial_weights = {name: tensor.cpu() for name, tensor in state_dict["initial"].items()}
        for control, state in zip(self.controls, state_dict.get("controls", ()), strict=False):
            control.load_state_dict(state)
        for analysis, state in zip(self.analyses, state_dict.get("analyses", ()), strict=False):
            analysis.load_state_dict(state)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.stop()  # A run that was interrupted had no teardown.
        is_sharded = is_instance_by_name(
            trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"
        )
        if stage in ("fit", "validate") and is_sharded:
            raise VoxlensError(
                f"{type(self).__name__} needs the whole model on each device, and "
                f"{type(trainer.strategy).__name__} shards it. Use strategy='ddp' or one device."
            )
        same_name_callbacks = [
            entry
            for entry in _list_analysis_callbacks(trainer)
            if _get_analysis_class(entry) is _get_analysis_class(self) and entry.name == self.name
        ]
        number = 1 + same_name_callbacks.index(self) if self in same_name_callbacks else 1
        self.suffix = (f"_{self.name}" if self.name else "") + (f"_{number}" if number > 1 else "")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None and trainer.global_step == 0:
            self.reset()
            self._archive_old_results(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step = trainer.global_step
        lacks_initial_weights = self._needs_initial_weights() and not self.initial_weights
        if lacks_initial_weights:
            self.initial_weights = snapshot_weights(pl_module)
        if self.step == 0 and trainer.global_step > 0:  # The checkpoint was saved without this callback.
            self.step = trainer.global_step // max(1, len(trainer.optimizers))
        if self.step > 0 and (file := self._get_unmanaged_file(trainer)):
            file.truncate(self.step)
        self.is_due |= self.last_measured_step < 0
        if self._published:
            self._expose_metrics(trainer, self._published)
        if not self._join_shared_pass(trainer):
            return
        if lacks_initial_weights and self.step > 0:
            self.context.extractor.log_notice(
                f"The checkpoint has no initial weights, so {type(self).__name__} compares with step "
                f"{self.step}."
            )
        self._dispatch_event(SharedPass.on_update_end)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._dispatch_event(SharedPass.on_validation_end)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step == self._global_step:
            return
        self._global_step = trainer.global_step
        self.step += 1
        self.is_final = is_last_update(trainer, self._global_step)
        self.is_due |= self.is_final or is_due_in_run(trainer, self.step, self.every, self._get_step_stride())
        self._dispatch_event(SharedPass.on_update_end)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_due |= self._is_monitored(trainer)
        self._dispatch_event(SharedPass.on_epoch_end)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validation_starting = not trainer.sanity_checking
        if trainer.state.fn != "validate":
            return
        if trainer.ckpt_path is not None:
            # Lightning restores no callback here. It has read this file already, with the user's settings.
            checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(trainer.ckpt_path, weights_only=False)
            self.step = checkpoint.get("global_step", 0)
            if state := checkpoint.get("callbacks", {}).get(self.state_key):
                self.load_state_dict(state)
        if self.last_measured_step < 0:
            self._archive_old_results(trainer)

    def on_validation_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Measure at the first batch, when any averaged weights have been swapped in."""
        if not self._is_validation_starting:
            return
        self._is_validation_starting = False
        if trainer.state.fn == "fit":
            self.is_due |= self._is_monitored(trainer)
            self._dispatch_event(SharedPass.on_validation_start)
            return
        with torch.inference_mode(False):
            self.is_due = self.is_final = True
            self._published = {}
            if self._join_shared_pass(trainer):
                self._dispatch_event(SharedPass.measure_validated)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_batch_start(trainer)  # The other ranks wait for one that had no batch.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_due |= not (self.last_measured_step == self.step and self.is_final)
        self.is_final = True
        self._dispatch_event(SharedPass.on_train_end)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._dispatch_event(SharedPass.on_teardown)
        if self.shared_pass is not None and self is self.shared_pass.members[-1]:
            for member in self.shared_pass.members:
                member.stop()
            panels.wait_for_panels(trainer.loggers)

    def stop(self) -> None:
        """Release the resources that are needed only during a run."""
        self.shared_pass = None
        vars(self).pop("context", None)
        for index, control in enumerate(self.controls):
            state, self.analyses[index] = (
                control.analysis.state_dict(),
                copy.copy(self._configured_analyses[index]),
            )
            self.analyses[index].load_state_dict(state)
            control.replace_analysis(self.analyses[index])

    def may_measure_next(self, trainer: Trainer) -> bool:
        """Return whether the current update may be followed by a measurement."""
        stride = self._get_step_stride()
        due = self.is_due or self.step == 0 or is_due_in_run(trainer, self.step + 1, self.every, stride)
        return due or is_last_update(trainer, self._global_step + stride)

    def record(self, trainer: Trainer, tables: Sequence[ResultTable]) -> None:
        """Publish a measurement. For a step that was already measured, publish only the changed values."""
        metrics = {
            self._add_suffix(key): value for table in tables for key, value in table.to_metrics().items()
        }
        previous = self._published if self.last_measured_step == self.step else {}
        changed_metrics = {key: value for key, value in metrics.items() if previous.get(key) != value}
        described = (control.describe(table) for control, table in zip(self.controls, tables, strict=True))
        measures = [measure.rename_keys(self._add_suffix) for group in described for measure in group]
        if self.suffix:
            measures = [replace(entry, label=f"{entry.label} ({self.suffix[1:]})") for entry in measures]
        publish(trainer, changed_metrics, self.step, self.out, measures)
        self._expose_metrics(trainer, metrics)
        self.last_measured_step, self.is_due, self._published = self.step, False, {**previous, **metrics}

    def _join_shared_pass(self, trainer: Trainer) -> bool:
        """Find or create the shared pass and set up the analyses. Return False if `every` is 0."""
        if self.every == 0:
            return False
        if self.shared_pass is None:
            members = [
                entry
                for entry in _list_analysis_callbacks(trainer)
                if entry is self or self._can_share(entry)
            ]
            shared = SharedPass(trainer, members)
            for member in members:
                member.shared_pass = shared
        assert self.shared_pass is not None
        extractor, initial = self.shared_pass.extractor, self.initial_weights or None
        if initial is None and self._needs_initial_weights():
            extractor.log_notice(
                f"{type(self).__name__} has seen no training, so it compares the weights with themselves."
            )
            initial = snapshot_weights(extractor.model)
        self.context = AnalysisContext(extractor, ControlWeights(extractor.model, initial, self.unrelated))
        for analysis in self.analyses:
            analysis.setup(self.context)
        return True

    def _needs_initial_weights(self) -> bool:
        return any(analysis.needs_initial_weights for analysis in self.analyses)

    def _can_share(self, other: "AnalysisCallback") -> bool:
        # A user's subclass may measure at other weights, so it gets a pass of its own.
        are_built_in = all(type(entry) is _get_analysis_class(entry) for entry in (self, other))
        return are_built_in and other.every != 0 and self.contract.is_equivalent(other.contract)

    def _dispatch_event(self, event: Callable[[SharedPass], None]) -> None:
        """Call `event` from the last member only, when every member knows whether it is due."""
        if self.shared_pass is not None and self is self.shared_pass.members[-1]:
            event(self.shared_pass)

    def _add_suffix(self, key: str) -> str:
        family, slash, rest = key.partition("/")
        return f"{family}{self.suffix or ''}{slash}{rest}"

    def _expose_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Expose `metrics` to EarlyStopping and ModelCheckpoint."""
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in metrics.items()})

    def _is_monitored(self, trainer: Trainer) -> bool:
        """Return whether another callback monitors one of this callback's keys, and its value is stale."""
        monitored = {getattr(entry, "monitor", None) for entry in trainer.callbacks}  # type: ignore[attr-defined]
        return self.last_measured_step != self.step and not monitored.isdisjoint(self._published)

    def _get_step_stride(self) -> int:
        """Return the `global_step` increment per update, which counts each optimizer's steps."""
        return max(1, round(self._global_step / max(1, self.step)))

    def _archive_old_results(self, trainer: Trainer) -> None:
        """Move an earlier run's results out of the output directory."""
        if file := self._get_unmanaged_file(trainer):
            archive_directory = move_to_archive(file.path.parent, ["metrics.csv", "analysis"])
            log.warning(f"{self.out} held an earlier run's results. They are now in {archive_directory}.")

    def _get_unmanaged_file(self, trainer: Trainer) -> MetricsFile | None:
        """Return out/metrics.csv, if it exists and no logger manages it."""
        if self.out is None or not trainer.is_global_zero:
            return None
        file = MetricsFile(self.out)
        loggers = (logger for logger in trainer.loggers if isinstance(logger, MetricsLogger))
        is_managed = any(logger.file.path.resolve() == file.path.resolve() for logger in loggers)
        return file if file.path.exists() and not is_managed else None


def _list_analysis_callbacks(trainer: Trainer) -> list[AnalysisCallback]:
    return [entry for entry in trainer.callbacks if isinstance(entry, AnalysisCallback)]  # type: ignore[attr-defined]


def _get_analysis_class(callback: AnalysisCallback) -> type:
    """Return the direct subclass of AnalysisCallback, such as SVCCA, whose keys the callback logs."""
    classes = type(callback).__mro__
    return classes[classes.index(AnalysisCallback) - 1]
