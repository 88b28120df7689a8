"""Cross-validated linear classifiers.

Multinomial logistic regression minimises the summed log loss plus `penalty` |W|^2 / 2 on standardised units,
as scikit-learn's LogisticRegression does with C = 1 / penalty, but in a few preconditioned steps.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from voxlens.callbacks.probes.regression import Linear, factorize, list_fold_pairs, standardize
from voxlens.callbacks.statistics.moments import CovarianceSums
from voxlens.core.torch_private import has_native_bfloat16

MAX_STEPS = 100
MIN_CURVATURE = 0.03
"""Added to p (1 - p) in a row's true class, to bound the step of a perfectly fitted class."""
TEMPERATURES = (1.0, 0.5, 0.25, 0.1, 0.03)
LARGE = 2 * 10**7
"""Rows x units x classes. Past it, a fit ends sooner, and its products are in bfloat16 where that is native.

Together they move an accuracy by under 0.01.
"""
SHRINKAGES = (0.003, 0.1)
"""For linear discriminants, in units of each unit's variance."""


def compute_default_penalty(rows: int, units: int, classes: int) -> float:
    """Return an L2 penalty that grows with `units` and is capped in proportion to `rows`.

    For 768 units and 15,000 frames this is C = 0.01, and for 150 utterances it is C = 1.
    """
    return min(units**1.5 / 220, rows / max(150, 2.5 * classes))


Classifier = Callable[[Tensor, list[Linear] | None], Tensor]
"""Maps a (rows,) training mask to the predicted classes of the other rows. It adds its fit to a list."""


def _make_logit_map(center: Tensor, weight: Tensor, bias: Tensor, present: Tensor, size: int) -> Linear:
    """Return a CPU map to the logits of `size` classes. Those that are not `present` get minus infinity."""
    present = present.cpu()
    weights = torch.zeros(len(weight), size, dtype=torch.float64).index_copy(
        1, present, weight.cpu().double()
    )
    biases = weights.new_full((size,), -torch.inf).index_copy(0, present, bias.cpu().double())
    return Linear(center.cpu().double(), weights, biases)


def build_logistic_regression(x: Tensor, y: Tensor, ridge: float | None = None) -> Classifier:
    """Return a logistic regression classifier. The arguments are those of `classify`."""
    z, center, scale = standardize(x)
    z, totals = z.float(), y.bincount()
    is_large = z.numel() * len(totals) > LARGE
    # Rotating z to its principal axes changes no prediction, and makes the Hessian nearly diagonal.
    axes = torch.linalg.eigh(
        CovarianceSums(exact=False).add(z).compute_covariance().scatter.float()
    ).eigenvectors
    z = z.bfloat16() if is_large and z.is_cpu and has_native_bfloat16() and ridge is None else z
    z = z @ axes.to(z)

    def predict(train_mask: Tensor, fits: list[Linear] | None) -> Tensor:
        present, classes, counts = y[train_mask].unique(return_inverse=True, return_counts=True)
        rows = len(classes)
        penalty = (
            compute_default_penalty(rows, x.shape[1], len(present)) / rows
            if ridge is None
            else max(ridge, 1e-8)
        )
        # Each class keeps the weight that it has in all folds together. Otherwise a class that is common in
        # the scored fold would be rare in the fit, and a layer that holds nothing would score below chance.
        prior = totals[present].float() / totals[present].sum()
        loss = _Loss(z[train_mask], classes, prior, (prior / counts)[classes], penalty)
        weights = _minimize(loss, loss.discriminant(), loss.precondition, 5e-3 if is_large else 1e-3)
        if fits is not None:
            weight = scale @ (axes @ weights[:-1]).to(scale)
            fits.append(_make_logit_map(center, weight, weights[-1], present, len(totals)))
        predictions: Tensor = present[
            torch.addmm(weights[-1], z[~train_mask].float(), weights[:-1]).argmax(1)
        ]
        return predictions

    return predict


