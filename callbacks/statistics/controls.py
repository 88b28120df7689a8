"""The spread between independent draws of a control, which the interval of a gain or a gap must include.

A random initialization or a shuffle of labels is one sample from a distribution. Under the null hypothesis
the analysed model is another sample from it, so its difference from the mean of n draws has the variance
tau^2 (1 + 1/n), in addition to the sampling variance of the speech. tau^2 is estimated as the variance of
the draws' scores minus the part that the sampling of the speech explains, which the paired interval has.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from statistics import fmean, variance

from voxlens.core.jackknife import Jackknife, Limits, clip_to_limits, get_t_quantile
from voxlens.core.results import Estimate

MIN_DRAWS = 3
MAX_DRAWS = 10
DECISIVE_PROBABILITY = 0.9995
"""Drawing stops early for a difference that exceeds this quantile of the draws' prediction interval."""
SUBSET_NOISE_PROBABILITY = 0.01
"""On a subset of the speech, how often sampling noise alone is counted as spread between draws."""


@dataclass
class DrawHistory:
    """One row's scores in successive draws. It holds only plain values, so that a checkpoint can store it.

    Attributes:
        attempt_count: The number of draws made, including those that gave no score.
        values: The scores.
        first_replicates: The jackknife replicates of the first score.
        sampling_variances: For each later score, half the jackknife variance of its difference from the
            first.
    """

    attempt_count: int = 0
    values: list[float] = field(default_factory=list)
    first_replicates: list[float] = field(default_factory=list)
    sampling_variances: list[float] = field(default_factory=list)

    def add(self, score: Estimate | None) -> None:
        """Record the next draw. `score` is None if the draw couldn't be scored."""
        self.attempt_count += 1
        if score is None or not math.isfinite(score.value):
            return
        if not self.values:
            self.first_replicates = list(score.replicates)
        elif len(score.replicates) == len(self.first_replicates) > 1:
            first = Estimate(self.values[0], replicates=tuple(self.first_replicates))
            difference = Jackknife.from_estimate(score) - Jackknife.from_estimate(first)
            self.sampling_variances.append(difference.standard_error**2 / 2)
        self.values.append(score.value)


@dataclass
class ControlSpread[Key: Hashable]:
    """The scores of a control's draws by row, and the interval half-widths that they imply.

    Attributes:
        max_draws: The most draws for one row.
        fraction: The fraction of the speech on which the draws are scored.
        histories: The draws so far.
    """

    max_draws: int = MAX_DRAWS
    fraction: float = 1.0
    histories: dict[Key, DrawHistory] = field(default_factory=dict)

    def add(self, key: Key, score: Estimate | None) -> None:
        """Record the next draw of the row `key`."""
        self.histories.setdefault(key, DrawHistory()).add(score)

    def collect(
        self,
        differences: Mapping[Key, Estimate],
        score_draw: Callable[[int, list[Key]], Mapping[Key, Estimate]],
    ) -> None:
        """Make draws until each difference is decided or has `max_draws`.

        Args:
            differences: The model's score minus the control's, with paired intervals.
            score_draw: Given a draw's index and some rows, returns the scores of that draw.
        """
        histories = {key: self.histories.setdefault(key, DrawHistory()) for key in differences}
        while pending := [key for key in differences if self._needs_draw(histories[key], differences[key])]:
            index = min(histories[key].attempt_count for key in pending)
            keys = [key for key in pending if histories[key].attempt_count == index]
            scores = score_draw(index, keys)
            for key in keys:
                histories[key].add(scores.get(key))

    def _needs_draw(self, history: DrawHistory, difference: Estimate) -> bool:
        if history.attempt_count >= self.max_draws or not difference.has_interval:
            return False
        if len(history.values) < MIN_DRAWS:
            return history.attempt_count - len(history.values) < MIN_DRAWS - 1
        if difference.low <= 0 <= difference.high:
            return False
        deviation = math.sqrt(2 * variance(history.values))
        threshold = get_t_quantile(len(history.values) - 1, DECISIVE_PROBABILITY)
        return deviation < abs(difference.value) < threshold * deviation

    def compute_half_width(self, key: Key, averaged_draws: int = 1) -> float:
        """Return the half-width that the spread adds to a 95% interval, or NaN without `MIN_DRAWS` scores.

        Args:
            key: The row.
            averaged_draws: How many draws the reported control is the mean of.
        """
        from scipy.special import chdtri

        history = self.histories.get(key, DrawHistory())
        if len(history.values) < MIN_DRAWS:
            return math.nan
        degrees = len(history.values) - 1
        # A subset has more sampling noise than the whole, and its chance excess must not count as spread.
        noise_quantile = float(chdtri(degrees, SUBSET_NOISE_PROBABILITY)) / degrees
        noise = fmean(history.sampling_variances or [0.0]) * (1 + (noise_quantile - 1) * (1 - self.fraction))
        draw_variance = max(0.0, variance(history.values) - noise)
        return get_t_quantile(degrees) * math.sqrt(draw_variance * (1 + 1 / averaged_draws))


def widen_interval(difference: Estimate, half_width: float, limits: Limits = None) -> Estimate:
    """Add `half_width` to a difference's interval in quadrature. A NaN removes the interval.

    Args:
        difference: The difference of two scores, with its paired interval.
        half_width: The result of `ControlSpread.compute_half_width`.
        limits: The range of each score. The interval is clipped to the range of their difference.
    """
    value, span = difference.value, limits and (limits[0] - limits[1], limits[1] - limits[0])
    low = value - math.hypot(value - difference.low, half_width)
    high = value + math.hypot(difference.high - value, half_width)
    return Estimate(value, clip_to_limits(low, span), clip_to_limits(high, span))
