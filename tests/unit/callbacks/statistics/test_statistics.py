import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from voxlens.callbacks.statistics.folds import assign_folds
from voxlens.callbacks.statistics.moments import CovarianceSums
from voxlens.callbacks.statistics.positions import PositionSampler
from voxlens.core.jackknife import Jackknife


def test_the_jackknife_of_a_mean_is_students_interval():
    x = torch.randn(10, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    estimate = Jackknife.from_ratio(x, torch.ones(10))
    bounds = estimate.value - estimate.half_width, estimate.value + estimate.half_width
    assert bounds == pytest.approx(stats.ttest_1samp(x, 0).confidence_interval())


def test_the_jackknife_removes_the_bias_of_a_variance():
    x = np.random.default_rng(0).normal(size=10)
    replicates = torch.tensor([np.delete(x, i).var() for i in range(10)])
    assert Jackknife(x.var(), replicates, torch.ones(10)).corrected == pytest.approx(x.var(ddof=1))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(1, 199))
def test_covariance_sums_equal_numpys_on_any_folds(seed, split_index):
    rng = np.random.default_rng(seed)
    x, folds = torch.tensor(rng.normal(1000, size=(200, 5))), torch.tensor(rng.integers(4, size=200))
    sums = (
        CovarianceSums()
        .add(x[:split_index], fold=folds[:split_index])
        .merge(CovarianceSums().add(x[split_index:], fold=folds[split_index:]))
    )
    covariance = sums.compute_covariance(sums.folds != 2)
    np.testing.assert_allclose(
        covariance.scatter / covariance.count, np.cov(x[folds != 2].T, bias=True), atol=1e-9
    )
    np.testing.assert_allclose(covariance.mean, x[folds != 2].mean(0))


def test_folds_never_split_a_group_and_balance_each_stratum():
    groups = torch.arange(120) // 3
    folds = assign_folds(groups * 7, 5, strata=groups // 10)
    assert torch.equal(folds[::3].repeat_interleave(3), folds)
    assert all(stratum.bincount().tolist() == [6] * 5 for stratum in folds.split(30))


def test_positions_are_proportional_to_durations_and_aperiodic():
    sampler = PositionSampler([torch.tensor([3.0, 1.0])], 400)
    rows, positions = sampler.choose(0, torch.tensor([3000, 1000]))
    assert rows.bincount().tolist() == [300, 100]
    assert positions[rows == 1].max() < 1000
    assert (positions % 10).bincount().min() > 20
