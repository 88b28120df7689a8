"""Measure how often SVCCA's 95% intervals cover the truth, on simulated layers of known similarity.

python benchmarks/svcca_coverage.py [--trials 200]

Units are slow autoregressive signals. Each of x's has a set correlation with one of y's, so the canonical
correlations are known. A second y gives the unrelated control, and with it the paired difference.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from scipy.signal import lfilter

from voxlens.callbacks.similarity.pairs import ActivationMatrix, score_pair
from voxlens.callbacks.statistics.folds import assign_folds

KEYS = ("svcca", "svcca_seed", "svcca_gap", "svcca_null")


@dataclass(frozen=True)
class Case:
    correlations: np.ndarray
    utterances: int = 40
    frames: int = 100
    autocorrelation: float = 0.9
    """The correlation between neighboring frames."""
    decay: float = 1.0
    """The ratio between the standard deviations of neighboring units."""
    control: float = 1.0
    """The unrelated control's correlations, as a fraction of the layer's."""

    def get_true_values(self) -> dict[str, float]:
        variances = self.decay ** (2 * np.arange(len(self.correlations)))
        value = self.correlations[: 1 + (variances.cumsum() < 0.99 * variances.sum()).sum()].mean()
        return dict(zip(KEYS, (value, self.control * value, (1 - self.control) * value, 0.0), strict=True))

    def measure(self, rng: np.random.Generator) -> dict[str, float]:
        noise = rng.normal(size=(3, self.utterances, self.frames, len(self.correlations)))
        noise[:, :, 1:] *= np.sqrt(1 - self.autocorrelation**2)
        x, *independent_signals = lfilter([1], [1, -self.autocorrelation], noise, axis=2)
        pairs = zip((self.correlations, self.control * self.correlations), independent_signals, strict=True)
        layers = [x, *(r * x + np.sqrt(1 - r**2) * independent_signal for r, independent_signal in pairs)]
        utterances = torch.arange(self.utterances).repeat_interleave(self.frames)
        scale, cpu = self.decay ** np.arange(x.shape[2]), torch.device("cpu")
        current, initial, unrelated = (
            ActivationMatrix(
                torch.tensor(layer * scale).flatten(0, 1)[:, None],
                utterances,
                assign_folds(utterances),
                0.99,
                cpu,
            )
            for layer in layers
        )
        return score_pair(current, initial, [], unrelated).to_metrics()


CASES = {
    "8 units at 0.3": Case(np.full(8, 0.3), 30, 60, 0.8),
    "8 units at 0.6": Case(np.full(8, 0.6), 30, 60, 0.8, control=0.5),
    "8 units at 0.9, 12 utterances": Case(np.full(8, 0.9), 12, 60, 0.8, control=0.5),
    "8 units from 0.9 to 0": Case(np.array([0.9, 0.7, 0.5, 0.3, 0.1, 0, 0, 0]), 30, 60, 0.8),
    "1 unit at 0.5": Case(np.array([0.5]), control=0.5),
    "16 unrelated units": Case(np.zeros(16), autocorrelation=0.95),
    "32 units at 0.1": Case(np.full(32, 0.1), autocorrelation=0.8),
    "32 units at 0.3": Case(np.full(32, 0.3), control=0.0),
    "32 units, 4 at 0.9": Case(np.array([0.9] * 4 + [0] * 28)),
    "48 units from 0.9 to 0": Case(np.linspace(0.9, 0, 48), 64, control=0.9),
    "The same, 22 of them in the 99%": Case(np.linspace(0.9, 0, 48), 64, decay=0.9),
}


def coverage(case: Case, trials: int) -> tuple[dict[str, float], list[dict[str, float]]]:
    """Return the fraction of trials whose interval covers the truth, by key, and each trial's values."""
    rng, truth = np.random.default_rng(0), case.get_true_values()
    trial_values = [case.measure(rng) for _ in range(trials)]
    covered = {
        key: [values[f"{key}_low"] <= truth[key] <= values[f"{key}_high"] for values in trial_values]
        for key in KEYS
    }
    return {key: float(np.mean(is_covered)) for key, is_covered in covered.items()}, trial_values


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    print(f"{'':34}{'truth':>7}{'mean':>7}{'plain':>7}{'width':>7}  coverage of {', '.join(KEYS)}")
    for name, case in CASES.items():
        fractions, trial_values = coverage(case, trials)
        mean = {key: np.mean([values[key] for values in trial_values]) for key in trial_values[0]}
        numbers = (
            case.get_true_values()["svcca"],
            mean["svcca"],
            mean["svcca_plain"],
            mean["svcca_high"] - mean["svcca_low"],
        )
        cells = [f"{number:7.3f}" for number in numbers] + [
            f"{fraction:7.1%}" for fraction in fractions.values()
        ]
        print(f"{name:34}{''.join(cells)}", flush=True)
