"""Linear probes, ABX and held-out CCA of each layer, as one analysis."""

import copy
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from voxlens.callbacks.activations import Activation, ActivationExtractor, Layer, LayerSample
from voxlens.callbacks.analysis import Analysis, AnalysisContext
from voxlens.callbacks.probes.baseline import score_log_mel
from voxlens.callbacks.probes.prober import Prober, Reading, get_required_speech
from voxlens.callbacks.probes.rows import MAX_UNITS, POSITIONS, Samples
from voxlens.callbacks.probes.scores import compute_gain
from voxlens.callbacks.probes.targets import LIVE, TargetLike
from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError
from voxlens.core.fitted_probes import BASELINE
from voxlens.core.results import TRAINED, Estimate, ResultTable, RowKey

METRIC = "probe"


def list_targets(targets: TargetLike | Iterable[TargetLike]) -> list[Any]:
    """Return one target, or several, as a list."""
    return list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]


class ProbeAnalysis(Analysis):
    """Scores each target on each layer. Offline, it also scores log-mel frames as a baseline.

    Args:
        targets, positions, max_units, ridge: As for the `Probes` callback.
        defaults: The built-in targets that are read if `targets` is None.
        excluded_taps: The names of the extractor's taps that are not probed.

    Attributes:
        prober: The targets, rows and splits.
        readings: On rank 0, the scores and probes of the last pass.
        keeps_fits: Whether a pass at the trained weights keeps its probes and predictions.
        fitted_readings: On rank 0, the readings of that pass that have them.
        frame_positions: On rank 0, the last pass's frame rows by layer, without their values.
    """

    def __init__(
        self,
        targets: Sequence[TargetLike] | None = None,
        positions: int = POSITIONS,
        max_units: int = MAX_UNITS,
        ridge: float | None = None,
        defaults: Sequence[str] = LIVE,
        excluded_taps: Collection[str] = (),
    ) -> None:
        if positions < 1 or max_units < 1 or (ridge is not None and not ridge >= 0):
            raise VoxlensError(
                "The probes' `positions` and `max_units` must be positive, and `ridge` 0 or more: got "
                f"positions={positions}, max_units={max_units}, ridge={ridge}."
            )
        self.targets = None if targets is None else list_targets(targets)
        self.positions, self.max_units, self.ridge = positions, max_units, ridge
        self.defaults, self.excluded_taps = defaults, excluded_taps
        self.readings: list[Reading] = []
        self.keeps_fits, self.fitted_readings = False, list[Reading]()

    def get_data_requirement(self, layers: Sequence[Layer]) -> DataRequirement:
        return get_required_speech(layers, self.positions, self.max_units)

    def setup(self, context: AnalysisContext) -> None:
        super().setup(context)
        layers = [layer for layer in self.extractor.layers if layer.tap.name not in self.excluded_taps]
        self.prober = Prober(
            self.extractor, self.targets, self.positions, self.max_units, self.ridge, self.defaults, layers
        )

    def copy_for_draws(self, extractor: ActivationExtractor) -> Self:
        analysis = copy.copy(self)
        analysis.context = replace(self.context, extractor=extractor, is_offline=False)
        if extractor.batches is self.extractor.batches:
            return analysis
        tiers = {
            tier for batch in extractor.batches for tier, rows in batch.contents.segments.items() if any(rows)
        }
        targets = [
            replace(target, sample_rate_only=False)
            for target in self.prober.targets.values()
            if target.tier is None or target.tier in tiers
        ]
        positions = math.ceil(self.positions * len(extractor.batches) / len(self.extractor.batches))
        analysis.prober = Prober(
            extractor, targets, positions, self.max_units, self.ridge, layers=self.prober.layers
        )
        analysis.prober.has_requested_targets = (
            False  # A subset may lack a target's labels, which is no error.
        )
        return analysis

    def reset(self) -> None:
        self._keeper = self.prober.create_consumer()
        self._samples: Samples | None = None

    def update(self, activation: Activation) -> None:
        self._keeper.update(activation)

    def gather_samples(self) -> Samples:
        """Return the rows of the pass from all ranks, which must all call it. Rank 0 also labels them."""
        if self._samples is None:
            self._samples = self._keeper.gather()
            if self.extractor.ranks.rank == 0 and self.context.selection is None:
                self.prober.compute_labels(self._samples)
        return self._samples

    def gather_frames(self) -> dict[str, LayerSample]:
        """Return the frame rows of `gather_samples`, by layer. Call it before `compute`, which frees them."""
        return {
            name: levels["frames"] for name, levels in self.gather_samples().items() if "frames" in levels
        }

    def compute(self) -> ResultTable:
        samples, context, table = self.gather_samples(), self.context, ResultTable()
        if self.extractor.ranks.rank > 0:
            samples.clear()
            return table
        prober = self.prober
        self.frame_positions = {
            name: replace(rows, values=torch.empty(0)) for name, rows in self.gather_frames().items()
        }
        if context.selection is not None:
            targets, layers = (
                {getattr(key, part) for key in context.selection} for part in ("target", "layer")
            )
            prober = prober.restrict(targets, layers)
        with context.show_progress(f"Probing {len(prober.layers)} layer(s)", len(prober.layers)) as advance:
            keep_fits = self.keeps_fits and context.condition == TRAINED
            self.readings = prober.read(samples, advance, keep_fits)
        if keep_fits:
            self.fitted_readings = [reading for reading in self.readings if reading.fit]
        samples.clear()
        table.measures = list(prober.get_measures().values())
        for reading in self.readings:
            key = RowKey(METRIC, reading.target, reading.layer)
            table.rows[key] = reading.score
            table.add(METRIC, reading.score.chance, target=key.target, layer=key.layer, condition="chance")
            if reading.score.parts:
                table.series[key] = list(reading.score.parts)
        if context.is_offline and context.condition == TRAINED:
            scored = list(dict.fromkeys(reading.target for reading in self.readings))
            for reading in score_log_mel(prober, scored, self.positions, self.max_units):
                table.add(METRIC, reading.score, target=reading.target, condition=BASELINE)
        return table

    def subtract(self, score: Estimate, control: Estimate) -> Estimate:
        return compute_gain(score, control)
