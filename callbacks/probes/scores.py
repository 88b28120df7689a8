"""Scores of cross-validated predictions, with 95% intervals.

Frames of one utterance are far from independent, so an interval comes from a jackknife over blocks of
whole sentences or speakers. It is for what such a probe scores on further sentences or speakers like these.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxlens.core.jackknife import Jackknife
from voxlens.core.results import Estimate

REFITTING, REFITTING_AT_CHANCE = 1.2, 1.45
"""Interval widening factors.

The jackknife keeps the probes fixed, yet each row is training data for the other folds' probes, so the
folds' scores are correlated. At chance that doubles the variance, and well
above it adds little. benchmarks/probe_coverage.py checks the result.
"""


class ProbeSkippedError(Exception):
    """A probe can't be scored. The message is the reason, as a clause."""


@dataclass(frozen=True)
class Problem:
    """A target at some rows of a layer, and the way that those rows are split."""

    y: Tensor
    """(rows,) classes from 0, all of which occur, or (rows, dimensions) quantities."""
    folds: Tensor
    """(rows,) from 0. Each fold is scored by a probe that was fitted on the others."""
    blocks: Tensor
    """(rows,) from 0: what the jackknife leaves out in turn."""
    speakers: Tensor
    """(rows,) all 0 where they are unknown."""
    utterances: Tensor
    cache: dict[Any, Any] = field(default_factory=dict)
    """Values that a scorer computes once for all layers and weights."""


@dataclass(frozen=True)
class Score(Estimate):
    """A probe's score.

    Attributes:
        chance: The score of the best constant prediction.
        parts: The value for each dimension of a target that has several.
        facts: The split and the counts.
    """

    chance: float = math.nan
    parts: tuple[float, ...] = ()
    facts: dict[str, Any] = field(default_factory=dict)


def compute_half_width(value: float, replicates: Tensor, chance: float = -math.inf) -> float:
    """Return the half-width of a cross-validated score's 95% interval, from its (blocks,) replicates."""
    jackknife = Jackknife(value, replicates, torch.ones(len(replicates)))
    # 1 at chance, and a half at four standard errors from it.
    proximity = 1 / (1 + ((value - chance) / (4 * jackknife.standard_error + 1e-30)) ** 2)
    return (REFITTING + (REFITTING_AT_CHANCE - REFITTING) * proximity) * jackknife.half_width


def compute_gain(score: Estimate, control: Estimate) -> Estimate:
    """Return `score` minus `control`, with a paired interval if both were computed on the same blocks."""
    if not score.replicates or len(score.replicates) != len(control.replicates):
        return Estimate(score.value - control.value)
    difference = Jackknife.from_estimate(score) - Jackknife.from_estimate(control)
    return difference.to_estimate(
        half_width=compute_half_width(difference.value, difference.replicates, chance=0.0)
    )


def _compute_jackknife_means(values: Tensor, blocks: Tensor) -> Tensor:
    """(rows, dimensions) -> (1 + blocks, dimensions) means: of all rows, then of those outside each block."""
    counts = blocks.bincount()[:, None]
    sums = torch.zeros(len(counts), values.shape[1], dtype=torch.float64).index_add_(
        0, blocks, values.double()
    )
    return torch.cat([sums.sum(0, keepdim=True) / len(blocks), (sums.sum(0) - sums) / (len(blocks) - counts)])


def _summarize(
    table: Tensor,
    chance: float,
    warp: Callable[[Tensor], Tensor] = torch.clone,
    unwarp: Callable[[Tensor], Tensor] = torch.clone,
) -> Score:
    """Average (1 + blocks, dimensions) over dimensions, with an interval that is symmetric after `warp`."""
    values = table.nanmean(1)
    score = Score(
        float(values[0]), chance=chance, parts=tuple(table[0].tolist()) if table.shape[1] > 1 else ()
    )
    if not values.isfinite().all():
        return score
    warped = warp(values)
    margin = compute_half_width(float(warped[0]), warped[1:], float(warp(torch.tensor(chance))))
    # As steps from the value, so that rounding in `warp` and `unwarp` cancels.
    below, middle, above = unwarp(warped[0] + margin * torch.tensor([-1, 0, 1])).tolist()
    low, high = score.value + (below - middle), score.value + (above - middle)
    return replace(score, low=low, high=high, replicates=tuple(values[1:].tolist()))


