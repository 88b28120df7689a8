"""Every similarity measure between two activation matrices, with controls and intervals."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from voxlens.callbacks.activations import Ranks
from voxlens.callbacks.similarity.corrected import MIN_FOLDS, Components, compute_corrected_svcca
from voxlens.callbacks.similarity.measures import MIN_SAMPLES_PER_UNIT, find_degeneracy
from voxlens.callbacks.similarity.registry import Similarity
from voxlens.callbacks.statistics.controls import ControlSpread, widen_interval
from voxlens.callbacks.statistics.moments import (
    CHUNK_SIZE,
    Covariance,
    Moments,
    Products,
    choose_origin,
    lift,
)
from voxlens.core.errors import VoxlensError
from voxlens.core.jackknife import BiasedJackknife, Jackknife
from voxlens.core.results import TRAINED, Estimate, ResultTable, RowKey
from voxlens.core.torch_private import ONEDNN, apply_onednn_linear

FLOAT32_RESOLUTION = 1e-6
"""A layer that varies by less than this fraction of its mean varies only by rounding."""


class ActivationMatrix:
    """One layer's samples at one set of weights, sorted by fold and then by utterance.

    Args:
        values: (positions, bands, units).
        utterances: (positions,) each position's utterance.
        folds: (positions,) each position's fold.
        variance: The fraction of the variance that SVCCA keeps.
        device: Where the linear algebra runs.
    """

    def __init__(
        self, values: Tensor, utterances: Tensor, folds: Tensor, variance: float, device: torch.device
    ) -> None:
        self.has_interval = len(folds.unique()) >= MIN_FOLDS
        if not self.has_interval:  # Consecutive ranges of positions substitute for utterances.
            utterances = torch.arange(len(values)) * 4 * MIN_FOLDS // max(len(values), 1)
            folds = utterances // 4
        order = torch.argsort(folds * (1 + len(utterances) + utterances.sum()) + utterances, stable=True)
        self.bands, self.units, self.variance = values.shape[1], values.shape[2], variance
        self.fold_sizes = folds.unique(return_counts=True)[1].tolist()
        self.utterances = utterances[order]
        samples = values[order].flatten(0, 1).to(device)
        self.count = len(samples)
        self.origin = choose_origin(samples, exact=False)
        self.lifted = lift(samples, self.origin, self.origin.new_empty(self.count, self.units + 2))

    @cached_property
    def components(self) -> Components:
        """Its leading principal components."""
        return Components(self.multiply(self), self.variance)

    @cached_property
    def leave_one_out_covariances(self) -> list[Covariance]:
        """Its covariance with each fold left out."""
        return [
            Covariance(self.components.products.center(mask)) for mask in _make_masks(len(self.fold_sizes))
        ]

    @property
    def error_message(self) -> str | None:
        """The reason that no measure is defined for it, as a predicate, or None."""
        if self.count >= MIN_SAMPLES_PER_UNIT and (
            reason := find_degeneracy(self.components.covariance, FLOAT32_RESOLUTION)
        ):
            return reason
        if self.count < MIN_SAMPLES_PER_UNIT * self.units:
            return f"has under {MIN_SAMPLES_PER_UNIT} samples a unit. Give it more held-out data"
        return None

    def clear_cache(self) -> None:
        """Free the sums, which take more memory than the samples in a wide layer."""
        for name in ("components", "leave_one_out_covariances"):
            vars(self).pop(name, None)

    def split_folds(self) -> Sequence[Tensor]:
        """Return the lifted samples of each fold."""
        return self.lifted.split([size * self.bands for size in self.fold_sizes])

    def multiply(self, other: "ActivationMatrix") -> Products:
        """Return the sums of products with `other`, by fold."""
        if (self.fold_sizes, self.bands) != (other.fold_sizes, other.bands):
            raise VoxlensError("A layer has other positions at other weights, so it can't be compared.")
        folds = [_multiply(x, y) for x, y in zip(self.split_folds(), other.split_folds(), strict=True)]
        return Products(torch.stack(folds), self.origin, other.origin)

    def shift_utterances(self) -> "ActivationMatrix":
        """Return the same samples, rotated within each fold so that each utterance is paired with another."""
        shifted, parts = copy.copy(self), []
        shifted.components = self.components
        for samples, utterances in zip(
            self.split_folds(), self.utterances.split(self.fold_sizes), strict=True
        ):
            longest = int(utterances.unique(return_counts=True)[1].max())
            parts.append(samples.roll(self.bands * min(longest, (len(utterances) + 1) // 2), 0))
        shifted.lifted = torch.cat(parts)
        return shifted


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    """Return x'y in float64. On a CPU, wide float32 samples are multiplied in float32, in chunks."""
    if not (ONEDNN and x.is_cpu and x.dtype == y.dtype == torch.float32 and x.shape[1] * y.shape[1] > 64**2):
        return x.double().T @ y.double()
    total = x.new_zeros(x.shape[1], y.shape[1], dtype=torch.float64)
    for a, b in zip(x.split(CHUNK_SIZE), y.split(CHUNK_SIZE), strict=True):
        total += apply_onednn_linear(a.T.contiguous(), b.T.contiguous())
    return total


def _make_masks(fold_count: int) -> Tensor:
    """Return (folds, folds) masks, each of which leaves out one fold."""
    return ~torch.eye(fold_count, dtype=torch.bool)


def _apply_to_arrays(measure: Similarity, x: ActivationMatrix, y: ActivationMatrix, mask: Tensor) -> float:
    def get_array(side: ActivationMatrix) -> object:
        parts = [part for part, is_used in zip(side.split_folds(), mask, strict=True) if is_used]
        return (torch.cat(parts)[:, :-2].double() + side.origin).cpu().numpy()

    return float(measure.function(get_array(x), get_array(y)))


