"""The measures, from moments. X and Y are centred (samples, units) matrices throughout."""

import torch
from torch import Tensor

from voxlens.callbacks.statistics.moments import Covariance, Moments, Products

MIN_SAMPLES_PER_UNIT = 10
"""With fewer, the plain SVCCA of independent noise is over 0.27."""


def find_degeneracy(covariance: Covariance, resolution: float = 1e-13) -> str | None:
    """Return the reason that no measure is defined for `covariance`, or None."""
    if not covariance.products.values.isfinite().all():
        return "holds NaN or infinite values"
    return None if covariance.find_varying_units(resolution).any() else "is constant"


def count_components(fractions: Tensor, variance: float) -> int:
    """Return how many principal components explain `variance`, given their cumulative `fractions`."""
    return min(len(fractions), 1 + int((fractions < variance).cumprod(0).sum()))


def compute_whitening(covariance: Covariance, variance: float, count: int | None = None) -> Tensor:
    """Return W, (units, k), such that XW is an orthonormal basis of the leading principal components.

    They hold `variance` of the total, unless `count` says how many there are. With `variance=1` they
    span all of X: dead and collinear units add nothing, and a unit's scale doesn't matter.
    """
    if variance < 1:
        values, vectors = covariance.eigendecomposition
        count = count or count_components(values.cumsum(0) / values.sum(), variance)
    else:
        scale = torch.where(covariance.find_varying_units(), covariance.scatter.diagonal().rsqrt(), 0)
        values, vectors = torch.linalg.eigh(scale[:, None] * covariance.scatter * scale)
        values, vectors = values.flip(0), scale[:, None] * vectors.flip(1)
    rank = int((values[:count] > 1e-12 * values[0]).sum())
    return vectors[:, :rank] * values[:rank].rsqrt()


def compute_cca(moments: Moments, wx: Tensor, wy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (k,) canonical correlations of X wx and Y wy, and their directions in X and in Y."""
    u, correlations, vh = torch.linalg.svd(wx.T @ moments.cross @ wy, full_matrices=False)
    return correlations.clamp(max=1), wx @ u, wy @ vh.T


def svcca(moments: Moments, variance: float) -> float:
    """Return the mean singular value of Wx' X'Y Wy, with each W from `compute_whitening`."""
    whitened = (
        compute_whitening(moments.x, variance).T @ moments.cross @ compute_whitening(moments.y, variance)
    )
    return float(torch.linalg.svdvals(whitened).clamp(max=1).mean())


def pwcca(moments: Moments) -> float:
    """Return sum(a_i r_i) / sum(a_i), where a_i = sum_j |h_i . X_j| for X's canonical variate h_i."""
    correlations, directions, _ = compute_cca(
        moments, compute_whitening(moments.x, 1), compute_whitening(moments.y, 1)
    )
    weights = (directions.T @ moments.x.scatter).abs().sum(1)
    return float(weights @ correlations / weights.sum())


def cka(moments: Moments, debiased: bool) -> float:
    """Return HSIC(X, Y) / sqrt(HSIC(X, X) HSIC(Y, Y)), with a linear kernel.

    HSIC is |X'Y|^2 in the Frobenius norm. Debiased, with a and b the rows' squared norms, it is
    |X'Y|^2 - n / (n - 2) a.b + sum(a) sum(b) / ((n - 1)(n - 2)).
    """
    n = moments.x.count

    def hsic(products: Products) -> Tensor:
        values = products.values
        biased = values[:-2, :-2].square().sum()
        if not debiased:
            return biased
        return biased - n / (n - 2) * values[-2, -2] + values[-2, -1] * values[-1, -2] / ((n - 1) * (n - 2))

    score = hsic(moments.products) / hsic(moments.x.products).sqrt() / hsic(moments.y.products).sqrt()
    return float(score.clamp(max=1))


def procrustes(moments: Moments) -> float:
    """Return the nuclear norm of X'Y, divided by |X| |Y| in the Frobenius norm."""
    norms = moments.x.scatter.trace().sqrt() * moments.y.scatter.trace().sqrt()
    return float((torch.linalg.svdvals(moments.cross).sum() / norms).clamp(max=1))


def effective_rank(covariance: Covariance) -> float:
    """Return exp of the entropy of X's singular values, scaled to sum to 1.

    Those under a thousandth of the largest count as zero, since rounding alone can make them.
    """
    singular = covariance.eigendecomposition[0].sqrt()
    singular = singular[singular > 1e-3 * singular[0]]
    return float(torch.special.entr(singular / singular.sum()).sum().exp())
