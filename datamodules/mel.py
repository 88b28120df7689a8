"""Log mel energies, and the stream `mel`."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MEL_HOP = 0.01
"""Seconds between frames."""
MEL_WINDOW = 0.025
"""Seconds in a frame."""
_FRAMES_PER_CHUNK = 2048


@cache
def _build_filter_bank(rate: int, size: int, bands: int, low: float, high: float) -> np.ndarray:
    """Return (bins, bands) triangles of height 1, evenly spaced on the scale log(1 + f / 700)."""
    edges = 700 * np.expm1(np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2))
    hertz = np.fft.rfftfreq(size, 1 / rate)
    triangles = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(bands)]
    return np.stack(triangles, 1).astype(np.float32)


def compute_mel_power(
    waveform: np.ndarray, rate: int, bands: int = 80, low: float = 0.0, high: float | None = None
) -> np.ndarray:
    """Return (frames, bands) power from `low` to `high` Hz, in Hann windows centered on i * MEL_HOP."""
    from scipy import fft

    half = round(MEL_WINDOW * rate / 2)
    window = np.hanning(2 * half + 1)[:-1]
    window = (window / window.sum()).astype(np.float32)  # So that the level doesn't depend on the rate.
    size = 1 << (2 * half - 1).bit_length()
    frames = sliding_window_view(np.pad(np.asarray(waveform, np.float32), half), 2 * half)
    centers = np.rint(np.arange(len(waveform) * round(1 / MEL_HOP) // rate + 1) * MEL_HOP * rate).astype(int)
    filters = _build_filter_bank(rate, size, bands, low, high or rate / 2)
    parts = np.split(centers, range(_FRAMES_PER_CHUNK, len(centers), _FRAMES_PER_CHUNK))
    spectra = (np.abs(fft.rfft(frames[part] * window, size)) ** 2 for part in parts)
    # Not BLAS: files are analysed on all cores at once, and its idle threads would spin on them.
    return np.concatenate([np.einsum("tf,fb->tb", spectrum, filters) for spectrum in spectra])


def log_mel(waveform: np.ndarray, rate: int, bands: int = 80) -> np.ndarray:
    """Return the (frames, bands) float32 natural logarithm of the mel power of a (samples,) waveform."""
    return np.log(compute_mel_power(waveform, rate, bands) + np.float32(1e-12))


def compute_mel_stream(waveform: np.ndarray, rate: int) -> tuple[np.ndarray, float]:
    """Return 80 log mel energies every 10 ms, and that hop."""
    return log_mel(waveform, rate), MEL_HOP