def _compute_measures(
    x: ActivationMatrix, y: ActivationMatrix, measures: Sequence[Similarity], brief: bool = False
) -> dict[str, BiasedJackknife | float]:
    """Return SVCCA and `measures` by name. A measure without an interval is a float."""
    cross, masks = x.multiply(y), _make_masks(len(x.fold_sizes))
    svcca = compute_corrected_svcca(x.components, y.components, cross, brief)
    scores: dict[str, BiasedJackknife | float] = {"svcca_plain": svcca.plain, "svcca": svcca.estimate}
    scores["svcca_heldout"] = svcca.heldout
    moments = Moments(x.components.covariance, y.components.covariance, cross.center())
    for measure in measures:
        value = (
            measure.function(moments)
            if measure.from_moments
            else _apply_to_arrays(measure, x, y, masks.any(0))
        )
        scores[measure.name] = value
        if measure.costly or brief:
            continue
        replicates = [
            measure.function(Moments(a, b, cross.center(mask)))
            if measure.from_moments
            else _apply_to_arrays(measure, x, y, mask)
            for a, b, mask in zip(
                x.leave_one_out_covariances, y.leave_one_out_covariances, masks, strict=True
            )
        ]
        jackknife = Jackknife(value, torch.tensor(replicates, dtype=torch.float64), cross.counts.cpu())
        scores[measure.name] = BiasedJackknife(jackknife, jackknife.corrected - value)
    return scores


def _get_limits(measures: Sequence[Similarity]) -> dict[str, tuple[float, float] | None]:
    return {"svcca": (0.0, 1.0)} | {measure.name: measure.limits for measure in measures}


def score_pair(
    x: ActivationMatrix,
    y: ActivationMatrix,
    measures: Sequence[Similarity],
    unrelated: ActivationMatrix | None = None,
    brief: bool = False,
    **key: str,
) -> ResultTable:
    """Return SVCCA and `measures` of `x` with `y`, and the control `null`.

    Args:
        x: One layer's samples.
        y: The same samples of another layer.
        measures: Those to compute in addition to SVCCA.
        unrelated: `y` at unrelated weights, for the conditions `seed` and `gap`. It is ignored if it equals
            `y`, as when a factory loads pretrained weights. The gap's interval lacks the spread between draws
            until `widen_gaps` adds it.
        brief: Compute neither controls nor intervals.
        **key: The `layer` and `target` of the rows.
    """
    if unrelated is not None and (unrelated.error_message or torch.equal(unrelated.lifted, y.lifted)):
        unrelated = None
    others = {TRAINED: y, "seed": unrelated, "null": None if brief else y.shift_utterances()}
    scores = {name: _compute_measures(x, other, measures, brief) for name, other in others.items() if other}
    limits = _get_limits(measures)
    table = ResultTable()

    def add(metric: str, condition: str, estimate: Estimate) -> None:
        table.add(
            metric, estimate if x.has_interval and not brief else estimate.value, condition=condition, **key
        )

    for condition, results in scores.items():
        for metric, score in results.items():
            if isinstance(score, BiasedJackknife):
                add(metric, condition, score.to_estimate(limits[metric]))
            elif metric != "svcca_heldout" or condition == TRAINED:
                add(metric, condition, Estimate(score))
    for metric, control in scores.get("seed", {}).items():
        if isinstance(control, BiasedJackknife) and isinstance(
            score := scores[TRAINED][metric], BiasedJackknife
        ):
            add(metric, "gap", (score - control).to_estimate())
    return table


def score_draw(
    x: ActivationMatrix, draw: ActivationMatrix, measures: Sequence[Similarity], **key: str
) -> ResultTable:
    """Return the similarity of `x` to a further draw of the control, under the keys of the gaps."""
    table = ResultTable()
    if not draw.error_message:
        limits = _get_limits(measures)
        for metric, score in _compute_measures(x, draw, [m for m in measures if not m.costly]).items():
            if isinstance(score, BiasedJackknife):
                table.add(metric, score.to_estimate(limits[metric]), condition="gap", **key)
    return table


def measure_gap_spread(
    table: ResultTable,
    gaps: Mapping[RowKey, Estimate],
    score: Callable[[int, list[RowKey]], ResultTable],
    max_draws: int,
    ranks: Ranks,
) -> dict[RowKey, float]:
    """Return the half-width that the spread between unrelated initializations adds to each of `gaps`.

    Args:
        table: It holds the first draw, under the condition `seed`.
        gaps: The rows to measure. They must be equal on all ranks.
        score: Returns this rank's `score_draw` tables for a draw's index and some of the rows.
        max_draws: The most draws for one row.
        ranks: The processes that share the work.
    """
    spread = ControlSpread[RowKey](max_draws)
    for key in gaps:
        spread.add(key, table.rows[key._replace(condition="seed")])
    spread.collect(gaps, lambda index, keys: ranks.merge(score(index, keys).rows))
    return {key: spread.compute_half_width(key) for key in gaps}


def widen_gaps(table: ResultTable, half_widths: Mapping[RowKey, float]) -> None:
    """Add the result of `measure_gap_spread` to the intervals of the table's gaps."""
    limits = {measure.key: measure.limits for measure in table.measures}
    for key, row in table.rows.items():
        if key.condition == "gap":
            table.rows[key] = widen_interval(row, half_widths.get(key, math.nan), limits.get(key.metric))
