"""The forward pass that live callbacks with one contract share, and the weights at which it runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader

from voxlens.callbacks.activations.extractor import ActivationExtractor
from voxlens.callbacks.activations.layers import Layer
from voxlens.callbacks.activations.loaders import copy_to
from voxlens.callbacks.activations.ranks import Ranks
from voxlens.callbacks.activations.state import Weights, snapshot_weights
from voxlens.callbacks.live.averaging import compute_checksum, find_averaged_weights
from voxlens.callbacks.live.schedule import is_instance_by_name
from voxlens.callbacks.runner import run_analyses
from voxlens.core.contract import DataRequirement, HasData
from voxlens.core.lightning_private import get_validation_loader_factory

if TYPE_CHECKING:
    from voxlens.callbacks.live.callback import AnalysisCallback


def merge_data_requirements(
    members: Sequence["AnalysisCallback"], layers: Sequence[Layer]
) -> DataRequirement:
    """Return the data requirement that satisfies all `members`."""
    return reduce(or_, (member.get_data_requirement(layers) for member in members))


class SharedPass:
    """One forward pass for several callbacks, at the weights that the user will deploy.

    Those are the model's own, or else a running average that it or a callback holds. An average that is
    stored in any other way is detected when it is swapped in for validation, or copied in after training.
    """

    def __init__(self, trainer: Trainer, members: Sequence["AnalysisCallback"]) -> None:
        self.trainer, self.members, self.model = trainer, members, trainer.lightning_module
        loaders, contract = get_validation_loader_factory(trainer), members[0].contract
        has_data = contract.data is not None or isinstance(self.model, HasData)
        if not has_data and callable(supply := getattr(trainer.datamodule, "build_excerpt_supply", None)):  # type: ignore[attr-defined]
            # voxlens's own datamodule cuts excerpts with their audio and labels, which its loaders lack.
            contract, has_data = (
                replace(contract, data=supply(getattr(self.model, "excerpt_seconds", 1.0))),
                True,
            )
        if on_training_data := not (has_data or loaders) and isinstance(trainer.train_dataloader, DataLoader):
            loaders = lambda: trainer.train_dataloader  # noqa: E731
        self.extractor = ActivationExtractor(
            self.model,
            contract,
            Ranks(trainer.strategy),
            loaders and (lambda: _get_first_loader(loaders())),
            partial(_prepare_batch, trainer),
            partial(merge_data_requirements, members),
        )
        if on_training_data:
            self.extractor.log_notice(
                "There is no validation loader, so the analysis reads training batches."
            )
        if "trained_on" in self.extractor.speech_counts:
            self.extractor.log_notice(
                "The held-out sentences are too few, so the analysis reads "
                f"{self.extractor.describe_speech()}."
            )
        self._has_swapped_weights = any(member.has_swapped_weights for member in members)
        self._validation_snapshot: tuple[int, Weights] | None = None
        self._measured_checksum: list[int] = []
        self._trained_checksum: list[int] | None = None

    def on_update_end(self) -> None:
        """Measure for the members that are due, unless they must wait for the averaged weights."""
        if not self._has_swapped_weights and any(member.is_due for member in self.members):
            self.measure(self._find_average())

    def on_epoch_end(self) -> None:
        """Measure as `on_update_end` does, and record a checksum to detect later weight changes."""
        self.on_update_end()
        self._trained_checksum = (
            compute_checksum(self.model) if self._has_swapped_weights or self._find_average() else None
        )

    def on_validation_start(self) -> None:
        """Snapshot and measure the weights that are being validated."""
        # Lightning's SWA copies its average in after a validation, which would be mistaken for a swap.
        if self._find_average() is None and not self._has_callback("StochasticWeightAveraging"):
            self._validation_snapshot = self.members[0].step, snapshot_weights(self.model)
        self.measure_validated()

    def measure_validated(self) -> None:
        """Measure during validation, for which `WeightAveraging` swaps the two sets of weights."""
        self.measure(None if self._has_callback("WeightAveraging") else self._find_average())

    def on_validation_end(self) -> None:
        """Detect whether validation used other weights than training, and if so measure those."""
        if self._validation_snapshot is None or self._has_swapped_weights:
            return
        step, weights = self._validation_snapshot
        self._has_swapped_weights = self.extractor.ranks.broadcast(
            compute_checksum(self.model, weights) != compute_checksum(self.model)
        )
        if not self._has_swapped_weights:
            self._validation_snapshot = None
            return
        self.extractor.log_notice(
            f"Validation uses other weights than training does. From step {step}, the analysis reads those, "
            "at the first validation after each point is due."
        )
        for member in self.members:
            member.is_due |= member.last_measured_step == step
            member.has_swapped_weights = True
        self.measure(weights)

    def on_train_end(self) -> None:
        """Take the final measurement, if no update was known to be the last."""
        swapped_before = self._has_swapped_weights
        self.on_validation_end()
        if self._has_swapped_weights and not swapped_before:
            self._trained_checksum = compute_checksum(self.model)
        self.measure(self._get_final_weights())

    def on_teardown(self) -> None:
        """Measure the final weights if they differ from those that were measured last."""
        weights = (
            self._get_final_weights()
            if self.extractor.ranks.broadcast(compute_checksum(self.model) == self._trained_checksum)
            else None
        )
        if self.extractor.ranks.broadcast(compute_checksum(self.model, weights) != self._measured_checksum):
            original_device = self.model.device  # Lightning has moved it to the CPU by now.
            self.model.to(self.trainer.strategy.root_device)
            for member in self.members:
                member.is_due = True
            self.measure(weights)
            self.model.to(original_device)

    def measure(self, weights: Weights | None) -> None:
        """Run one pass at `weights`, or at the model's current weights, for all members that are due."""
        if not (due_members := [member for member in self.members if member.is_due]):
            return
        controls = [control for member in due_members for control in member.controls]
        for member in due_members:
            member.context.step, member.context.is_final = member.step, member.is_final
        tables = iter(run_analyses([control.analysis for control in controls], weights, controls))
        for member in due_members:
            member.record(self.trainer, [next(tables) for _ in member.analyses])
        self._measured_checksum = compute_checksum(self.model, weights) if due_members[0].is_final else []

    def _has_callback(self, class_name: str) -> bool:
        return any(is_instance_by_name(callback, class_name) for callback in self.trainer.callbacks)  # type: ignore[attr-defined]

    def _get_final_weights(self) -> Weights | None:
        return (
            self._validation_snapshot[1]
            if self._has_swapped_weights and self._validation_snapshot
            else self._find_average()
        )

    def _find_average(self) -> Weights | None:
        tapped = [layer.module for layer in self.extractor.layers]
        average = find_averaged_weights(self.model, self.trainer.callbacks, tapped)  # type: ignore[attr-defined]
        has_average = self.extractor.ranks.gather(average is not None)
        if all(has_average):
            self.extractor.log_notice("The run keeps an average of the weights, and the analysis reads that.")
        elif any(has_average):
            self.extractor.log_notice(
                "Only some processes hold the average of the weights, so it isn't analysed."
            )
        return average if all(has_average) else None


def _get_first_loader(loaders: Any) -> Iterable[Any]:
    loaders = getattr(loaders, "flattened", loaders)
    candidates = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if isinstance(candidates, list | tuple) and candidates and isinstance(candidates[0], DataLoader):
        return candidates[0]
    return loaders


def _prepare_batch(trainer: Trainer, batch: Any) -> Any:
    """Prepare a copy of a batch as validation does, through the model's or datamodule's transfer hooks."""
    stage, trainer.state.stage = trainer.state.stage, RunningStage.VALIDATING
    try:
        batch = trainer.precision_plugin.convert_input(copy_to(batch, torch.device("cpu")))
        owner = trainer.datamodule  # type: ignore[attr-defined]
        # Lightning's `is_overridden` refuses a datamodule from its other import name, pytorch_lightning.
        if owner is None or owner.on_before_batch_transfer.__qualname__.startswith("DataHooks."):
            owner = trainer.lightning_module
        return trainer.strategy.batch_to_device(owner.on_before_batch_transfer(batch, 0))
    finally:
        trainer.state.stage = stage
