import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

from voxlens.callbacks.similarity import heldout_svcca, svcca, svcca_interval, svcca_null
from voxlens.core.errors import VoxlensError


def generate_ar1(rng, utterances, frames, units, coefficient):
    """Return stationary AR(1) signals of unit variance, with shape (utterances * frames, units)."""
    noise = rng.normal(size=(utterances, frames, units))
    noise[:, 1:] *= np.sqrt(1 - coefficient**2)
    return lfilter([1], [1, -coefficient], noise, axis=1).reshape(-1, units)


def test_the_null_matches_the_score_of_independent_autocorrelated_signals():
    rng = np.random.default_rng(0)
    utterances = np.repeat(np.arange(24), 200)
    nulls, independent, shuffled = [], [], []
    for _ in range(6):
        x, noise, other = (generate_ar1(rng, 24, 200, 16, 0.99) for _ in range(3))
        y = 0.9 * x + np.sqrt(0.19) * noise
        nulls.append(svcca_null(x, y, utterances))
        independent.append(svcca(x, other))
        shuffled.append(svcca(x, rng.permutation(y)))
    assert np.mean(nulls) == pytest.approx(np.mean(independent), abs=0.025)
    assert np.mean(shuffled) < np.mean(independent) / 4


@pytest.mark.parametrize(
    "correlations", [[0.3] * 8, [0.6] * 8, [0.9] * 8, [0.9, 0.7, 0.5, 0.3, 0.1, 0, 0, 0]]
)
def test_intervals_cover_the_true_value_at_about_their_stated_rate(correlations):
    rng, r = np.random.default_rng(0), np.array(correlations)
    utterances = np.repeat(np.arange(30), 60)
    intervals = []
    for _ in range(50):
        x, noise = (generate_ar1(rng, 30, 60, 8, 0.8) for _ in range(2))
        y = r * x + np.sqrt(1 - r**2) * noise
        intervals.append(svcca_interval(x, y, utterances))
    assert np.mean([interval.low <= r.mean() <= interval.high for interval in intervals]) >= 0.9
    assert np.mean([interval.high - interval.low for interval in intervals]) < 0.15
    assert abs(np.mean([interval.corrected for interval in intervals]) - r.mean()) < 0.01


def test_independent_signals_score_zero_on_held_out_folds():
    rng = np.random.default_rng(0)
    x, y = (generate_ar1(rng, 40, 100, 16, 0.95) for _ in range(2))
    utterances = np.repeat([f"utterance {n}" for n in range(40)], 100)
    assert svcca(x, y) > 0.15
    assert abs(heldout_svcca(x, y, utterances)) < 0.06
    assert svcca_interval(x, y, utterances).low == 0
    assert heldout_svcca(x, x @ rng.normal(size=(16, 16)), utterances, variance=1) == pytest.approx(1)


def test_controls_need_several_utterances():
    x, y = np.random.default_rng(0).normal(size=(2, 300, 4))
    with pytest.raises(VoxlensError, match="5 utterances"):
        svcca_interval(x, y, np.arange(300) % 3)
    with pytest.raises(VoxlensError, match="over half"):
        svcca_null(x, y, np.zeros(300))


@pytest.mark.parametrize("name", ["8 units at 0.6", "16 unrelated units"])
def test_the_controls_and_the_paired_difference_are_covered_too(name):
    benchmark = runpy.run_path(Path(__file__).parents[4] / "benchmarks/svcca_coverage.py")
    coverage_rates, _ = benchmark["coverage"](benchmark["CASES"][name], 30)
    assert min(coverage_rates.values()) >= 0.9


def test_the_estimate_barely_depends_on_the_amount_of_speech():
    rng, r = np.random.default_rng(0), np.linspace(0.9, 0, 48)
    x, noise = (generate_ar1(rng, 160, 100, 48, 0.9) for _ in range(2))
    y, utterances = r * x + np.sqrt(1 - r**2) * noise, np.repeat(np.arange(160), 100)
    few, many = (svcca_interval(x[:n], y[:n], utterances[:n]).corrected for n in (4000, 16000))
    assert abs(few - many) < 0.015 < svcca(x[:4000], y[:4000]) - svcca(x, y)


def test_the_estimate_is_continuous_at_the_variance_threshold():
    rng, utterances = np.random.default_rng(0), np.arange(8000) // 100
    x, noise = np.linalg.qr(rng.normal(size=(8000, 8)))[0].T.reshape(2, 4, -1).swapaxes(1, 2)
    y = np.hstack([0.8 * x[:, :3] + 0.6 * noise[:, :3], noise[:, 3:]])
    pairs = [
        (x * scale, y * scale)
        for variance_fraction in (0.00995, 0.01005)
        for scale in [np.sqrt([0.33, 0.33, 0.33, variance_fraction])]
    ]
    uncorrected, intervals = (
        [svcca(*pair) for pair in pairs],
        [svcca_interval(*pair, utterances) for pair in pairs],
    )
    assert uncorrected == pytest.approx([0.8, 0.6], abs=0.01)
    assert abs(intervals[0].corrected - intervals[1].corrected) < 0.015
    assert all(interval.low < 0.605 for interval in intervals)
    assert all(interval.high > 0.795 for interval in intervals)
