"""Cross-validated ridge regression and Itakura-Saito regression.

x is (rows, units) and y is (rows, dimensions). Units are standardised, and no intercept is penalised.
"""

from dataclasses import dataclass
from itertools import accumulate, combinations

import torch
from torch import Tensor

from voxlens.callbacks.statistics.moments import CovarianceSums

RIDGES = (0.0, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
"""The penalties to choose from, in units of each unit's variance. 0 is ordinary least squares."""
UNPENALIZED_ROWS_PER_UNIT = 50
"""From this many rows per unit there is no penalty: selecting one would add more noise than it removes."""
MIN_SINGLE_VALIDATION_ROWS = 2000
"""With fewer rows, one validation fold is too small to select a penalty, so every pair of folds is used."""
JITTER = 1e-10
"""A fraction of each unit's variance that makes collinear units positive definite."""


@dataclass(frozen=True)
class Linear:
    """x -> (x - centre) @ weight + bias, in float64."""

    center: Tensor
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x - self.center, self.weight)


def standardize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return z = (x - center) @ scale, the center and the scale. A constant unit becomes exactly 0.

    With fewer rows than units, z is in the axes that the rows span.
    """
    z = x - x[0]
    mean = z.mean(0)
    peak = torch.maximum(z.sub_(mean).amax(0), -z.amin(0))
    # Dividing by the peak first keeps the squares within float32's range.
    scale = torch.where(peak > 1e-30, 1 / peak, 0)
    deviation = z.mul_(scale).square().mean(0).sqrt().clamp_min(1e-30)
    z, scale = z.div_(deviation), scale / deviation
    if len(z) >= z.shape[1]:
        return z, x[0] + mean, scale.diag()
    axes = torch.linalg.qr(z.T).Q
    return z @ axes, x[0] + mean, scale[:, None] * axes


def factorize(covariance: Tensor, penalty: Tensor | float) -> Tensor:
    """Return the lower Cholesky factor of the covariance, with `penalty` added to its diagonal."""
    penalized = covariance.clone()
    penalized.diagonal().add_(penalty)
    return torch.linalg.cholesky(penalized)


def list_fold_pairs(folds: int, rows: int) -> list[tuple[int, int]]:
    """Return fold pairs for nested cross-validation: each fold of a pair validates for the other."""
    if rows < MIN_SINGLE_VALIDATION_ROWS:
        return list(combinations(range(folds), 2))
    return [(fold, (fold + 1) % folds) for fold in range(0, folds, 2)]


class Design:
    """A layer's rows in folds, with the sums and factorisations that all their targets share.

    The algebra runs on x's device. Predictions are on the CPU.

    Args:
        x: (rows, units).
        folds: (rows,) from 0. There are three or more.
        ridge: A fixed penalty, or None to choose one of `RIDGES` for each target and fold.
    """

    def __init__(self, x: Tensor, folds: Tensor, ridge: float | None = None) -> None:
        z, self.center, self.scale = standardize(x.double())
        self.fold_rows = [(folds == fold).nonzero()[:, 0] for fold in range(int(folds.max()) + 1)]
        self.z = [z[rows] for rows in self.fold_rows]
        sums = CovarianceSums()
        for fold, part in enumerate(self.z):
            sums.add(part, fold=fold)
        self._products = sums.get_products()
        self.rows, self.ridge = (
            len(x),
            0.0 if ridge is None and len(x) >= UNPENALIZED_ROWS_PER_UNIT * x.shape[1] else ridge,
        )
        self._moments: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        self._factors: dict[tuple[tuple[int, ...], float], Tensor] = {}

    def _list_other_folds(self, excluded_folds: tuple[int, ...]) -> list[int]:
        return [fold for fold in range(len(self.z)) if fold not in excluded_folds]

    def _get_factor(self, excluded_folds: tuple[int, ...], ridge: float) -> tuple[Tensor, Tensor]:
        """Return the other folds' mean, and the Cholesky factor of their penalized scatter.

        The penalty on the scatter is the same for any folds, so one that suits two of them suits three.
        """
        if excluded_folds not in self._moments:
            centred = self._products.center(
                torch.tensor([f not in excluded_folds for f in range(len(self.z))])
            )
            self._moments[excluded_folds] = centred.left, centred.values[:-2, :-2]
        mean, scatter = self._moments[excluded_folds]
        if (excluded_folds, ridge) not in self._factors:
            training_rows = self.rows * (1 - 1 / len(self.z))
            self._factors[excluded_folds, ridge] = factorize(scatter, (ridge + JITTER) * training_rows)
        return mean, self._factors[excluded_folds, ridge]

    def _solve(
        self, y: list[Tensor], cross: list[Tensor], excluded_folds: tuple[int, ...], ridge: float
    ) -> Linear:
        """W = (Z'Z + penalty)^-1 Z'Y over the other folds, with Z and Y about their means there."""
        mean, factor = self._get_factor(excluded_folds, ridge)
        others = self._list_other_folds(excluded_folds)
        total, count = sum(y[fold].sum(0) for fold in others), sum(len(y[fold]) for fold in others)
        assert isinstance(total, Tensor)
        weight = torch.cholesky_solve(sum(cross[fold] for fold in others) - mean.outer(total), factor)
        return Linear(mean, weight, total / count)

    def _choose_ridges(self, y: list[Tensor], cross: list[Tensor]) -> list[float]:
        """Return each fold's penalty, selected on the other folds."""
        folds = len(y)
        if self.ridge is not None:
            return [self.ridge] * folds
        errors = torch.zeros(folds, len(RIDGES), device=self.center.device)
        variance = torch.cat(y).var(0).clamp_min(1e-300)
        for pair in list_fold_pairs(folds, self.rows):
            probes = [self._solve(y, cross, pair, ridge) for ridge in RIDGES]
            weights = torch.cat([probe.weight for probe in probes], 1).float()
            for test_fold, validation_fold in (pair, pair[::-1]):
                predictions = ((self.z[validation_fold] - probes[0].center).float() @ weights).unflatten(
                    1, (len(RIDGES), -1)
                )
                squared_errors = (
                    predictions.sub_((y[validation_fold] - probes[0].bias).float()[:, None]).square_().sum(0)
                )
                errors[test_fold] += (squared_errors / variance).sum(1)
        return [RIDGES[best] for best in errors.nan_to_num(torch.inf).argmin(1).tolist()]

    def _fit_ridges(self, y: Tensor) -> tuple[list[Linear], list[float]]:
        y = y.to(self.center)
        mean = y.mean(0)
        parts = [y[rows] - mean for rows in self.fold_rows]
        cross = [z.T @ part for z, part in zip(self.z, parts, strict=True)]
        ridges = self._choose_ridges(parts, cross)
        fits = [self._solve(parts, cross, (fold,), ridge) for fold, ridge in enumerate(ridges)]
        return [Linear(fit.center, fit.weight, fit.bias + mean) for fit in fits], ridges

    def predict(self, fits: list[Linear], intercepts: bool = True) -> Tensor:
        """Return (rows, dimensions) predictions, each from the fit that excludes the row's fold.

        A correlation is taken without intercepts. Each is low where its scored fold is high, and together
        they would make a layer that holds nothing correlate negatively with the target.
        """
        parts = [fit(z) if intercepts else z @ fit.weight for fit, z in zip(fits, self.z, strict=True)]
        return torch.cat(parts).cpu()[torch.cat(self.fold_rows).argsort()]

    def unstandardize(self, fit: Linear) -> Linear:
        """Return `fit` as a map from the layer's unstandardized units, on the CPU."""
        weight, bias = self.scale @ fit.weight, fit.bias - fit.center @ fit.weight
        return Linear(self.center.cpu(), weight.cpu(), bias.cpu())

    def fit_least_squares(self, y: Tensor) -> list[Linear]:
        """Fit a ridge regression for each fold, on the other folds."""
        return self._fit_ridges(y)[0]

    def fit_itakura_saito(self, y: Tensor) -> list[Linear]:
        """Fit for each fold the map to log m that minimizes the other folds' mean of y/m - log(y/m) - 1."""
        log_y, fits = y.to(self.center).log(), []
        for fold, (start, ridge) in enumerate(zip(*self._fit_ridges(log_y), strict=True)):
            others = self._list_other_folds((fold,))
            z = torch.cat([self.z[other] for other in others]) - start.center
            factor = self._get_factor((fold,), ridge)[1] / len(z) ** 0.5
            logs = log_y[torch.cat([self.fold_rows[other] for other in others])]
            fits.append(Linear(start.center, *_fit_gamma_regression(z, logs, start.weight, factor, ridge)))
        return fits


def _fit_gamma_regression(
    z: Tensor,
    log_y: Tensor,
    start: Tensor,
    factor: Tensor,
    ridge: float,
    steps: int = 12,
    tolerance: float = 1e-4,
) -> tuple[Tensor, Tensor]:
    """Fit the weights and intercepts of a gamma GLM with a log link. `factor` is of z's covariance.

    With the best intercept for weights w, a bin's loss is log mean(y exp(-z w)) plus a constant. Fisher
    scoring descends it, with one factorisation for all bins and steps. Plain scoring diverges where the fit
    is poor, so each bin has its own step length: the secant estimate after a step that lowered its loss, and
    a shorter one after a step that didn't.
    """
    # In whitened coordinates, v = factor' w, the expected Hessian is the identity and float32 is enough.
    whiten = torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False).T
    z, logs, penalty = (z @ whiten).float(), log_y.T.float().contiguous(), ridge * whiten.T @ whiten

    def evaluate(v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(units, bins) -> each bin's loss, its gradient and its best intercept."""
        ratios = torch.addmm(logs, v.T.float(), z.T, alpha=-1)
        peak = ratios.amax(1, keepdim=True)
        total = ratios.sub_(peak).clamp_min_(-60).exp_().sum(1)
        intercept, penalty_gradient = (total.double() / len(z)).log() + peak[:, 0], penalty @ v
        return (
            intercept + (v * penalty_gradient).sum(0) / 2,
            penalty_gradient - (ratios @ z).T / total,
            intercept,
        )

    v = factor.T @ start
    loss, gradient, intercept = evaluate(v)
    length = torch.full_like(loss, 0.5)
    for _ in range(steps):
        if gradient.square().sum(0).mean() / 2 < tolerance:
            break
        step = -length * gradient
        new_loss, new_gradient, new_intercept = evaluate(v + step)
        is_improved = new_loss < loss
        secant = step.square().sum(0) / (step * (new_gradient - gradient)).sum(0).clamp_min(1e-30)
        length = torch.where(is_improved, secant.clamp(1e-4, 2), torch.minimum(secant, length / 2))
        v, gradient = torch.where(is_improved, v + step, v), torch.where(is_improved, new_gradient, gradient)
        loss, intercept = (
            torch.where(is_improved, new_loss, loss),
            torch.where(is_improved, new_intercept, intercept),
        )
    return whiten @ v, intercept


def fit_nested_weights(covariance: Tensor, cross: Tensor, widths: list[int]) -> Tensor:
    """Fit least-squares weights on the first block of units, the first two, and so on, in one factorization.

    The Cholesky factor L of a leading block is the leading block of L. So with c = L^-1 Cov(x, y), the
    weights on the first k units are L'^-1 c, once c is zeroed beyond k.

    covariance (units, units), cross (units, dimensions) -> (units, blocks, dimensions).
    """
    variance = covariance.diagonal()
    factor = factorize(covariance, torch.where(variance > 0, JITTER * variance, 1))
    c = torch.linalg.solve_triangular(factor, cross, upper=False)
    prefixes = torch.cat(
        [c * (torch.arange(len(c), device=c.device) < end)[:, None] for end in accumulate(widths)], 1
    )
    return torch.linalg.solve_triangular(factor.T, prefixes, upper=True).unflatten(1, (len(widths), -1))
