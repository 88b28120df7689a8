"""The delete-one-fold jackknife, from which every confidence interval is computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from voxlens.core.results import Estimate

Limits = tuple[float, float] | None
"""The range of a metric's values, or None if it is unbounded."""


def get_t_quantile(degrees_of_freedom: int, probability: float = 0.975) -> float:
    """Return a quantile of Student's t distribution."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, probability))


def clip_to_limits(value: float, limits: Limits) -> float:
    """Clip `value` to `limits`. NaN stays NaN."""
    return value if limits is None else min(max(value, limits[0]), limits[1])


@dataclass(frozen=True)
class Jackknife:
    """A statistic on all the data, and on the data with each of F folds left out.

    Attributes:
        value: The statistic on all the data.
        replicates: (F,) float64, the statistic without each fold.
        sizes: (F,) the number of samples in each fold, which must be positive.
    """

    value: float
    replicates: Tensor
    sizes: Tensor

    @classmethod
    def from_ratio(cls, totals: Tensor, counts: Tensor) -> "Jackknife":
        """Build the jackknife of sum(totals) / sum(counts), both (F,). Folds with no count are dropped."""
        totals, counts = totals[counts > 0].to(torch.float64), counts[counts > 0].to(torch.float64)
        replicates = (totals.sum() - totals) / (counts.sum() - counts)
        return cls(float(totals.sum() / counts.sum()), replicates, counts)

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> "Jackknife":
        """Build the jackknife of an estimate's replicates, taking its folds as equal in size."""
        replicates = torch.tensor(estimate.replicates, dtype=torch.float64)
        return cls(estimate.value, replicates, torch.ones(len(replicates)))

    @classmethod
    def from_mean(cls, statistics: Sequence["Jackknife"]) -> "Jackknife":
        """Build the jackknife of the mean of statistics that were computed on the same folds."""
        replicates = torch.stack([statistic.replicates for statistic in statistics]).mean(0)
        return cls(fmean(statistic.value for statistic in statistics), replicates, statistics[0].sizes)

    def _compute_pseudo_values(self) -> tuple[Tensor, Tensor]:
        """Return p = h value - (h - 1) replicates, and h, the total size divided by each fold's size."""
        h = self.sizes.sum() / self.sizes.double()
        return h * self.value - (h - 1) * self.replicates.double(), h

    @property
    def corrected(self) -> float:
        """The statistic minus any bias that is inversely proportional to the sample count: sum(p / h)."""
        pseudo_values, h = self._compute_pseudo_values()
        return float((pseudo_values / h).sum())

    @property
    def standard_error(self) -> float:
        """The square root of mean((p - corrected)^2 / (h - 1))."""
        pseudo_values, h = self._compute_pseudo_values()
        return float(((pseudo_values - self.corrected) ** 2 / (h - 1)).mean().sqrt())

    @property
    def half_width(self) -> float:
        """The half-width of a 95% interval, from Student's t with F - 1 degrees of freedom."""
        return get_t_quantile(len(self.sizes) - 1) * self.standard_error

    def to_estimate(self, limits: Limits = None, half_width: float | None = None) -> Estimate:
        """Return the value and its 95% interval, clipped to `limits`. `half_width` overrides the default."""
        half_width = self.half_width if half_width is None else half_width
        points = self.value, self.value - half_width, self.value + half_width
        value, low, high = (clip_to_limits(point, limits) for point in points)
        return Estimate(value, low, high, replicates=tuple(self.replicates.tolist()))

    def __sub__(self, other: "Jackknife") -> "Jackknife":
        """Return the paired difference of two statistics that were computed on the same folds."""
        return Jackknife(self.value - other.value, self.replicates - other.replicates, self.sizes)


@dataclass(frozen=True)
class BiasedJackknife:
    """A jackknife whose interval is widened by two errors that resampling doesn't detect.

    Attributes:
        jackknife: The statistic.
        bias: The estimated bias. Equal biases cancel in a difference.
        model_error: An additional error of unknown sign.
    """

    jackknife: Jackknife
    bias: float = 0.0
    model_error: float = 0.0

    def to_estimate(self, limits: Limits = None) -> Estimate:
        """Return the value and its widened 95% interval, clipped to `limits`."""
        half_width = math.hypot(self.jackknife.half_width, self.model_error) + abs(self.bias)
        return self.jackknife.to_estimate(limits, half_width)

    def __sub__(self, other: "BiasedJackknife") -> "BiasedJackknife":
        """Return the paired difference."""
        model_error = math.hypot(self.model_error, other.model_error)
        return BiasedJackknife(self.jackknife - other.jackknife, self.bias - other.bias, model_error)
