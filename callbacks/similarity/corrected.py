"""SVCCA corrected for the amount of data, with its interval.

A canonical correlation r that is measured on the data that chose its directions is too high, and the same
correlation h on other data is too low, by as much. Their product r h estimates the squared true correlation,
also where that is zero and the bias of r falls only as the root of the amount of data. So the estimate is the
mean of sign(h) sqrt(r |h|), with r and h from leaving out each fold in turn.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean

import torch
from torch import Tensor

from voxlens.callbacks.similarity.measures import compute_whitening, count_components
from voxlens.callbacks.statistics.folds import FOLDS
from voxlens.callbacks.statistics.moments import Covariance, Products
from voxlens.core.jackknife import BiasedJackknife, Jackknife

MIN_FOLDS = 5
WIDE_LAYER_UNITS = 256
"""Above this unit count, the fold count is halved, since each fold costs the cube of the width."""
MAX_SMOOTHED_COMPONENTS = 64
"""Above this component count, one more or fewer has a negligible effect on the mean."""
CUTOFF_FACTORS = torch.linspace(1.2, 0.8, 41).tolist()
"""The estimate is averaged over these multiples of the discarded fraction of the variance."""


def choose_fold_count(*units: int) -> int:
    """Return the number of folds for layers with these unit counts."""
    return FOLDS if max(units) <= WIDE_LAYER_UNITS else MIN_FOLDS


def _sum_other_folds(folds: Tensor) -> Tensor:
    """(F, a + 1, b + 1) sums of [x, 1] [y, 1]' -> (F, a, b) centred sums over the other folds."""
    rest = folds.sum(0) - folds
    return rest[:, :-1, :-1] - rest[:, :-1, -1:] * rest[:, -1:, :-1] / rest[:, -1:, -1:]


def _sum_within_folds(folds: Tensor) -> Tensor:
    """(F, a + 1, b + 1) sums -> (F, a, b) each fold's sums, about the means of the other folds."""
    rest = folds.sum(0) - folds
    x, y = rest[:, :-1, -1:] / rest[:, -1:, -1:], rest[:, -1:, :-1] / rest[:, -1:, -1:]
    return folds[:, :-1, :-1] - x * folds[:, -1:, :-1] - (folds[:, :-1, -1:] - x * folds[:, -1:, -1:]) * y


class Components:
    """One side's leading principal components, and their sums with each fold left out.

    Args:
        products: The matrix's products with itself, by fold.
        variance: The fraction of the variance that the components explain.
    """

    def __init__(self, products: Products, variance: float) -> None:
        self.products, self.variance = products, variance
        self.covariance = Covariance(products.center())

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """The component count, and its lower and upper bounds under resampling."""
        count = compute_whitening(self.covariance, self.variance).shape[1]
        if self.variance == 1:
            return count, count, count
        vectors = self.covariance.eigendecomposition[1]
        lifted = self._build_lifted_projection(vectors)
        variances = ((self.products.values @ lifted) * lifted).sum(1)[:, :-1].cumsum(1)
        rest = variances.sum(0) - variances
        fractions, folds = rest / rest[:, -1:], len(rest)
        half_width = 2.5 * ((folds - 1) * fractions.var(0, correction=0)).sqrt()
        min_count, max_count = (
            count_components(fractions.mean(0) + sign * half_width, self.variance) for sign in (1, -1)
        )
        return count, min(min_count, count), max(max_count, count)

    @cached_property
    def counts_nearby(self) -> list[int]:
        """The component count at each of `CUTOFF_FACTORS`."""
        if self.variance == 1:
            return [self.counts[0]] * len(CUTOFF_FACTORS)
        values = self.covariance.eigendecomposition[0].cpu()
        return [
            count_components(values.cumsum(0) / values.sum(), 1 - factor * (1 - self.variance))
            for factor in CUTOFF_FACTORS
        ]

    @cached_property
    def basis(self) -> Tensor:
        """(units, most components), which whitens the whole set."""
        return compute_whitening(self.covariance, self.variance, max(*self.counts, *self.counts_nearby))

    @cached_property
    def projection(self) -> Tensor:
        """(units + 2, components + 1): from a lifted sample to its centred components, and 1."""
        return self._build_lifted_projection(self.basis[:, : self.counts[0]])

    @cached_property
    def by_fold(self) -> tuple[Tensor, Tensor]:
        """For each fold: the Cholesky factor of the other folds' scatter, and its own scatter."""
        folds = self.projection.T @ self.products.values @ self.projection
        rest = _sum_other_folds(folds)
        rest.diagonal(dim1=1, dim2=2).add_(1e-9)  # A component may vary in one fold alone.
        return torch.linalg.cholesky(rest), _sum_within_folds(folds)

    def _build_lifted_projection(self, directions: Tensor) -> Tensor:
        lifted = directions.new_zeros(len(directions) + 2, directions.shape[1] + 1)
        lifted[:-2, :-1], lifted[-1, -1] = directions, 1
        lifted[-1, :-1] = (self.products.left - self.covariance.mean) @ directions
        return lifted


