import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

from voxlens.callbacks.probes import classifiers
from voxlens.callbacks.probes.regression import Design, fit_nested_weights


def make_folds(x):
    return torch.arange(len(x)) % 4


def predict_held_out(x, y, ridge=0.0):
    design = Design(x, make_folds(x), ridge)
    return design.predict(design.fit_least_squares(y)).numpy()


def predict_with_sklearn(model, x, y):
    return cross_val_predict(
        model, scale((x.double() - x[0]).numpy()), y.numpy(), cv=PredefinedSplit(make_folds(x).numpy())
    )


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.sampled_from([1e-6, 1.0, 1e10]), st.sampled_from([0, 1000]))
def test_least_squares_at_any_scale_with_dead_and_repeated_units(units, size, shift):
    torch.manual_seed(units)
    x = (torch.randn(200, units) + shift) * size
    y = torch.randn(200, 3).double() + x[:, :1] / size
    degenerate = torch.cat([x, x[:, :1], torch.full((200, 2), 0.1)], 1)
    np.testing.assert_allclose(
        predict_held_out(degenerate, y), predict_with_sklearn(Ridge(0), x, y), atol=1e-6
    )


@pytest.mark.parametrize("units", [5, 100])
def test_a_fixed_penalty_is_scikit_learns_ridge_with_more_units_than_rows_too(units):
    torch.manual_seed(0)
    x, y = torch.randn(40, units) * torch.rand(units), torch.randn(40, 2).double()
    np.testing.assert_allclose(
        predict_held_out(x, y, 0.5), predict_with_sklearn(Ridge(0.5 * 30), x, y), atol=1e-6
    )


def test_the_selected_penalty_beats_least_squares_on_few_rows_and_vanishes_on_exact_targets():
    torch.manual_seed(0)
    x, weights = torch.randn(240, 100).double(), torch.randn(100, 1).double() / 10
    y = x @ weights + 2 * torch.randn(240, 1)
    ridge_error, least_squares_error = (
        np.square(predict_held_out(x, y, ridge) - y.numpy()).mean() for ridge in (None, 0.0)
    )
    assert ridge_error < 0.6 * least_squares_error
    np.testing.assert_allclose(predict_held_out(x, x @ weights, None), x @ weights, atol=1e-6)


@pytest.mark.parametrize("ridge", [None, 0.0])
def test_a_folds_labels_do_not_affect_its_predictions(ridge):
    torch.manual_seed(0)
    x = torch.randn(120, 20)
    y = (x[:, :1] + torch.randn(120, 1)).double()
    fold_mask = make_folds(x) == 2
    changed = torch.where(fold_mask[:, None], 10 * torch.randn(120, 1), y)
    np.testing.assert_allclose(
        predict_held_out(x, y, ridge)[fold_mask], predict_held_out(x, changed, ridge)[fold_mask], atol=1e-9
    )


def make_activations(kind, rows=2400, units=24, classes=6):
    """Return activations and labels on which a linear discriminant or an unconverged fit is inaccurate."""
    torch.manual_seed(0)
    y = torch.multinomial(1 / torch.arange(1.0, classes + 1), rows, replacement=True)
    means, noise = torch.randn(classes, units) / 2, torch.randn(rows, units)
    x = {
        "outliers": means[y] + noise * torch.where(torch.rand(rows, 1) < 0.05, 30, 1),
        "unequal variances": (means[y] + noise * (0.3 + y[:, None] / 2)).relu().square(),
        "collinear means": torch.cat([y[:, None] + 0.2 * noise[:, :1], noise], 1),
        "large common component": means[y] + noise + 5 * torch.randn(rows, 1),
        "large scale and offset": (means[y] + noise + 1000) * 1e10,
    }[kind]
    return x, y


@pytest.mark.parametrize(
    "kind",
    ["outliers", "unequal variances", "collinear means", "large common component", "large scale and offset"],
)
def test_accuracy_is_that_of_scikit_learns_logistic_regression(kind):
    x, y = make_activations(kind)
    expected = (predict_with_sklearn(LogisticRegression(max_iter=500), x, y) == y.numpy()).mean()
    assert (classifiers.classify(x, y, make_folds(x)) == y).double().mean() == pytest.approx(
        expected, abs=0.015
    )


