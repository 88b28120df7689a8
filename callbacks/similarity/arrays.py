"""Similarity measures on (samples, units) NumPy or torch arrays, at once or in chunks."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from voxlens.callbacks.similarity import measures
from voxlens.callbacks.similarity.corrected import (
    MIN_FOLDS,
    Components,
    choose_fold_count,
    compute_corrected_svcca,
)
from voxlens.callbacks.statistics.folds import assign_folds
from voxlens.callbacks.statistics.moments import CHUNK_SIZE, CovarianceSums, Moments
from voxlens.core.errors import VoxlensError

log = logging.getLogger("voxlens")

Array = Tensor | np.ndarray
CONVERSION_CHUNK_SIZE = 16 * CHUNK_SIZE
"""Samples per conversion to a tensor, which copies an array that torch can't view."""


@dataclass(frozen=True)
class Interval:
    """SVCCA corrected for the amount of data, a 95% interval for its true value, and its held-out score."""

    corrected: float
    low: float
    high: float
    heldout: float


def _to_tensor(values: Array) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu() if values.is_mps else values.detach()
    # A copy only if torch can't view it: read-only, reversed, or of another byte order.
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))


def _validate_arrays(x: Any, y: Any) -> tuple[Array, Array]:
    x, y = (values if isinstance(values, Tensor) else np.asarray(values) for values in (x, y))
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y) or 0 in (x.shape[1], y.shape[1]):
        raise VoxlensError(
            f"Expected two (samples, units) arrays over the same samples, not {tuple(x.shape)} and "
            f"{tuple(y.shape)}. Put the units last, and flatten the other axes."
        )
    return x, y


def _check_variance(variance: float) -> None:
    if not 0 < variance <= 1:
        raise VoxlensError(f"`variance` is {variance}. Give a fraction above 0 and up to 1, such as 0.99.")


class Streamed:
    """The similarity of two sets of activations that arrive in pieces. Memory doesn't grow with the samples.

        pair = Streamed()
        for utterance, (x, y) in enumerate(pieces):
            pair.update(x, y, fold=utterance % 10)     # folds are only needed for `interval`
        pair.svcca(), pair.cka(), pair.interval()

    Args:
        exact: Take every product in float64. Without it, float32 data is multiplied in float32, which is
            faster and good to about 1e-6, except for PWCCA and for SVCCA with a `variance` over 0.99.
    """

    def __init__(self, exact: bool = True) -> None:
        self.sums = CovarianceSums(exact)

    def update(self, x: Array, y: Array, fold: int = 0) -> Self:
        """Add the same samples of both sides. Keep all of an utterance's samples in one fold."""
        x, y = _validate_arrays(x, y)
        for start in range(0, len(x), CONVERSION_CHUNK_SIZE):
            self.sums.add(
                _to_tensor(x[start : start + CONVERSION_CHUNK_SIZE]),
                _to_tensor(y[start : start + CONVERSION_CHUNK_SIZE]),
                fold=fold,
            )
        return self

    def merge(self, other: "Streamed") -> Self:
        """Add the samples that `other` has seen."""
        self.sums.merge(other.sums)
        return self

    def svcca(self, variance: float = 0.99) -> float:
        """See `svcca`."""
        return measures.svcca(self._compute_cca_moments(variance), variance)

    def pwcca(self) -> float:
        """See `pwcca`."""
        return measures.pwcca(self._compute_cca_moments(1))

    def cka(self, debiased: bool = True) -> float:
        """See `cka`."""
        score = measures.cka(self._compute_moments(min_samples=4 if debiased else 3), debiased)
        if not np.isfinite(score):
            raise VoxlensError("Too few of the samples differ for a debiased CKA. Give more of them.")
        return score

    def procrustes(self) -> float:
        """See `procrustes`."""
        return measures.procrustes(self._compute_moments(min_samples=self._get_unit_counts()[-1] + 1))

    def interval(self, variance: float = 0.99) -> Interval:
        """See `svcca_interval`."""
        self._compute_cca_moments(variance)
        if (folds := len(self.sums.folds)) < MIN_FOLDS:
            raise VoxlensError(f"An interval needs {MIN_FOLDS} utterances or more, and there are {folds}.")
        x, y = (Components(self.sums.get_products(side, side), variance) for side in (0, 1))
        result = compute_corrected_svcca(x, y, self.sums.get_products(0, 1))
        estimate = result.estimate.to_estimate((0, 1))
        return Interval(estimate.value, estimate.low, estimate.high, result.heldout)

    def _get_unit_counts(self) -> list[int]:
        if not self.sums.origins:
            raise VoxlensError("There are no samples.")
        return sorted(map(len, self.sums.origins))

    def _compute_moments(self, min_samples: int) -> Moments:
        moments = self.sums.compute_moments()
        if moments.x.count < min_samples:
            units = self._get_unit_counts()[-1]
            raise VoxlensError(
                f"{moments.x.count} samples are too few for {units} units: unrelated data would "
                f"score high too. Give at least {min_samples}, and better {100 * units}. "
                "Rows are samples, and columns are units."
            )
        for name, side in (("x", moments.x), ("y", moments.y)):
            if reason := measures.find_degeneracy(side):
                raise VoxlensError(f"{name} {reason}, so it has no similarity to anything.")
        return moments

    def _compute_cca_moments(self, variance: float) -> Moments:
        _check_variance(variance)
        if variance > 0.99 and not self.sums.exact:
            raise VoxlensError("Weak components need float64 products. Use Streamed(exact=True).")
        moments, units = (
            self._compute_moments(min_samples=sum(self._get_unit_counts()) + 1),
            self._get_unit_counts()[-1],
        )
        if moments.x.count < measures.MIN_SAMPLES_PER_UNIT * units:
            log.warning(
                f"With {moments.x.count} samples for {units} units, independent noise scores about "
                f"{0.85 * (units / moments.x.count) ** 0.5:.2f}. Give more samples."
            )
        return moments


