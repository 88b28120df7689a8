"""Held-out PWCCA between a layer and a target, after Pasad, Chou and Livescu (2021)."""

import torch
from torch import Tensor

from voxlens.callbacks.statistics.moments import CovarianceSums, Moments
from voxlens.core.jackknife import Jackknife

RIDGE = 0.1
"""Each unit's variance is increased by this fraction times (units / rows)^2, which tends to 0."""


def fit_canonical_directions(moments: Moments, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return X's and Y's canonical directions as columns, most correlated first, and each pair's weight.

    `variance` (units,) scales the ridge, so that a unit's scale doesn't matter. A pair's weight is
    sum_j |h . Z_j|, where Z is the side with fewer dimensions, and h is that side's canonical variate.
    """
    rows, units = moments.x.count, len(variance)
    scale = torch.where(moments.y.find_varying_units(), moments.y.scatter.diagonal().rsqrt(), 0)
    values, vectors = torch.linalg.eigh(scale[:, None] * moments.y.scatter * scale)
    is_nonzero = (
        values > 1e-10 * values[-1]
    )  # One-hot columns add up to 1, so one of their directions is empty.
    whitening = scale[:, None] * vectors[:, is_nonzero] * values[is_nonzero].rsqrt()
    cross = moments.cross @ whitening
    ridge = rows * max(RIDGE * (units / rows) ** 2, 1e-9) * variance
    regression = torch.cholesky_solve(cross, torch.linalg.cholesky(moments.x.scatter + ridge.diag()))
    squares, rotation = (part.flip(-1)[..., :units] for part in torch.linalg.eigh(cross.T @ regression))
    a, b = regression @ rotation * torch.where(squares > 1e-12, squares.rsqrt(), 0), whitening @ rotation
    loadings = moments.x.scatter @ a if units < len(b) else moments.y.scatter @ b
    return a, b, loadings.abs().sum(0)


def compute_held_out_pwcca(x: Tensor, y: Tensor, folds: Tensor, blocks: Tensor) -> Jackknife:
    """Return sum(w_i r_i) / sum(w_i), where r_i is the i-th canonical pair's held-out correlation.

    Each fold is scored along the directions that the other folds give, and the folds' sums are pooled.

    Args:
        x: (rows, units).
        y: (rows, dimensions).
        folds: (rows,) two or more parts that are fitted and scored apart.
        blocks: (rows,) the parts that the jackknife leaves out.
    """
    _, blocks, sizes = blocks.unique(return_inverse=True, return_counts=True)
    x = x[:, (x != x[0]).any(0)]  # Dead units would count as dimensions.
    if not x.shape[1]:
        return Jackknife(0.0, torch.zeros(len(sizes), dtype=torch.float64), sizes)
    sums = CovarianceSums().add(x, y, fold=folds)
    variance = sums.compute_covariance().scatter.diagonal() / len(x)
    weights = torch.zeros(y.shape[1], dtype=torch.float64)
    # By block: the sums of uv, uu and vv for each pair of variates u and v.
    products = torch.zeros(len(sizes), 3, y.shape[1], dtype=torch.float64)
    for fold in sums.folds:
        training_moments, test_mask = sums.compute_moments(sums.folds != fold), folds == fold
        a, b, weight = fit_canonical_directions(training_moments, variance)
        u, v = (x[test_mask] - training_moments.x.mean) @ a, (y[test_mask] - training_moments.y.mean) @ b
        products[..., : len(weight)].index_add_(0, blocks[test_mask], torch.stack([u * v, u * u, v * v], 1))
        weights[: len(weight)] += weight

    def compute_weighted_mean(totals: Tensor) -> Tensor:
        uv, uu, vv = totals.unbind(-2)
        return (uv / (uu * vv).sqrt()).nan_to_num(0, 0, 0) @ weights / weights.sum().clamp(min=1e-300)

    return Jackknife(
        float(compute_weighted_mean(products.sum(0))),
        compute_weighted_mean(products.sum(0) - products),
        sizes,
    )