def build_discriminants(x: Tensor, y: Tensor) -> list[Classifier]:
    """Return a linear discriminant for each of `SHRINKAGES`.

    Class k scores z' S^-1 m_k - m_k' S^-1 m_k / 2 + log prior_k, with class means m_k and the covariance S
    within classes.
    """
    (z, center, scale), log_totals = standardize(x.double()), y.bincount().log()

    def predict(shrinkage: float, train_mask: Tensor, fits: list[Linear] | None) -> Tensor:
        present, classes, counts = y[train_mask].unique(return_inverse=True, return_counts=True)
        means = z.new_zeros(len(present), z.shape[1]).index_add_(0, classes, z[train_mask]) / counts[:, None]
        within = CovarianceSums().add(z[train_mask] - means[classes]).compute_covariance().scatter / len(
            classes
        )
        weights = torch.cholesky_solve(means.T, factorize(within, shrinkage))
        biases = log_totals[present] - (weights * means.T).sum(0) / 2
        if fits is not None:
            fits.append(_make_logit_map(center, scale @ weights, biases, present, len(log_totals)))
        predictions: Tensor = present[torch.addmm(biases, z[~train_mask], weights).argmax(1)]
        return predictions

    return [partial(predict, shrinkage) for shrinkage in SHRINKAGES]


def cross_validate(
    classifiers: Sequence[Classifier], folds: Tensor, fits: list[Linear] | None = None
) -> Tensor:
    """Return (rows,) predicted classes, from one classifier per fold that is fitted on the other folds."""
    predicted = torch.empty_like(folds)
    for fold, classifier in enumerate(classifiers):
        predicted[folds == fold] = classifier(folds != fold, fits)
    return predicted


def classify(
    x: Tensor, y: Tensor, folds: Tensor, ridge: float | None = None, fits: list[Linear] | None = None
) -> Tensor:
    """Return (rows,) classes, each predicted by a logistic regression fitted without the row's fold.

    Args:
        x: (rows, units).
        y: (rows,) classes from 0.
        folds: (rows,) from 0.
        ridge: The penalty over the number of rows, or None for `compute_default_penalty`.
        fits: A list that receives each fold's map from `x` to logits.
    """
    return cross_validate([build_logistic_regression(x, y, ridge)] * (int(folds.max()) + 1), folds, fits)


def classify_means(x: Tensor, y: Tensor, folds: Tensor, fits: list[Linear] | None = None) -> Tensor:
    """Classify as `classify` does, but use a discriminant where nested cross-validation favors it.

    Means of utterances are few and nearly Gaussian, and a discriminant often needs fewer of them.
    """
    candidates = [build_logistic_regression(x, y), *build_discriminants(x, y)]
    correct_counts = y.new_zeros(int(folds.max()) + 1, len(candidates))
    for first, second in list_fold_pairs(len(correct_counts), len(y)):
        test_mask = (folds == first) | (folds == second)
        is_correct = torch.stack([candidate(~test_mask, None) == y[test_mask] for candidate in candidates], 1)
        # Correct predictions in one fold count towards the other fold's model selection.
        correct_counts.index_add_(0, first + second - folds[test_mask], is_correct.long())
    return cross_validate([candidates[best] for best in correct_counts.argmax(1).tolist()], folds, fits)