@dataclass(frozen=True)
class CorrectedSvcca:
    """The bias-corrected SVCCA estimate, with the plain and held-out values."""

    estimate: BiasedJackknife
    plain: float
    """The measure of the papers, on all the data at once."""
    heldout: float
    """The mean of h."""


def _cross_validate(x: Components, y: Components, cross: Tensor) -> tuple[Tensor, Tensor]:
    """Return each fold's (k,) correlations on the other folds, and its (3, k) sums of xy, xx and yy.

    The sums are along the other folds' canonical directions. x has no more components than y.
    """
    solve, correlations, sums = torch.linalg.solve_triangular, [], []
    dtype = (
        torch.float64 if x.counts[0] <= WIDE_LAYER_UNITS // 2 else torch.float32
    )  # Whitened sums are well conditioned.
    for parts in zip(*x.by_fold, *y.by_fold, _sum_other_folds(cross), _sum_within_folds(cross), strict=True):
        lx, xx, ly, yy, rest, xy = (part.to(dtype) for part in parts)
        whitened = solve(ly.T, solve(lx, rest, upper=False), upper=True, left=False)
        u = torch.linalg.eigh(whitened @ whitened.T)[1].flip(1)
        v = whitened.T @ u
        r = v.norm(dim=0)
        a, b = solve(lx.T, u, upper=True), solve(ly.T, v / r.clamp(min=1e-30), upper=True)
        correlations.append(r.clamp(max=1))
        sums.append(torch.stack([(a * (xy @ b)).sum(0), (a * (xx @ a)).sum(0), (b * (yy @ b)).sum(0)]))
    return torch.stack(correlations).double().cpu(), torch.stack(sums).double().cpu()


def compute_corrected_svcca(
    x: Components, y: Components, cross: Products, brief: bool = False
) -> CorrectedSvcca:
    """Compute bias-corrected SVCCA from two sets of components and their products by fold.

    The interval is the jackknife's, widened for two errors that it omits. One is the remaining bias,
    taken as the distance to the jackknife's own corrected value. The other is the number of components,
    which `brief` leaves out.
    """
    folds, sizes = x.projection.T @ cross.values @ y.projection, cross.counts.cpu()
    r, sums = _cross_validate(x, y, folds) if x.counts[0] <= y.counts[0] else _cross_validate(y, x, folds.mT)

    def compute_correlation(sums: Tensor) -> Tensor:
        xy, xx, yy = sums.unbind(-2)
        return (xy / (xx * yy).sqrt()).nan_to_num(0, 0, 0).clamp(-1, 1)

    def geometric_mean(r: Tensor, h: Tensor) -> Tensor:
        return (h.sign() * (r * h.abs()).sqrt()).mean(-1)

    whitened = x.basis.T @ cross.center().values[:-2, :-2] @ y.basis

    @cache
    def compute_plain(kx: int, ky: int) -> float:
        return float(torch.linalg.svdvals(whitened[:kx, :ky]).clamp(max=1).mean())

    h, plain = compute_correlation(sums.sum(0)), compute_plain(x.counts[0], y.counts[0])
    unsmoothed = float(geometric_mean(r.mean(0), h))
    # A component at the cutoff would make the value discontinuous, so the cutoff is smoothed.
    nearby = zip(x.counts_nearby, y.counts_nearby, strict=True)
    smoothed = (
        fmean(compute_plain(*counts) for counts in nearby) if len(h) <= MAX_SMOOTHED_COMPONENTS else plain
    )
    replicates = geometric_mean(r, compute_correlation(sums.sum(0) - sums))
    jackknife = Jackknife(unsmoothed + smoothed - plain, replicates + smoothed - plain, sizes)
    bias = Jackknife(plain, r.mean(1), sizes).corrected - unsmoothed
    bound_values = [] if brief else [compute_plain(kx, ky) for kx in x.counts[1:] for ky in y.counts[1:]]
    cutoff_error = max(abs(value - smoothed) for value in [plain, *bound_values])
    return CorrectedSvcca(BiasedJackknife(jackknife, bias, cutoff_error), plain, float(h.mean()))
