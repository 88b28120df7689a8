import numpy as np
import pytest
import scipy.linalg
import torch

from voxlens.callbacks.tokens.cca import compute_held_out_pwcca


def score(x, y):
    rows = torch.arange(len(x))
    return compute_held_out_pwcca(x, y, rows % 5, rows % 20)


def make_correlated_pair(rows, correlations, units, seed=0):
    """Return x and a white y, whose dimension i has `correlations[i]` with one direction of x."""
    generator, r = torch.Generator().manual_seed(seed), torch.tensor(correlations)
    x, y = torch.randn(rows, units, generator=generator), torch.randn(rows, len(r), generator=generator)
    x[:, : len(r)] = r * y + (1 - r**2).sqrt() * x[:, : len(r)]
    return x @ (torch.eye(units) + torch.randn(units, units, generator=generator) / (2 * units**0.5)), y


def compute_reference_pwcca(x, y):
    """Compute PWCCA on all the rows, with weights from y."""
    x, y = ((matrix - matrix.mean(0)).double().numpy() for matrix in (x, y))
    bases = scipy.linalg.orth(x), scipy.linalg.orth(y, rcond=1e-5)
    _, correlations, rotation = np.linalg.svd(bases[0].T @ bases[1], full_matrices=False)
    weights = np.abs(rotation @ bases[1].T @ y).sum(1)
    return weights @ correlations / weights.sum()


def test_planted_correlations_are_recovered():
    assert score(*make_correlated_pair(20000, [0.9, 0.6, 0.3], 12)).value == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("units", [3, 20])
def test_with_many_rows_it_is_pwcca_weighted_by_the_narrower_side(units):
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(20000, generator=generator) ** 3 * 6).long()
    x = torch.randn(6, units, generator=generator)[labels] + 2 * torch.randn(
        20000, units, generator=generator
    )
    x, y = x * torch.arange(1, units + 1), torch.eye(6)[labels]
    expected = compute_reference_pwcca(*((x, y) if units > 6 else (y, x)))
    assert score(x, y).value == pytest.approx(expected, abs=0.005)


def test_noise_scores_zero_even_with_more_units_than_rows():
    estimate = score(*make_correlated_pair(200, [0.0] * 8, 300))
    assert abs(estimate.value) < estimate.half_width < 0.1


def test_a_target_in_the_layer_scores_one_and_a_constant_layer_zero():
    x, y = make_correlated_pair(500, [1.0] * 4, 10)
    assert score(x, y).value == pytest.approx(1, abs=1e-4)
    assert score(torch.ones_like(x), y).value == 0


def test_offsets_scales_and_dead_or_repeated_units_change_nothing():
    x, y = make_correlated_pair(2000, [0.8, 0.5], 8)
    changed = torch.cat([x[:, :4] * 1e10, x[:, 4:] + 1000, x[:, :2], torch.zeros(2000, 9)], 1)
    assert score(changed, y).value == pytest.approx(score(x, y).value, abs=1e-3)


def test_a_class_in_only_one_fold_does_not_lower_a_perfect_score():
    labels = torch.arange(1000) // 5 % 3
    labels[:250:5] = 3
    y = torch.eye(4)[labels]
    x = torch.cat([y, torch.randn(1000, 4, generator=torch.Generator())], 1)
    assert score(x, y).value == pytest.approx(1, abs=1e-4)


def test_intervals_cover_the_planted_value():
    trials = [score(*make_correlated_pair(1000, [0.85, 0.55], 5, seed)) for seed in range(50)]
    assert sum(abs(trial.value - 0.7) <= trial.half_width for trial in trials) >= 44
