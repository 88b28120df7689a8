"""Validation during training, which scores mel-cepstra without synthesis and reports collapse."""

import logging
from collections.abc import Iterable

import numpy as np

from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.conversion.evaluation import (
    MIN_VARIANCE_RATIO,
    ConversionScores,
    Convert,
    DirectionTotals,
    EvaluationSet,
)
from voxlens.zoo.conversion.frames import normalize_mcep

log = logging.getLogger("voxlens")
MIN_WARNING_STEP = 100  # Before this step, the network is too close to its initialization to warn about.
COLLAPSE_PENALTY_DB = 20  # Added to the distance of output that is flat or ignores the input.
DISTANCE_KEYS = {"mcd": "distance", "mcd_nearest": "distance_nearest"}
COLLAPSE_THRESHOLDS = {
    "variance_ratio": (MIN_VARIANCE_RATIO, "the output varies far less than the target's speech"),
    "input_correlation": (0.3, "the output ignores the input"),
    "target_effect": (0.01, "the output ignores the target speaker"),
}
Totals = dict[tuple[str, str, str], DirectionTotals]


class Validation:
    """Accumulates one validation epoch. The baselines never change, so they are scored once."""

    def __init__(self, data: SpeechData, convert: Convert) -> None:
        self.dataset, self.convert = EvaluationSet(data, "val", max_targets=3), convert
        self.monitor = DISTANCE_KEYS[self.dataset.distortion]
        self.baselines: Totals = {}
        self.collapsed: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        self.scores = ConversionScores(self.dataset)
        self.diagnostics: dict[str, list[float]] = {"input_correlation": [], "target_effect": []}

    def add(self, row: int) -> None:
        """Convert and score one validation utterance."""
        dataset, source = self.dataset, self.dataset.batcher.utterances[row].speaker
        frames, voice, outputs = dataset.get_frames(row), dataset.voices[source], []
        for target in dataset.targets[source]:
            versions = dataset.convert_row(row, target, self.convert)
            for system in [""] if self.baselines else versions:
                self.scores.add(system, row, target, versions[system])
            outputs.append(normalize_mcep(versions[""], dataset.data.summary.voices[target]))
        if len(outputs) == 1:
            outputs.append(normalize_mcep(self.convert(frames, voice, source), voice))
        # Any conversion that keeps the words also keeps the level and the coarse spectral shape, c0 to c2.
        x, y = ((z[:, :3] - z[:, :3].mean(0)).ravel() for z in (normalize_mcep(frames, voice), outputs[0]))
        self.diagnostics["input_correlation"].append(x @ y / (np.linalg.norm(x) * np.linalg.norm(y) + 1e-9))
        self.diagnostics["target_effect"].append(np.abs(outputs[0] - outputs[1]).mean())

    def merge(self, states: Iterable[tuple[Totals, dict[str, list[float]]]]) -> None:
        """Replace this rank's totals and diagnostics with those of all ranks."""
        self._reset()
        for totals, diagnostics in states:
            for key, direction_totals in totals.items():
                self.scores.totals[key].merge(direction_totals)
            for name, values in diagnostics.items():
                self.diagnostics[name] += values

    def finish(self, step: int, is_sanity_check: bool = False) -> dict[str, float]:
        """Return the epoch's scores and reset. A sanity check stores no baselines and logs no warning."""
        if not (is_sanity_check or self.baselines):
            self.baselines = {key: totals for key, totals in self.scores.totals.items() if key[0]}
        self.scores.totals |= self.baselines
        results = self.scores.compute(by_direction=False) | {"paired": self.dataset.paired_fraction}
        results |= {name: float(np.mean(values)) for name, values in self.diagnostics.items()}
        failed = {name for name, (low, _) in COLLAPSE_THRESHOLDS.items() if not results.get(name, 0) >= low}
        penalty = COLLAPSE_PENALTY_DB if failed - {"target_effect"} else 0
        # Oversmoothing lowers MCD by 2 or 3 dB at most, and raises the modulation distance by far more.
        for key in DISTANCE_KEYS.keys() & results.keys():
            results[DISTANCE_KEYS[key]] = results[key] + results.get("modulation_distance", 0) + penalty
        collapsed = set() if is_sanity_check or step < MIN_WARNING_STEP else failed
        for name in sorted(collapsed - self.collapsed):
            symptom = COLLAPSE_THRESHOLDS[name][1]
            log.warning(f"Collapse at step {step}: {symptom} (val/{name} is {results.get(name, 0):.3f}).")
        self.collapsed = collapsed
        self._reset()
        return dict(sorted(results.items()))