def _accumulate(x: Array, y: Array, exact: bool = False) -> Streamed:
    """Accumulate x and y, in float32 only if there are enough chunks for rounding to average out."""
    x, y = _validate_arrays(x, y)
    pair = Streamed(exact or len(x) < 4 * CHUNK_SIZE).update(x, y)
    overflowed = not pair.sums.exact and not pair.sums.get_products(0, 1).values.isfinite().all()
    return Streamed().update(x, y) if overflowed else pair


def svcca(x: Array, y: Array, variance: float = 0.99) -> float:
    """Return the mean canonical correlation of the principal components that explain `variance`.

    Both are centred, and the mean is over the smaller number of components. `variance=1` is plain CCA.
    """
    return _accumulate(x, y, exact=variance > 0.99).svcca(variance)


def pwcca(x: Array, y: Array) -> float:
    """Return the mean canonical correlation, weighted by the projections of x on its canonical variates."""
    return _accumulate(x, y, exact=True).pwcca()


def cka(x: Array, y: Array, debiased: bool = True) -> float:
    """Return linear centered kernel alignment. The debiased form has mean 0 for independent samples."""
    return _accumulate(x, y).cka(debiased)


def procrustes(x: Array, y: Array) -> float:
    """Return the fit of the best rotation of x onto y, both centered and of unit norm. 1 is a perfect fit."""
    return _accumulate(x, y).procrustes()


def effective_rank(x: Array) -> float:
    """Return exp of the entropy of centered x's singular values: k for k directions of equal variance."""
    x, _ = _validate_arrays(x, x)
    return measures.effective_rank(_accumulate(x, x)._compute_moments(min_samples=x.shape[1] + 1).x)


def _encode_utterances(utterances: Any, samples: int) -> np.ndarray:
    """Return each sample's zero-based utterance index."""
    names = np.asarray(utterances.cpu() if isinstance(utterances, Tensor) else utterances)
    if names.shape != (samples,):
        raise VoxlensError(f"Expected an utterance id for each of {samples} samples, not {names.shape}.")
    return np.unique(names, return_inverse=True)[1]


def svcca_interval(x: Array, y: Array, utterances: Any, variance: float = 0.99) -> Interval:
    """Return bias-corrected SVCCA with a 95% interval, from folds of utterances.

    `utterances` gives each sample's utterance. For independent samples, pass `range(len(x))`.
    """
    x, y = _validate_arrays(x, y)
    count = choose_fold_count(x.shape[1], y.shape[1])
    folds = assign_folds(torch.from_numpy(_encode_utterances(utterances, len(x))), count).numpy()
    pair = Streamed()
    for fold in range(count):
        pair.update(x[folds == fold], y[folds == fold], fold)
    return pair.interval(variance)


def heldout_svcca(x: Array, y: Array, utterances: Any, variance: float = 0.99) -> float:
    """Return the mean correlation on each fold, along canonical directions fitted on the other folds."""
    return svcca_interval(x, y, utterances, variance).heldout


def svcca_null(x: Array, y: Array, utterances: Any, variance: float = 0.99) -> float:
    """Return the chance level of plain SVCCA, with each utterance of x paired with other utterances of y."""
    x, y = _validate_arrays(x, y)
    indices = _encode_utterances(utterances, len(x))
    longest = np.bincount(indices).max(initial=0)
    if 2 * longest > len(x):
        raise VoxlensError("One utterance holds over half of the samples, so it can't be paired with others.")
    order = np.argsort(indices, kind="stable")
    return svcca(x[order], y[np.roll(order, longest)], variance)
