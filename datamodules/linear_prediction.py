"""Linear prediction: a baseline for the models, and a reference for the probes."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def fit_linear_predictor(signals: Iterable[Tensor], order: int) -> Tensor:
    """Return (order,) a, with x[t+1] ~ sum_k a[k] x[t-k], from the signals' summed autocorrelation."""
    from scipy import fft, linalg

    # Padded to powers of two, signals share few sizes, and each size needs only one inverse transform.
    powers: dict[int, np.ndarray] = {}
    for samples in signals:
        size = 1 << (len(samples) + order).bit_length()
        spectrum = fft.rfft(samples.double().numpy(), size)
        powers[size] = powers.get(size, 0) + spectrum.real**2 + spectrum.imag**2
    lags = sum((fft.irfft(power)[: order + 1] for power in powers.values()), np.zeros(order + 1))
    lags[0] = lags[0] * (1 + 1e-12) + 1e-300
    return torch.from_numpy(linalg.solve_toeplitz(lags[:-1], lags[1:]))
