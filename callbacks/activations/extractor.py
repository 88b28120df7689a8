"""The activation extractor: it resolves the analysis contract, reads the held-out set and runs the model."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import nn

from voxlens.callbacks.activations import loaders
from voxlens.callbacks.activations.heldout import HeldOutBatch, build_held_out_batches
from voxlens.callbacks.activations.interventions import Transform, make_intervention_hook
from voxlens.callbacks.activations.layers import Activation, Layer
from voxlens.callbacks.activations.ranks import Ranks
from voxlens.callbacks.activations.running import ModelAtWeights, feed_by_default
from voxlens.callbacks.activations.state import (
    Weights,
    copy_weights,
    get_device,
    isolate_model_state,
    isolate_rng,
)
from voxlens.callbacks.activations.subsets import order_by_speaker
from voxlens.callbacks.activations.survey import (
    NORMS_WITH_STATISTICS,
    BatchRunner,
    infer_layers,
    is_time_major,
)
from voxlens.callbacks.activations.taps import choose_taps
from voxlens.core.contract import Contents, DataRequirement, HasData, HasFeed, HasTaps, SpeechSupply, Tap
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.batch import Batch

log = logging.getLogger("voxlens")

MIN_DATA = DataRequirement(seconds=30, utterances=64)
"""The minimum amount of speech for any analysis, where the amount can be chosen."""
LOADER_SAMPLES_PER_UNIT = 100
"""Samples per unit of the widest layer, for a validation loader whose durations may be unknown."""
CALIBRATION_BATCHES = 16


class Consumer(Protocol):
    """A receiver of the activations of a capture pass."""

    def update(self, activation: Activation) -> None:
        """Process one layer's output, as soon as it is computed."""

    def finish_batch(self, batch: HeldOutBatch) -> None:
        """Finish a batch, after its forward pass."""


@dataclass(frozen=True)
class Contract:
    """The arguments of the analysis contract. A part left out comes from the model's method, or a default."""

    layers: str | Sequence[str | Tap] | None = None
    data: Iterable[Any] | SpeechSupply | None = None
    feed: Callable[[Any, Any], object] | None = None
    """Called as `feed(model, batch)`."""
    contents: Callable[[Any], Contents] | None = None
    unit_axis: int | None = None
    """For the taps that state none."""
    hop: float | None = None
    """For the taps that state none."""

    def is_equivalent(self, other: "Contract") -> bool:
        """Return whether both contracts are certain to yield the same layers on the same data."""
        return all(
            value is (other_value := vars(other)[name]) or (name != "data" and value == other_value)
            for name, value in vars(self).items()
        )


def _get_default_contents(batch: Any) -> Contents:
    return batch.contents() if isinstance(batch, Batch) else Contents()


def _has_distinct_rows(held_out: HeldOutBatch) -> tuple[bool, bool]:
    rows = len(held_out.folds)
    return rows > 1, held_out.main_input is None or rows not in held_out.main_input.shape[1:]