def test_the_approximations_for_large_fits_preserve_accuracy(monkeypatch):
    x, y = make_activations("unequal variances", 8000, 48, 20)
    expected = float((classifiers.classify(x, y, make_folds(x)) == y).double().mean())
    monkeypatch.setattr(classifiers, "LARGE", 0)
    assert (classifiers.classify(x, y, make_folds(x)) == y).double().mean() == pytest.approx(
        expected, abs=0.01
    )


def test_a_discriminant_with_little_shrinkage_is_scikit_learns():
    x, y = make_activations("outliers")
    predicted = classifiers.cross_validate(classifiers.build_discriminants(x, y)[:1] * 4, make_folds(x))
    assert (predicted.numpy() == predict_with_sklearn(LinearDiscriminantAnalysis(), x, y)).mean() > 0.98


@pytest.mark.parametrize("seed", range(4))
def test_a_folds_labels_do_not_affect_the_selection_of_its_classifier(seed):
    torch.manual_seed(seed)
    x, y = torch.randn(80, 40), torch.randint(3, (80,))
    fold_mask, shuffled = make_folds(x) == seed, y.clone()
    shuffled[fold_mask] = y[fold_mask][torch.randperm(20)]
    before, after = (classifiers.classify_means(x, labels, make_folds(x)) for labels in (y, shuffled))
    assert torch.equal(before[fold_mask], after[fold_mask])


def test_means_of_utterances_get_the_better_of_the_two_classifiers():
    torch.manual_seed(0)
    y = torch.arange(160) // 4 % 8
    x = torch.randn(8, 24)[y] / 2 + torch.randn(160, 24) + 100 * torch.randn(160, 1)
    logistic_correct, selected_correct = (
        fit(x, y, make_folds(x)) == y for fit in (classifiers.classify, classifiers.classify_means)
    )
    discriminant_correct = (
        classifiers.cross_validate(classifiers.build_discriminants(x, y)[:1] * 4, make_folds(x)) == y
    )
    assert selected_correct.sum() == discriminant_correct.sum() > logistic_correct.sum() + 16


@pytest.mark.parametrize("spread", [0.7, 2.0])
def test_itakura_saito_reaches_the_optimum_even_where_the_fit_is_poor(spread):
    torch.manual_seed(0)
    x = torch.randn(4000, 5).double()
    y = (x @ torch.randn(5, 1).double() + spread * torch.randn(4000, 1) * (1 + (x[:, :1] > 0)) / 2).exp()
    design, fitted = Design(x, make_folds(x), 0.0), make_folds(x) != 0
    inputs, log_y = x[fitted], y[fitted, 0].log().numpy()

    def compute_divergence(log_m):
        return np.mean(np.expm1(log_y - log_m) - (log_y - log_m))

    minimum = optimize.minimize(lambda w: compute_divergence(inputs.numpy() @ w[1:] + w[0]), np.zeros(6)).fun
    itakura_saito_model, least_squares_model = (
        design.unstandardize(fits[0])
        for fits in (design.fit_itakura_saito(y), design.fit_least_squares(y.log()))
    )
    assert compute_divergence(itakura_saito_model(inputs).numpy()[:, 0]) == pytest.approx(minimum, abs=1e-3)
    assert compute_divergence(least_squares_model(inputs).numpy()[:, 0]) > minimum + 1e-3


def test_one_factorisation_gives_the_regression_on_every_leading_block():
    torch.manual_seed(0)
    x, y = torch.randn(300, 9).double().cumsum(1), torch.randn(300, 1).double()
    x, y = x - x.mean(0), y - y.mean(0)
    for end, weights in zip(
        [2, 5, 9], fit_nested_weights(x.T @ x, x.T @ y, [2, 3, 4]).unbind(1), strict=True
    ):
        np.testing.assert_allclose(weights[:end], np.linalg.lstsq(x[:, :end], y, rcond=None)[0], atol=1e-7)
