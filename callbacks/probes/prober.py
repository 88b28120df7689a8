"""Scoring every target on every layer's rows, for the live callback and for `voxlens probe`."""

import copy
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxlens.callbacks.activations import ActivationExtractor, HeldOutBatch, Layer, LayerSample
from voxlens.callbacks.activations.state import use_full_precision
from voxlens.callbacks.probes import scores
from voxlens.callbacks.probes.classifiers import classify, classify_means
from voxlens.callbacks.probes.fitted import CrossValidation
from voxlens.callbacks.probes.labels import Values, interpolate_track, normalize_contents, validate_values
from voxlens.callbacks.probes.problems import ConstantTargetError, Task, build_task
from voxlens.callbacks.probes.regression import Design, Linear
from voxlens.callbacks.probes.rows import (
    MAX_UNITS,
    POSITIONS,
    RowKeeper,
    RowPlan,
    Samples,
    get_frame_times,
    get_probe_width,
)
from voxlens.callbacks.probes.scores import ProbeSkippedError, Score
from voxlens.callbacks.probes.targets import LIVE, SCALES, TARGETS, Target, TargetLike, resolve_targets
from voxlens.callbacks.statistics.origins import Origins
from voxlens.core.contract import DataRequirement, Track
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.memory import release_freed_memory
from voxlens.core.threads import map_in_threads

FRAMES_PER_UNIT = 100
"""Frames for each unit of the widest layer, up to `positions` in all."""
MIN_FRAMES_PER_UNIT = 3
"""With fewer frames for each unit, a notice is logged."""
TRACKED_PER_POSITION = 0.005
"""Seconds of speech on which a costly target is computed, for each of `positions`."""
MIN_TRACKED_UTTERANCES = 10
"""Utterances."""
LARGE_SAMPLE_SIZE = 2**21
"""Values. Freed memory is released after each fit of a larger sample, to limit heap fragmentation."""

FrameKey = tuple[float | None, float, int]
"""Equal for layers whose sampled rows are the same."""


