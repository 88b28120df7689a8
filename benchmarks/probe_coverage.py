"""Measure how often the probes' 95% intervals cover the truth, on layers with a planted signal.

    python benchmarks/probe_coverage.py [--trials 200]

Each trial draws new speech, and runs the probes' own splits, fits and intervals on it. The truth is what a
probe that is fitted on that much speech scores on a far larger set, averaged over such fits. It comes from
scikit-learn and SciPy. Frames within an utterance are correlated, and some utterances are noisier.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from scipy import signal, stats
from sklearn.linear_model import LogisticRegression, RidgeCV

from voxlens.callbacks.probes import scores
from voxlens.callbacks.probes.classifiers import classify, classify_means
from voxlens.callbacks.probes.problems import build_task
from voxlens.callbacks.probes.regression import Design
from voxlens.callbacks.probes.split import Origins
from voxlens.callbacks.probes.targets import Target

UNITS = 8


@dataclass(frozen=True)
class Case:
    measure: str
    level: str
    strength: float
    """The signal's standard deviation in one unit, against noise of 1."""

    @property
    def size(self) -> tuple[int, int]:
        """Utterances, and rows in each."""
        return (40, 50) if self.level == "frames" else (120, 1)


def simulate_layers(case, utterances, rng):
    """Return (rows, units) activations at the planted strength and at half of it, and the (rows,) target."""
    frames = case.size[1]
    white_noise = rng.normal(size=(1 + UNITS, utterances, frames + 20))
    autocorrelated = signal.lfilter([0.6], [1, -0.8], white_noise)[..., 20:] + 0.3 * rng.normal(
        size=(1 + UNITS, utterances, 1)
    )
    hidden, noise = (
        autocorrelated[0],
        np.moveaxis(autocorrelated[1:], 0, -1) * rng.uniform(0.7, 1.3, (utterances, 1, 1)),
    )
    planted = case.strength * hidden[..., None] * np.eye(UNITS)[0]
    y = np.digitize(hidden, [-0.45, 0.45]) if case.measure == "accuracy" else hidden
    return (noise + planted).reshape(-1, UNITS), (noise + planted / 2).reshape(-1, UNITS), y.ravel()


def estimate_true_scores(case, rng, fits=30):
    """Return the score at the planted strength, and its gain over the score at half of it."""
    estimates = []
    for _ in range(fits):
        *layers, y = simulate_layers(case, case.size[0] * 3 // 4, rng)
        *test_layers, test_y = simulate_layers(case, 10_000 // case.size[1], rng)
        if case.measure == "accuracy":
            estimates.append(
                [
                    LogisticRegression().fit(x, y).score(test_x, test_y)
                    for x, test_x in zip(layers, test_layers, strict=True)
                ]
            )
        else:
            predictions = [
                RidgeCV().fit(x, y).predict(test_x) for x, test_x in zip(layers, test_layers, strict=True)
            ]
            estimates.append([stats.spearmanr(prediction, test_y)[0] for prediction in predictions])
    strong, weak = np.mean(estimates, 0)
    return strong, strong - weak


def run_trial(case, rng):
    """Return voxlens's estimates of the score and the gain."""
    *layers, y = map(torch.from_numpy, simulate_layers(case, case.size[0], rng))
    utterances = torch.arange(case.size[0]).repeat_interleave(case.size[1])
    origins = Origins(utterances, utterances, torch.full_like(utterances, -1), utterances < 0)
    task = build_task(
        Target("planted"), case.measure, case.level, y[:, None].double(), origins, utterances * 0 + 1, True
    )
    problem, estimates, fit = task.problem, [], classify if case.level == "frames" else classify_means
    for layer in layers:
        x = task.select_rows(layer.float())
        if case.measure == "accuracy":
            estimates.append(scores.accuracy(fit(x, problem.y, problem.folds), problem))
        else:
            design = Design(x, problem.folds)
            estimates.append(
                scores.spearman(
                    design.predict(design.fit_least_squares(problem.y), intercepts=False), problem
                )
            )
    return estimates[0], scores.compute_gain(*estimates)


def coverage(case, trials, fits=30):
    """Return (true value, covering fraction, mean interval width) for the score and for the gain."""
    rng = np.random.default_rng(0)
    true_scores = estimate_true_scores(case, rng, fits)
    estimates = zip(*(run_trial(case, rng) for _ in range(trials)), strict=True)
    return [
        (
            value,
            np.mean([score.low <= value <= score.high for score in trial_scores]),
            np.mean([score.high - score.low for score in trial_scores]),
        )
        for value, trial_scores in zip(true_scores, estimates, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    print("| Score | Rows | Signal | Truth | Covered | Width | True gain | Covered | Width |")
    print("|---" * 9 + "|")
    for measure in ("accuracy", "spearman"):
        for level in ("frames", "utterances"):
            for strength in (0.0, 0.3, 1.0, 3.0):
                estimates = coverage(Case(measure, level, strength), trials)
                cells = " | ".join(
                    f"{true_score:.2f} | {covered:.1%} | {width:.2f}"
                    for true_score, covered, width in estimates
                )
                print(f"| {measure} | {level} | {strength:g} | {cells} |", flush=True)
