"""Singular values of a layer's low and high frequency bands, split by a Linkwitz-Riley crossover."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from voxlens.callbacks.activations import Activation, Layer
from voxlens.callbacks.probes.rows import MAX_UNITS
from voxlens.callbacks.statistics.moments import CovarianceSums
from voxlens.callbacks.waveform.base import ProbeExtension
from voxlens.core.results import ResultTable, RowKey

CUTOFF_HZ = 80.0
"""Hz."""
MIN_RATE = 1000.0
"""Positions per second. A slower layer has little bandwidth above the cutoff."""
STRIDE = 5
"""Every position is filtered, and one in five enters the covariance, which leaves it unbiased."""
TRANSIENT_SECONDS = 0.03
"""Seconds skipped at the start of each utterance, while the filters' transient decays."""
MAX_BATCHES = 20
BANDS = ("baseband", "wideband")


def _filter(x: np.ndarray, gain: float, stride: int) -> np.ndarray:
    out = np.empty((2, (len(x) + stride - 1) // stride, x.shape[1]))
    # Initialized to the first value, so that an offset causes no transient.
    first, low, high = x[0].astype(np.float64), x[0].astype(np.float64), np.zeros(x.shape[1])
    for t in range(len(x)):
        output_index, is_output = t // stride, t % stride == 0
        for unit in range(x.shape[1]):
            lowpass_1 = first[unit] + gain * (x[t, unit] - first[unit])
            first[unit] = 2 * lowpass_1 - first[unit]
            lowpass_2 = low[unit] + gain * (lowpass_1 - low[unit])
            low[unit] = 2 * lowpass_2 - low[unit]
            highpass_1 = x[t, unit] - lowpass_1
            highpass_residual = high[unit] + gain * (highpass_1 - high[unit])
            high[unit] = 2 * highpass_residual - high[unit]
            if is_output:
                out[0, output_index, unit], out[1, output_index, unit] = (
                    lowpass_2,
                    highpass_1 - highpass_residual,
                )
    return out


@cache
def _compile_filter() -> Callable[[np.ndarray, float, int], np.ndarray]:
    import numba

    return numba.njit(_filter, cache=True)


def apply_crossover(x: Tensor, rate: float, stride: int = 1) -> Tensor:
    """Return the (2, time / stride, units) low and high outputs of a second-order crossover on x.

    Each is two first-order Butterworth sections, run as trapezoidal integrators across all units at once.
    """
    warped = math.tan(math.pi * CUTOFF_HZ / rate)
    return torch.from_numpy(_compile_filter()(x.float().contiguous().numpy(), warped / (1 + warped), stride))


def has_high_frame_rate(layer: Layer) -> bool:
    """Return whether the layer has `MIN_RATE` or more positions per second."""
    return layer.is_timed and (layer.tap.hop or 0) <= 1 / MIN_RATE


class CrossoverSpectrum(ProbeExtension):
    """The singular values of each layer's centered activations in each band, over the root of their count.

    It applies to networks that work on samples, and not to the first layers of a front end.
    """

    def reset(self) -> None:
        layers = self.prober.layers
        applies = any(map(self.prober.is_at_sample_rate, layers)) or all(map(has_high_frame_rate, layers))
        names = [
            x.name for x in layers if applies and has_high_frame_rate(x) and x.units * x.bands <= MAX_UNITS
        ]
        self._sums = {name: [CovarianceSums() for _ in BANDS] for name in names}
        self._batch_stride = math.ceil(len(self.extractor.batches) / MAX_BATCHES)

    def update(self, activation: Activation) -> None:
        hop, sums = activation.layer.tap.hop, self._sums.get(activation.layer.name)
        if sums is None or hop is None or activation.batch.index % self._batch_stride:
            return
        skipped = math.ceil(TRANSIENT_SECONDS / hop / STRIDE)
        for values, length in zip(activation.values, activation.lengths.tolist(), strict=True):
            if length > skipped * STRIDE:
                bands = apply_crossover(values[:length].flatten(1).cpu(), 1 / hop, STRIDE)[:, skipped:]
                for total, band in zip(sums, bands, strict=True):
                    total.add(band)

    def compute(self) -> ResultTable:
        table = ResultTable()
        for layer, band_sums in self._sums.items():
            for band, sums in zip(BANDS, map(self.extractor.ranks.sum_covariances, band_sums), strict=True):
                if len(sums.folds) and (covariance := sums.compute_covariance()).scatter.isfinite().all():
                    singular_values = (covariance.eigendecomposition[0] / covariance.count).sqrt()
                    table.series[RowKey(f"{band}_singular_values", layer=layer)] = singular_values.tolist()
        return table