def get_required_speech(
    layers: Sequence[Layer], positions: int = POSITIONS, max_units: int = MAX_UNITS
) -> DataRequirement:
    """Return the speech that gives enough frames for each layer's units, and enough utterances."""
    widths = [get_probe_width(layer, max_units) for layer in layers]
    hops = [layer.tap.hop or 0.0 for layer in layers]
    seconds = [min(FRAMES_PER_UNIT * width, positions) * hop for width, hop in zip(widths, hops, strict=True)]
    return DataRequirement(max([60, *seconds]), min(max(64, 3 * max(widths, default=0) // 2), 256))


@dataclass(frozen=True)
class Reading:
    """One target's score on one layer."""

    target: str
    layer: str
    score: Score
    probe: Linear | None = None
    """For a spectrum, the probe that didn't see the first fold."""
    fit: CrossValidation | None = None
    """The folds' probes and predictions, if they were kept."""


@dataclass
class TargetValues:
    """A target's values at the sampled rows."""

    measure: str
    level: str
    y: dict[FrameKey | None, Tensor] = field(default_factory=dict)
    """(rows, dimensions) for each clock's frames or, under None, for each batch row or token."""


def _get_frame_key(sample: LayerSample) -> FrameKey:
    positions = torch.stack([sample.example, sample.position]).numpy().tobytes()
    return sample.layer.tap.hop, sample.layer.tap.offset, hash(positions)


class Prober:
    """The targets of a held-out set, and the rows and splits on which they are scored.

        keeper = prober.consumer()
        watched.capture([keeper])
        readings = prober.read(keeper.gather())

    Args:
        watched: The model and its held-out set.
        targets: Names, Targets or functions. The default is `defaults`, the installed targets and the
            batches' own labels, each where it applies.
        positions, max_units, ridge: As for `Probes`.
        defaults: Built-in targets.
        layers: The default is all that are watched.

    Attributes:
        targets: By name. Those that turn out not to apply go at the first `read`.
    """

    def __init__(
        self,
        watched: ActivationExtractor,
        targets: Sequence[TargetLike] | None = None,
        positions: int = POSITIONS,
        max_units: int = MAX_UNITS,
        ridge: float | None = None,
        defaults: Sequence[str] = LIVE,
        layers: Sequence[Layer] | None = None,
    ) -> None:
        self.extractor, self.ridge, self.has_requested_targets = watched, ridge, targets is not None
        self._notify: Callable[[str], None] = watched.log_notice
        self.layers = watched.layers if layers is None else layers
        contents = [item.contents for item in watched.batches]
        self._labels = list(dict.fromkeys(name for entry in contents for name in entry.labels))
        tiers = {tier for entry in contents for tier, rows in entry.segments.items() if any(rows)}
        self._lengths = [normalize_contents(item).lengths for item in watched.batches]
        self._period = min((entry.waveform.hop for entry in contents if entry.waveform), default=0.0)
        self.origins = Origins.from_contents(contents, [item.utterances for item in watched.batches])
        requested = self._list_default_targets(defaults) if targets is None else targets
        self.targets = {target.name: target for target in resolve_targets(requested, self._labels, tiers)}
        for target in list(self.targets.values()):
            if target.tier and target.tier not in tiers:
                self._handle_missing_target(target)
            elif not any(self._applies_to(target, layer) for layer in self.layers):
                del self.targets[target.name]
        self.tracked = self._choose_tracked(positions * TRACKED_PER_POSITION)
        """The indices of the batches on which costly targets are computed."""
        tracked = self.tracked if any(map(self.is_bounded, self.targets.values())) else ()
        # Whether a function gives a track or a value for each utterance shows only once it has run.
        levels = {
            entry.tier or level for entry in self.targets.values() for level in ("frames", "utterances")
        }
        self.plan = RowPlan(watched, self.layers, positions, max_units, levels, tracked)
        self.target_values: dict[str, TargetValues] = {}
        self._tasks: dict[tuple[object, ...], Task] = {}
        self._metadata: dict[str, dict[str, Any]] = {}

    def restrict(self, targets: Collection[str], layers: Collection[str]) -> "Prober":
        """Return a copy that reads only the named targets and layers, at the same rows and folds.

        It shares the cached labels and tasks, logs no notices, and doesn't change this one's `measures`.
        """
        restricted = copy.copy(self)
        restricted.targets = {name: target for name, target in self.targets.items() if name in targets}
        restricted.layers = [layer for layer in self.layers if layer.name in layers]
        restricted.plan = copy.copy(self.plan)
        restricted.plan.layers = restricted.layers
        restricted.plan.picks = {
            level: {name: pick for name, pick in picks.items() if name in layers}
            for level, picks in self.plan.picks.items()
        }
        restricted._metadata, restricted._notify = {}, lambda message: None
        return restricted

    def _list_default_targets(self, built_in: Sequence[str]) -> list[str]:
        excluded = {"sentence", *(["speaker"] if "source_speaker" in self._labels else [])}
        installed = []
        for name in TARGETS.list_plugin_names():
            try:
                installed.append(TARGETS[name].name)
            except VoxlensError as error:
                self._notify(f"{error} It is left out.")
        return [
            name for name in dict.fromkeys([*built_in, *self._labels, *installed]) if name not in excluded
        ]

    def is_at_sample_rate(self, layer: Layer) -> bool:
        return layer.is_timed and (layer.tap.hop or 0) <= 1.01 * self._period

    def _applies_to(self, target: Target, layer: Layer) -> bool:
        return self.has_requested_targets or not target.sample_rate_only or self.is_at_sample_rate(layer)

    def _handle_missing_target(self, target: Target) -> None:
        """Drop a default target whose labels are missing, or raise `VoxlensError` for a requested one."""
        if self.has_requested_targets:
            needs = f"{target.tier} segments" if target.tier else "waveform or that label"
            raise VoxlensError(
                f"The held-out batches lack what the probe target {target.name!r} needs. Use a corpus that "
                f"has it, give their {needs} with `contents=`, or leave the target out."
            )
        del self.targets[target.name]

    def has_built_in(self, name: str) -> bool:
        """Return whether the built-in target of this name is read, and not a user's target of that name."""
        return name in self.targets and self.targets[name].function is TARGETS[name].function

    def is_bounded(self, target: Target) -> bool:
        """Return whether the target is computed only for the `tracked` batches."""
        return target.costly and target.name not in self._labels

    def _choose_tracked(self, seconds: float) -> set[int]:
        """Return the indices of a seeded choice of batches with `seconds` of speech, held-out ones first."""
        items = random.Random(0).sample(self.extractor.batches, len(self.extractor.batches))
        tracked_indices: set[int] = set()
        utterances: set[int] = set()
        for item in sorted(
            items, key=lambda item: item.contents.trained_on is not None and any(item.contents.trained_on)
        ):
            if seconds <= 0 and len(utterances) >= MIN_TRACKED_UTTERANCES:
                break
            tracked_indices.add(item.index)
            utterances.update(item.utterances.tolist())
            lengths = self._lengths[item.index]
            seconds -= 0 if lengths is None else float(lengths.sum())
        return tracked_indices

    def create_consumer(self) -> RowKeeper:
        """Return a new consumer, which collects the rows of one pass."""
        return RowKeeper(self.plan)

    def iterate_values(
        self, name: str, items: Sequence[HeldOutBatch]
    ) -> Iterator[tuple[HeldOutBatch, Values]]:
        """Yield each of `items` that has the target, with its values. A costly target uses all cores."""
        compute_values = partial(self.compute_values, name)
        parts = (
            map_in_threads(compute_values, items)
            if self.is_bounded(self.targets[name])
            else map(compute_values, items)
        )
        return ((item, part) for item, part in zip(items, parts, strict=True) if part is not None)

    def compute_values(self, name: str, item: HeldOutBatch) -> Values | None:
        """Return the target's validated values for one batch, or None where it doesn't apply."""
        try:
            values = self.targets[name].function(normalize_contents(item))
        except (KeyError, AttributeError) as error:
            if self.has_requested_targets or name not in TARGETS.list_plugin_names():
                raise
            # An installed target may take a label or the waveform for granted, but mustn't stop a run.
            self._notify(f"The installed probe target {name!r} doesn't apply here: {error!r}.")
            return None
        return (
            None
            if values is None
            else validate_values(values, len(item.utterances), f"The probe target {name!r}")
        )

    def sample_track(
        self, track: Track, item: HeldOutBatch, sample: LayerSample, classes: bool
    ) -> tuple[slice, Tensor]:
        """Return the slice of `sample` from this batch, and the track's (rows, dimensions) values there."""
        ends = self.plan.first_example[item.index : item.index + 2]
        row_slice = slice(*torch.searchsorted(sample.example, ends).tolist())
        times = get_frame_times(replace(sample, position=sample.position[row_slice]))
        return row_slice, interpolate_track(
            track, sample.example[row_slice] - ends[0], times, self._lengths[item.index], classes
        )

    def _compute_target_values(
        self, target: Target, frames: dict[FrameKey, LayerSample]
    ) -> TargetValues | None:
        """Compute the target batch by batch, and keep only its values at the sampled rows."""
        if target.tier:
            tokens = self.plan.tokens[target.tier].labels
            return TargetValues(target.measure or "accuracy", target.tier, {None: tokens[:, None].double()})
        items, labelled, value_format = self.extractor.batches, None, None
        if self.is_bounded(target):
            items = [item for item in items if item.index in self.tracked]
        for item, part in self.iterate_values(target.name, items):
            timed, values = isinstance(part, Track), part.values if isinstance(part, Track) else part
            dimensions = values.shape[1 + timed :].numel()
            if labelled is None:
                measure = target.measure or ("spearman" if values.is_floating_point() else "accuracy")
                labelled = TargetValues(measure, "frames" if timed else "utterances")
                value_format = timed, 1 if measure == "accuracy" else dimensions
                sizes: dict[FrameKey | None, int] = {
                    key: len(sample.example) for key, sample in frames.items()
                }
                dtype = torch.float64 if dimensions == 1 else torch.float32
                for key, size in (sizes if timed else {None: len(self.origins.utterances)}).items():
                    labelled.y[key] = torch.full((size, dimensions), torch.nan, dtype=dtype)
            if (timed, dimensions) != value_format:
                raise VoxlensError(
                    f"The probe target {target.name!r} has {dimensions} values at a time. Give as many "
                    "in every batch, and one for classes. Values that change over time go in a Track."
                )
            if not isinstance(part, Track):
                labelled.y[None][self.plan.first_example[item.index] :][: len(values)] = values.reshape(
                    -1, dimensions
                )
                continue
            for key, sample in frames.items():
                row_slice, frame_values = self.sample_track(
                    part, item, sample, labelled.measure == "accuracy"
                )
                labelled.y[key][row_slice] = frame_values
        return labelled

    def compute_labels(self, samples: Samples, names: Sequence[str] = ()) -> None:
        """Find the values of the named targets, or of all, at any rows that no earlier pass had."""
        frames = {
            _get_frame_key(layer_samples["frames"]): layer_samples["frames"]
            for layer_samples in samples.values()
            if "frames" in layer_samples
        }
        for name in names or list(self.targets):
            target, cached_labels = self.targets[name], self.target_values.get(name)
            if cached_labels is None or (
                cached_labels.level == "frames" and not set(frames) <= set(cached_labels.y)
            ):
                if (new_labels := self._compute_target_values(target, frames)) is None:
                    self._handle_missing_target(target)
                else:
                    self.target_values[name] = replace(
                        new_labels, y=(cached_labels.y if cached_labels else {}) | new_labels.y
                    )

    def get_labels(self, name: str, sample: LayerSample) -> Tensor:
        """Return the target's (rows, dimensions) values at a sample that `compute_labels` has seen."""
        labelled = self.target_values[name]
        if labelled.level == "frames":
            return labelled.y[_get_frame_key(sample)]
        return labelled.y[None][sample.position if self.targets[name].tier else sample.example]

    def get_class_names(self, name: str, codes: Tensor) -> np.ndarray:
        """Return the names of the target's class `codes`, or the codes if the batches don't name them."""
        target, indices = self.targets[name], codes.long().numpy()
        names: Sequence[str] = ()
        if target.tier:
            names = self.plan.tokens[target.tier].names
        elif target.label_name in self._labels:
            names = self.extractor.batches[0].contents.classes.get(target.label_name, ())
        return np.array(names)[indices] if indices.max(initial=0) < len(names) else indices

    def _get_times(self, name: str, sample: LayerSample, task: Task) -> np.ndarray:
        """Return the seconds to the center of each row's frame or token, or NaN for an utterance."""
        if "times" not in task.problem.cache:
            if tier := self.targets[name].tier:
                times = self.plan.tokens[tier]._times[sample.position[task.rows]].mean(1)
            elif task.metadata["level"] == "frames":
                times = get_frame_times(sample)[task.rows]
            else:
                times = torch.full((len(task.problem.y),), torch.nan)
            task.problem.cache["times"] = times.numpy()
        return np.asarray(task.problem.cache["times"])

    def get_task(self, name: str, sample: LayerSample) -> Task:
        """Return the target's task on a layer's sample. Layers with the same rows share it."""
        target, labelled, clock = self.targets[name], self.target_values[name], _get_frame_key(sample)
        # Scorers of one tier's tokens share their problem, and so what they have cached in it.
        task_key = (
            (target.tier, labelled.measure, target.unseen_speakers) if target.tier and target.scorer else name
        )
        if (task_key, clock) not in self._tasks:
            origins = self.origins[sample.example]
            self._tasks[task_key, clock] = build_task(
                target,
                labelled.measure,
                labelled.level,
                self.get_labels(name, sample),
                origins,
                sample.position,
                self.has_requested_targets,
                name in self._labels,
            )
        return self._tasks[task_key, clock]

    def read(
        self, samples: Samples, advance: Callable[[], object] = lambda: None, keep_fits: bool = False
    ) -> list[Reading]:
        """Return every score, by target and then by layer. Empties `samples`; calls `advance` per layer."""
        self.compute_labels(samples)
        readings: list[Reading] = []
        notices: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for layer in self.layers:
            with use_full_precision(self.extractor.device):
                readings += self._read_layer(layer, samples.pop(layer.name), notices, keep_fits)
            advance()
        for message, pairs in notices.items():
            names, layers = (", ".join(dict.fromkeys(part)) for part in zip(*pairs, strict=True))
            where = "" if len({layer for _, layer in pairs}) == len(self.layers) > 1 else f" of {layers}"
            self._notify(message.replace("{}", f"the {names} probe(s){where}", 1))
        if not readings and not notices:
            self._notify(
                "Probes have nothing to read. Give the batches' waveform or labels with `contents=`."
            )
        for reading in reversed(readings):
            self._metadata[reading.target] = reading.score.facts
        for reading in readings:  # Layers with different frames are grouped separately.
            if "confound" in reading.score.facts:
                self._metadata[reading.target] = reading.score.facts | self._metadata[reading.target]
        return sorted(readings, key=lambda reading: list(self.targets).index(reading.target))

    def _read_layer(
        self,
        layer: Layer,
        samples: dict[str, LayerSample],
        notices: dict[str, list[tuple[str, str]]],
        keep_fits: bool,
    ) -> Iterator[Reading]:
        designs: dict[bytes, Design] = {}
        error_messages = {level: _get_activation_error(sample.values) for level, sample in samples.items()}
        # A decoder's positions are tokens and have no times, so a default target that needs times is
        # skipped there without a notice.
        by_token = layer.tap.lengths is not None or layer.length_source is not None
        for name, target in self.targets.items():
            level = self.target_values[name].level
            if not self._applies_to(target, layer) or (
                level not in samples and by_token and not self.has_requested_targets
            ):
                continue
            try:
                if level not in samples:
                    raise ProbeSkippedError(_explain_missing_timing(layer))
                task = self.get_task(name, samples[level])
                if error_message := error_messages[level]:
                    raise ProbeSkippedError(error_message)
                reading = self._fit(target, samples[level], task, designs, keep_fits)
            except ProbeSkippedError as reason:
                if self.has_requested_targets or not isinstance(reason, ConstantTargetError):
                    notices[f"Left out: {{}}, since {reason}."].append((name, layer.name))
                continue
            if samples[level].values.numel() > LARGE_SAMPLE_SIZE:
                release_freed_memory()
            if level == "frames" and len(task.rows) < MIN_FRAMES_PER_UNIT * self.plan.widths[layer.name]:
                warning = f"Fewer than {MIN_FRAMES_PER_UNIT} positions a unit were there to fit {{}}."
                notices[f"{warning} More speech or `positions` may raise their scores."].append(
                    (name, layer.name)
                )
            if "confound" in task.metadata:
                self._notify(f"{task.metadata['confound']} Its scores support no finding.")
            yield reading

    def _fit(
        self, target: Target, sample: LayerSample, task: Task, designs: dict[bytes, Design], keep_fits: bool
    ) -> Reading:
        problem, measure, probe = task.problem, self.target_values[target.name].measure, None
        device, x = self.extractor.device, task.select_rows(sample.values)
        probes: list[Linear] | None = [] if keep_fits else None
        prediction: Tensor | None = None
        if target.scorer is not None or measure == "accuracy":
            designs.clear()  # A wide layer's design takes hundreds of megabytes.
        if target.scorer is not None:
            score = target.scorer(x, problem)
        elif measure == "accuracy":
            rows = x.to(device), problem.y.to(device), problem.folds.to(device)
            of_means = task.metadata["level"] == "utterances" and self.ridge is None
            predicted = classify_means(*rows, probes) if of_means else classify(*rows, self.ridge, probes)
            prediction = predicted.cpu()
            score = scores.accuracy(prediction, problem)
        else:
            key = task.metadata["level"].encode() + torch.cat([task.rows, problem.folds]).numpy().tobytes()
            if key not in designs or task.merged is not None:
                designs.clear()
                designs[key] = Design(x.to(device), problem.folds, self.ridge)
            design = designs[key]
            if measure == "itakura_saito":
                fits = design.fit_itakura_saito(problem.y)
                probe = design.unstandardize(fits[0])
            else:
                fits = design.fit_least_squares(problem.y)
            prediction = design.predict(fits, intercepts=measure != "spearman")
            score = getattr(scores, measure)(prediction, problem)
            if keep_fits:
                probes = [design.unstandardize(fit) for fit in fits]
                if measure == "spearman":  # One intercept for all folds changes no rank.
                    mean = problem.y.double().mean(0)
                    probes, prediction = [replace(fit, bias=mean) for fit in probes], prediction + mean
                if prediction.shape[1] > 1:  # These can take as much memory as the activations.
                    prediction = prediction.float() if self.has_requested_targets else None
        fit = None
        if probes:
            classes = None if task.codes is None else self.get_class_names(target.name, task.codes)
            fit = CrossValidation(
                task, probes, prediction, classes, self._get_times(target.name, sample, task)
            )
        score = replace(score, facts=task.metadata | score.facts)
        return Reading(target.name, sample.layer.name, score, probe, fit)

    def get_measures(self) -> dict[str, Measure]:
        """Return the description of each scored target, whose key is `probe/<target>`."""
        return {
            name: _build_measure(target, self._metadata[name])
            for name, target in self.targets.items()
            if name in self._metadata
        }


def _get_activation_error(x: Tensor) -> str | None:
    low, high = x.aminmax(dim=0) if len(x) else (x, x)
    if not (low.isfinite().all() and high.isfinite().all()):
        return "the activations aren't finite"
    return "the activations are constant" if torch.equal(low, high) else None


def _explain_missing_timing(layer: Layer) -> str:
    if layer.time_axis is None:
        return "a layer with no time axis can't be matched to a target that changes over time"
    return "matching positions to times takes the layer's hop. Give `hop=` or a Tap that has one"


def _build_measure(target: Target, metadata: dict[str, Any]) -> Measure:
    scale = SCALES[metadata["measure"]]
    rows = "frames" if metadata["level"] == "frames" else f"means of whole {metadata['level']}"
    source = f"{metadata['rows']:,} {rows}, from {metadata['utterances']:,} utterances"
    if "trained_on" in metadata:
        source += f" of which {metadata['trained_on']:,} are training ones"
    sentences = [target.about, f"It reads {source}."]
    if target.scorer is None:
        sentences.append(
            f"{scale.fit} is cross-validated in {metadata['folds']} folds, on {metadata['split']}."
        )
    if "classes" in metadata:
        rare = (
            f", without {metadata['classes_left_out']:,} that are too rare"
            if "classes_left_out" in metadata
            else ""
        )
        sentences.append(f"There are {metadata['classes']:,} classes{rare}.")
    sentences.append(metadata.get("confound", ""))
    return Measure(
        key=f"probe/{target.name}",
        label=target.label or target.name.replace("_", " ").capitalize(),
        kind="probe",
        by_layer=True,
        unit=target.unit or scale.unit,
        better=scale.better,
        limits=scale.limits,
        method=" ".join(filter(None, sentences)),
        facts=metadata,
    )