class _Loss:
    """The weighted mean log loss, plus the penalty. Weights are (units + 1, classes), biases last."""

    def __init__(self, z: Tensor, y: Tensor, prior: Tensor, row_weights: Tensor, penalty: float) -> None:
        self.z, self.squares, self.y, self.row_weights = z, z * z, y[:, None], row_weights[:, None]
        self.prior, self.penalty, self.calls = prior, penalty, 0
        self._update_moments(prior.new_zeros(len(y), len(prior)).scatter_(1, self.y, self.row_weights))
        self.within = self.scatter.sum(1, keepdim=True)
        """(units, 1) the variance within classes."""

    def _update_moments(self, weights: Tensor) -> None:
        """Store the totals of (rows, classes) weights, and z's (units, classes) weighted mean and scatter."""
        self.total, transposed = weights.sum(0), weights.to(self.z).T
        self.center = (transposed @ self.z).T.float() / self.total
        self.scatter = ((transposed @ self.squares).T.float() - self.total * self.center.square()).clamp_min(
            0
        )

    def _compute_value(self, log_p: Tensor, weights: Tensor) -> float:
        return float(
            self.penalty / 2 * weights.square().sum() - (log_p.gather(1, self.y) * self.row_weights).sum()
        )

    def discriminant(self) -> Tensor:
        """Return initial weights: the linear discriminant at the temperature with the lowest loss."""
        weights = self.center / (self.within + 2 * len(self.prior) * self.penalty)
        biases, log_prior = -(weights * self.center).sum(0) / 2, self.prior.log()
        logits = (self.z @ weights.to(self.z)).float() + biases
        scale = min(
            TEMPERATURES,
            key=lambda t: self._compute_value((t * logits + log_prior).log_softmax(1), t * weights),
        )
        return torch.cat([scale * weights, (scale * biases + log_prior)[None]])

    def __call__(self, weights: Tensor) -> tuple[float, Tensor]:
        """The loss and its gradient."""
        log_p = ((self.z @ weights[:-1].to(self.z)).float() + weights[-1]).log_softmax(1)
        value, p = self._compute_value(log_p, weights[:-1]), log_p.clamp_min_(-40).exp_()
        if self.calls.bit_count() <= 1:  # The curvature changes most in the first steps.
            min_curvature = torch.full_like(self.row_weights, MIN_CURVATURE)
            self._update_moments(
                p.addcmul(p, p, value=-1).scatter_add_(1, self.y, min_curvature).mul_(self.row_weights)
            )
        self.calls += 1
        errors = p.scatter_add_(1, self.y, -torch.ones_like(self.row_weights)).mul_(self.row_weights)
        gradient = (errors.to(self.z).T @ self.z).T.float() + self.penalty * weights[:-1]
        return value, torch.cat([gradient, errors.sum(0, keepdim=True)])

    def precondition(self, gradient: Tensor) -> Tensor:
        """Divide by the Hessian's diagonal, taken for each class about the mean of its uncertain rows."""
        step = (gradient[:-1] - self.center * gradient[-1]) / (self.scatter + self.penalty)
        return torch.cat([step, (gradient[-1] / self.total - (step * self.center).sum(0))[None]])


def _minimize(
    loss: Callable[[Tensor], tuple[float, Tensor]],
    weights: Tensor,
    precondition: Callable[[Tensor], Tensor],
    tolerance: float,
) -> Tensor:
    """Run preconditioned L-BFGS until two consecutive relative loss changes are below `tolerance`.

    torch's and SciPy's take no preconditioner that changes as they go, and need many times the steps.
    """
    value, gradient = loss(weights)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    scale, length, stalled_steps = 0.25, 1.0, 0
    for _ in range(MAX_STEPS):
        direction, alphas = -gradient, []
        for step, change, product in reversed(history):
            alphas.append((step * direction).sum() / product)
            direction -= alphas[-1] * change
        direction = scale * precondition(direction)
        for step, change, product in history:
            direction += (alphas.pop() - (change * direction).sum() / product) * step
        step = length * direction
        new_value, new_gradient = loss(weights + step)
        change = new_gradient - gradient
        if (product := (step * change).sum()) > 1e-12:
            history = [*history[-7:], (step, change, product)]
            scale = float(product / (change * precondition(change)).sum())
        stalled_steps = stalled_steps + 1 if abs(value - new_value) < tolerance * value else 0
        length = 1.0 if new_value < value else length / 2
        if new_value < value:
            weights, value, gradient = weights + step, new_value, new_gradient
        if stalled_steps == 2:
            break
    return weights