def compute_centered_ranks(values: Tensor) -> Tensor:
    """Return (rows, dimensions) centered ranks within each column. Ties get their mean rank."""
    columns = np.ascontiguousarray(values.numpy().T)
    order = torch.from_numpy(np.argsort(columns, axis=1))
    ordered = torch.from_numpy(columns).gather(1, order)
    indices = torch.arange(len(values)).expand_as(order)
    changes = torch.nn.functional.pad(ordered[:, 1:] != ordered[:, :-1], (1, 1), value=True)
    first = (indices * changes[:, :-1]).cummax(1).values
    last = torch.where(changes[:, 1:], indices, len(values)).flip(1).cummin(1).values.flip(1)
    ranks = (first + last - (len(values) - 1)).double() / 2
    return torch.empty_like(ranks).scatter_(1, order, ranks).T.contiguous()


def compute_correlations(a: Tensor, b: Tensor, blocks: Tensor) -> Tensor:
    """Return (1 + blocks, dimensions) correlations: 0 where `a` is constant, and NaN where `b` is."""
    mean_a, mean_b, aa, ab, bb = (
        _compute_jackknife_means(values, blocks) for values in (a, b, a * a, a * b, b * b)
    )
    variance_a, variance_b = aa - mean_a**2, bb - mean_b**2
    correlation = torch.where(
        variance_a > 1e-9 * aa, (ab - mean_a * mean_b) / (variance_a * variance_b).sqrt(), 0
    )
    return torch.where(variance_b > 1e-9 * bb, correlation.clamp(-1, 1), torch.nan)


def spearman(prediction: Tensor, problem: Problem) -> Score:
    """Return the rank correlation, averaged over dimensions. The interval is computed on Fisher's z."""
    if "ranks" not in problem.cache:
        problem.cache["ranks"] = compute_centered_ranks(problem.y)
    table = compute_correlations(compute_centered_ranks(prediction), problem.cache["ranks"], problem.blocks)
    return _summarize(table, 0.0, lambda r: (r * (1 - 1e-12)).atanh(), torch.tanh)


def snr(prediction: Tensor, problem: Problem) -> Score:
    """Return 10 log10(Var(y) / mean (y - prediction)^2) in dB, which is independent of an offset in y."""
    y, blocks = problem.y.double(), problem.blocks
    centered = y - y.mean(0)
    signal = (
        _compute_jackknife_means(centered.square(), blocks)
        - _compute_jackknife_means(centered, blocks).square()
    )
    error = _compute_jackknife_means((y - prediction).square(), blocks)
    # float32 holds no more than about 150 dB, so an exact prediction gets that.
    return _summarize(10 * (signal / torch.maximum(error, 1e-15 * signal)).log10(), 0.0)


def itakura_saito(log_prediction: Tensor, problem: Problem) -> Score:
    """Return the mean of y/m - log(y/m) - 1, where m = exp(log_prediction). Lower is better."""
    y = problem.y.double()
    log_y = y.log()
    ratio = (log_y - log_prediction).clamp_max(600)
    table = _compute_jackknife_means(ratio.expm1() - ratio, problem.blocks).clamp_min(1e-300)
    return _summarize(table, float((y.mean(0).log() - log_y.mean(0)).mean()), torch.log, torch.exp)


def accuracy(prediction: Tensor, problem: Problem) -> Score:
    """Return the fraction of correct (rows,) predictions, with the majority class's fraction as chance.

    The interval is Wilson's, for the number of independent trials that would give the jackknife's variance.
    Where blocks don't differ, as when every row is right, each block counts as one trial.
    """
    values = _compute_jackknife_means((prediction == problem.y)[:, None], problem.blocks)[:, 0]
    value, rows = float(values[0]), len(prediction)
    chance = int(problem.y.bincount().max()) / rows
    margin = compute_half_width(value, values[1:], chance)
    # Wilson's z^2 / trials.
    z_squared_per_trial = (
        max(margin**2 / (value * (1 - value)), 3.84 / rows) if margin > 1e-12 else 3.84 / len(values[1:])
    )

    def compute_lower_bound(p: float) -> float:
        return float(
            p**2
            / (
                p
                + z_squared_per_trial / 2
                + (z_squared_per_trial * p * (1 - p) + z_squared_per_trial**2 / 4) ** 0.5
            )
        )

    return Score(
        value,
        compute_lower_bound(value),
        1 - compute_lower_bound(1 - value),
        chance,
        replicates=tuple(values[1:].tolist()),
    )
