"""The spread between draws of a control, on scores whose distribution is known."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from voxlens.callbacks.statistics.controls import MAX_DRAWS, MIN_DRAWS, ControlSpread, widen_interval
from voxlens.core.jackknife import Jackknife
from voxlens.core.results import Estimate

FOLD_COUNT = 20


def draw_score(generator, draw_deviation, mean=0.0):
    """The mean over folds of a network's own level plus sampling noise, whose standard error is 0.01."""
    folds = (
        mean
        + draw_deviation * generator.normal()
        + 0.01 * FOLD_COUNT**0.5 * generator.normal(size=FOLD_COUNT)
    )
    return Jackknife.from_ratio(torch.from_numpy(folds), torch.ones(FOLD_COUNT))


def estimate_gain(generator, draw_deviation, effect=0.0):
    gain = (
        draw_score(generator, draw_deviation, effect) - draw_score(generator, draw_deviation)
    ).to_estimate()
    spread = ControlSpread()
    spread.collect(
        {"row": gain}, lambda index, keys: {"row": draw_score(generator, draw_deviation).to_estimate()}
    )
    return widen_interval(gain, spread.compute_half_width("row")), spread.histories["row"].attempt_count


@pytest.mark.parametrize("draw_deviation", [0, 0.01, 0.1])
def test_the_interval_of_a_null_gain_covers_zero_whatever_the_spread(draw_deviation):
    generator = np.random.default_rng(0)
    gains = [estimate_gain(generator, draw_deviation)[0] for _ in range(200)]
    assert sum(gain.low <= 0 <= gain.high for gain in gains) >= 184


def test_a_large_effect_is_detected_and_stops_the_draws_early():
    generator = np.random.default_rng(0)
    results = [estimate_gain(generator, 0.01, effect=0.5) for _ in range(20)]
    assert all(gain.low > 0.3 for gain, _ in results)
    assert max(draw_count for _, draw_count in results) < MAX_DRAWS


def test_without_sampling_noise_the_half_width_is_a_prediction_interval():
    spread, values = ControlSpread(), [0.1, 0.4, 0.2, 0.5]
    for value in values:
        spread.add("row", Estimate(value, replicates=(value,) * 5))
    expected = stats.t.ppf(0.975, 3) * np.std(values, ddof=1)
    assert spread.compute_half_width("row") == pytest.approx(expected * 2**0.5)
    assert spread.compute_half_width("row", averaged_draws=4) == pytest.approx(expected * 1.25**0.5)


def test_a_control_that_cannot_be_scored_leaves_no_interval():
    spread, gain = ControlSpread(), Estimate(0.5, 0.4, 0.6)
    spread.collect({"row": gain}, lambda index, keys: {})
    assert spread.histories["row"].attempt_count < MIN_DRAWS
    assert not widen_interval(gain, spread.compute_half_width("row")).has_interval


@pytest.mark.parametrize(("limits", "expected"), [((0, 1), 1), ((0, math.inf), 1.4), (None, 1.4)])
def test_a_widened_interval_stays_within_the_range_of_a_difference(limits, expected):
    assert widen_interval(Estimate(0.9, 0.6, 1.2), 0.4, limits).high == pytest.approx(expected)