class ActivationExtractor:
    """Extracts a model's activations on a held-out set. Every rank builds an identical one.

    Args:
        model: Any module, already on its device.
        contract: The layers, data and feed function.
        ranks: The processes that share the work.
        validation: Returns the validation loader, which is sampled if the contract has no data.
        prepare_batch: Copies a batch for the model. The default moves it to the model's device.
        get_requirement: Returns the amount of speech to take from a `SpeechSupply` or validation loader.

    Attributes:
        layers: In the order that they run.
        batches: The whole held-out set.
        local_batches: This rank's subset of `batches`, which may be empty.
        utterance_count: The number of utterances in the held-out set.
        active_weights: The default weights, such as an average, or None for the model's current weights.
        shares_parameters: Set it where no pass writes to the parameters, to save a copy of them.
        calibrates_current_weights: Whether unset running statistics are estimated for the model's current
            weights too, as at step 0 of a run. They always are for other weights.
        is_quiet: Whether notices are suppressed.
        device: The device of the activations and of their accumulators.
    """

    def __init__(
        self,
        model: nn.Module,
        contract: Contract = Contract(),
        ranks: Ranks = Ranks(),
        validation: Callable[[], Iterable[Any]] | None = None,
        prepare_batch: Callable[[Any], Any] | None = None,
        get_requirement: Callable[[Sequence[Layer]], DataRequirement] = lambda layers: MIN_DATA,
    ) -> None:
        self.model, self.contract, self.ranks = model, contract, ranks
        self._model_device = get_device(model)
        self.device = torch.device("cpu") if self._model_device.type == "mps" else self._model_device
        self.prepare_batch = prepare_batch or partial(loaders.copy_to, device=self._model_device)
        self._get_contents = contract.contents or getattr(model, "analysis_contents", _get_default_contents)
        self._taps = [
            replace(
                tap,
                unit_axis=contract.unit_axis if tap.unit_axis is None else tap.unit_axis,
                hop=tap.hop or (None if tap.lengths else contract.hop),
            )
            for tap in choose_taps(model, contract.layers)
        ]
        self.batches: list[HeldOutBatch] = []
        self.active_weights: Weights | None = None
        self.shares_parameters = self.is_quiet = False
        self.calibrates_current_weights = True
        self._logged_notices: set[str] = set()
        with isolate_rng(self._model_device):
            self._set_batches(self._build_batches(self._read_batches(validation, get_requirement)))
        self.layers = self._find_layers()

    def feed(self, batch: Any) -> object:
        if self.contract.feed is not None:
            return self.contract.feed(self.model, batch)
        if isinstance(self.model, HasFeed):
            return self.model.analysis_feed(batch)
        try:
            return feed_by_default(self.model, batch)
        except (TypeError, KeyError, NotImplementedError) as error:
            raise VoxlensError(
                f"Feeding a held-out batch to {type(self.model).__name__} failed: {error}. "
                "Pass `feed=lambda model, batch: ...`."
            ) from error

    def capture(
        self,
        consumers: Sequence[Consumer],
        weights: Weights | None = None,
        advance: Callable[[], object] = lambda: None,
    ) -> None:
        """Run one pass over this rank's batches at `weights`, calling `advance` after each batch."""

        def update_consumers(activation: Activation) -> None:
            for consumer in consumers:
                consumer.update(activation)

        with self.use_weights(weights) as network:
            for held_out in self.local_batches:
                network.stream(held_out, update_consumers)
                for consumer in consumers:
                    consumer.finish_batch(held_out)
                advance()

    @contextmanager
    def use_weights(self, weights: Weights | None = None) -> Iterator[ModelAtWeights]:
        """Yield the model at `weights`, in evaluation mode and full precision, without gradients.

        Blocks may nest. Training state is unaffected. All ranks must enter together.
        """
        with isolate_model_state(self.model, self._model_device):
            copies = copy_weights(self.model, weights or self.active_weights, self.shares_parameters)
            if self.ranks.size > 1:
                # Running statistics differ between ranks, and checkpoints hold rank 0's.
                buffers = {name: copies[name].cpu() for name, _ in self.model.named_buffers()}
                for name, buffer in self.ranks.broadcast(buffers).items():
                    copies[name] = buffer.to(copies[name].device)
            network = ModelAtWeights(self, copies)
            if self.calibrates_current_weights or weights or self.active_weights:
                self._calibrate_norms(network, copies)
            yield network

    def _calibrate_norms(self, network: ModelAtWeights, copies: Weights) -> None:
        """Estimate unset running statistics, whose convergence would otherwise be mistaken for learning."""
        unset = [
            norm
            for name, norm in self.model.named_modules()
            if isinstance(norm, NORMS_WITH_STATISTICS)
            and norm.track_running_stats
            and not copies[f"{name}.running_mean"].any()
            and (copies[f"{name}.running_var"] == 1).all()
        ]
        for count, held_out in enumerate(self.batches[:CALIBRATION_BATCHES] if unset else [], 1):
            for norm in unset:
                norm.training, norm.momentum = True, 1 / count
            with suppress(ValueError):  # A batch of one value has no variance.
                network.run(held_out)
        for norm in unset:
            norm.training = False

    @contextmanager
    def select_weights(self, weights: Weights | None) -> Iterator[None]:
        """Make `weights` the default of `capture` and `use_weights`, in place of the current weights."""
        previous, self.active_weights = self.active_weights, weights
        try:
            yield
        finally:
            self.active_weights = previous

    def intervene(self, layer: Layer, transform: Transform) -> AbstractContextManager[object]:
        """Return a context manager in which `transform` replaces the layer's output."""
        calls_per_pass = 1 + max(other.call for other in self.layers if other.module is layer.module)
        return layer.module.register_forward_hook(make_intervention_hook(layer, transform, calls_per_pass))

    def select_batches(self, batches: Sequence[HeldOutBatch]) -> Self:
        """Return an extractor of the same model and layers for some of the batches. It logs no notices."""
        subset = copy.copy(self)
        subset.is_quiet = True
        if len(batches) < len(self.batches):
            subset._set_batches(self._build_batches([batch.data for batch in batches]))
        return subset

    def select_fraction(self, fraction: float) -> Self:
        """Return `select_batches` for a seeded `fraction` of the batches, several per speaker."""
        indices = order_by_speaker(self.batches)[: math.ceil(fraction * len(self.batches))]
        return self.select_batches([self.batches[index] for index in sorted(indices)])

    def _set_batches(self, batches: list[HeldOutBatch]) -> None:
        self.batches, self.local_batches = batches, batches[self.ranks.rank :: self.ranks.size]
        self.utterance_count = 1 + max(int(batch.utterances.max()) for batch in batches)

    def estimate_sample_count(self, layer: Layer) -> float:
        """Estimate the layer's sample count over the held-out set."""
        return sum(layer.estimate_sample_count(held_out) for held_out in self.batches)

    @property
    def speech_counts(self) -> dict[str, int]:
        """The size of the held-out set: `utterances` and, where known, `seconds` and `trained_on`."""
        counts = {"utterances": self.utterance_count}
        if all(held_out.contents.lengths is not None for held_out in self.batches):
            counts["seconds"] = round(sum(float(held_out.durations.sum()) for held_out in self.batches))
        trained_on = {
            utterance
            for held_out in self.batches
            if held_out.contents.trained_on is not None
            for utterance in held_out.utterances[torch.as_tensor(held_out.contents.trained_on)].tolist()
        }
        return counts | ({"trained_on": len(trained_on)} if trained_on else {})

    def describe_speech(self) -> str:
        """Return a description such as "96 held-out utterances (180 s)"."""
        counts = self.speech_counts
        seconds = f" ({counts['seconds']:,} s)" if "seconds" in counts else ""
        if "trained_on" not in counts:
            return f"{self.utterance_count:,} held-out utterances{seconds}"
        trained_count = counts["trained_on"]
        return f"{self.utterance_count:,} utterances{seconds}, of which {trained_count:,} are training ones"

    def log_notice(self, message: str) -> None:
        """Log a warning once, on rank 0 only."""
        if self.ranks.rank == 0 and not self.is_quiet and message not in self._logged_notices:
            self._logged_notices.add(message)
            log.warning(message)

    def _read_batches(
        self,
        validation: Callable[[], Iterable[Any]] | None,
        get_requirement: Callable[[Sequence[Layer]], DataRequirement],
    ) -> list[Any]:
        data = self.contract.data
        if data is None and isinstance(self.model, HasData):
            data = self.model.analysis_data()
        if isinstance(data, SpeechSupply):
            layers, _ = self._infer_trial_layers(data.take(DataRequirement(utterances=2))[0])
            return list(data.take(MIN_DATA | get_requirement(layers)))
        if data is not None:
            batches = loaders.read_all(data)
        elif validation is not None:
            batches, is_truncated = loaders.read_sample(
                validation(), partial(self._count_required_batches, get_requirement)
            )
            if is_truncated:
                self.log_notice(
                    f"The analysis reads {len(batches)} validation batches, which fill its "
                    f"{loaders.MAX_SAMPLED_BYTES >> 30} GB. To read more, pass them as `data=`."
                )
        else:
            raise VoxlensError(
                "The analysis needs held-out batches. Add a validation loader, or pass `data=`."
            )
        if not (batches := loaders.gather_batches(batches, self.ranks)):
            raise VoxlensError("The held-out data has no batches. Pass some as `data=`.")
        return batches

    @contextmanager
    def _open_trial_runner(self) -> Iterator[BatchRunner]:
        """Yield a function that runs the model at its current weights, without collective operations."""
        with isolate_model_state(self.model, self._model_device):
            yield ModelAtWeights(self, copy_weights(self.model, None)).run

    def _build_batches(self, batches: Sequence[Any]) -> list[HeldOutBatch]:
        """Build the held-out batches. Rows are on the first axis, unless the model is time-major."""
        held_out_batches = build_held_out_batches(batches, self._get_contents)
        for held_out in held_out_batches:
            shape = (
                ()
                if held_out.main_input is None or isinstance(held_out.data, Batch)
                else held_out.main_input.shape
            )
            if len(shape) > 1 and shape[0] not in (1, shape[1]):
                with self._open_trial_runner() as run:
                    time_major = is_time_major(self.model, held_out, run)
                return (
                    build_held_out_batches(batches, self._get_contents, time_major=True)
                    if time_major
                    else held_out_batches
                )
        return held_out_batches

    def _infer_trial_layers(self, batch: Any) -> tuple[list[Layer], HeldOutBatch]:
        """Infer the layers from one batch."""
        (held_out,) = self._build_batches([batch])
        with self._open_trial_runner() as run:
            return infer_layers(self.model, self._taps, held_out, False, run)[0], held_out

    def _count_required_batches(
        self, get_requirement: Callable[[Sequence[Layer]], DataRequirement], batch: Any
    ) -> int:
        """Return how many batches like `batch` provide enough utterances and samples for every layer."""
        layers, held_out = self._infer_trial_layers(batch)
        requirement = MIN_DATA | get_requirement(layers)
        batch_counts = [
            LOADER_SAMPLES_PER_UNIT * layer.units / max(1, layer.estimate_sample_count(held_out))
            for layer in layers
        ]
        if held_out.contents.lengths is not None:
            batch_counts.append(requirement.seconds / float(held_out.durations.sum()))
        return math.ceil(max([requirement.utterances / len(held_out.utterances.unique()), *batch_counts]))

    def _find_layers(self) -> list[Layer]:
        padded = any(bool((held_out.unpadded_fractions < 0.999).any()) for held_out in self.batches)
        # The batch axis is found by its size, so it is best if no other axis has that size.
        held_out = max(self.batches, key=_has_distinct_rows)
        with self._open_trial_runner() as run:
            layers, errors = infer_layers(self.model, self._taps, held_out, padded, run)
        executed_names = {layer.tap.name for layer in layers} | set(errors)
        is_explicit = self.contract.layers is not None or isinstance(self.model, HasTaps)
        if is_explicit:
            errors |= {
                tap.name: "it doesn't run when a batch is fed"
                for tap in self._taps
                if tap.name not in executed_names
            }
        for name, reason in errors.items():
            if is_explicit or not layers:
                raise VoxlensError(f"Can't read layer {name}: {reason}.")
            self.log_notice(f"Layer {name} is left out: {reason}.")
        if not layers:
            raise VoxlensError("No layer ran when a batch was fed. Check `layers` and `feed`.")
        has_time_axis = any(layer.time_axis is not None for layer in layers)
        if padded and has_time_axis and self.batches[0].contents.lengths is None:
            self.log_notice(
                "A constant end of a held-out input is taken as padding. `contents=` can state lengths."
            )
        return layers
