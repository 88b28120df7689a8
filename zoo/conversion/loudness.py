"""Level matching and peak limiting."""

__lazy_modules__ = ["scipy.ndimage"]

import numpy as np
from scipy.ndimage import minimum_filter1d, uniform_filter1d

MAX_AMPLITUDE = 0.99
MAX_RMS = 0.5  # The limiter would distort louder speech.
RAMP_SECONDS = 0.005  # The limiter's attack and release time.
MAX_ITERATIONS = 4


def compute_rms(waveform: np.ndarray) -> float:
    """Return the RMS level without the DC offset."""
    return float(waveform.std(dtype=np.float64)) if len(waveform) else 0.0


def limit_peak(waveform: np.ndarray) -> np.ndarray:
    """Scale audio far above full scale, such as floats in the range of int16, to a peak of 1."""
    return waveform / max(1, np.abs(waveform).max()) if compute_rms(waveform) > MAX_RMS else waveform


def match_level(waveform: np.ndarray, rms: float, rate: int) -> np.ndarray:
    """Scale `waveform` to `rms`, with a limiter, since WORLD's pulses peak higher than speech does."""
    width = 2 * round(RAMP_SECONDS * rate / 2) + 1
    for _ in range(MAX_ITERATIONS):  # Limiting lowers the level slightly, and the next iteration restores it.
        if not (current_rms := compute_rms(waveform)):
            break
        waveform = waveform * np.float32(rms / current_rms)
        if np.abs(waveform).max() <= MAX_AMPLITUDE:
            break
        max_gain = MAX_AMPLITUDE / np.maximum(np.abs(waveform), MAX_AMPLITUDE)
        waveform = waveform * uniform_filter1d(minimum_filter1d(max_gain, width), width)
    return waveform
