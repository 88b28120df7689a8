"""Verification that two recordings have the same text, from the audio, since file names can mislead."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.ndimage import uniform_filter1d

from voxlens.datamodules.world import warp_frequency

HOP = 4  # frames that are averaged into one of 20 ms
ORDER = 7  # coefficients, with c0. Higher ones say more about the voice than about the text.
CONTEXT_RADIUS = 4  # averaged frames of context on either side
MEAN_WINDOW = 25  # averaged frames in the running mean that is taken out
WARPS = (-0.06, -0.03, 0.0, 0.03, 0.06)  # all-pass constants, which stand for vocal tracts of other lengths
MIN_AGREEMENT, MIN_STRICT_AGREEMENT = 0.15, 0.3
"""Few pairs of different texts have an agreement above the first, and hardly any above the second."""


@cache
def _get_warping_matrix(coefficients: int, alpha: float) -> np.ndarray:
    """Return (coefficients, ORDER): the map to the low coefficients on a warped frequency axis."""
    omega = (np.arange(256) + 0.5) * np.pi / 256
    return np.cos(np.outer(range(coefficients), warp_frequency(omega, alpha))) @ np.cos(
        np.outer(omega, range(ORDER))
    )


def _compute_features(mcep: np.ndarray, alpha: float) -> np.ndarray:
    """Map (T, M) to (T / HOP, context, ORDER) unit vectors, without the running mean and the variance."""
    features = mcep[: len(mcep) // HOP * HOP].reshape(-1, HOP, mcep.shape[1]).mean(1)
    features = features @ _get_warping_matrix(mcep.shape[1], alpha)
    features -= uniform_filter1d(features, MEAN_WINDOW, 0)
    padded = np.pad(features / (features.std(0) + 1e-9), ((CONTEXT_RADIUS, CONTEXT_RADIUS), (0, 0)))
    stacked = np.stack([padded[shift : shift + len(features)] for shift in range(2 * CONTEXT_RADIUS + 1)], 1)
    return stacked / (np.linalg.norm(stacked, axis=(1, 2), keepdims=True) + 1e-9)


def compute_agreement(a: np.ndarray, b: np.ndarray) -> float:
    """Return 1 - d(a, b) / d(a, reversed b), for (T, M) mel-cepstra with c0 and without silence.

    d is the mean cosine distance after DTW, at the best of `WARPS`. Backwards, b has the same voice, sounds
    and length, but another text. So the value is near 0 for two texts, and 1 for one recording.
    """
    from voxlens.zoo.conversion.dtw import find_warping_path  # numba is slow to import

    def compute_distance(x: np.ndarray, y: np.ndarray) -> float:
        cost = 1 - x.reshape(len(x), -1) @ y.reshape(len(y), -1).T
        return float(cost[*find_warping_path(cost).T].mean())

    if min(len(a), len(b)) < HOP * MEAN_WINDOW // 2:
        return 0.0
    versions = [(_compute_features(a, alpha), _compute_features(b, -alpha)) for alpha in WARPS]
    forward_distance = min(compute_distance(x, y) for x, y in versions)
    reversed_distance = min(compute_distance(x, y[::-1, ::-1]) for x, y in versions)
    return 1 - forward_distance / max(reversed_distance, 1e-9)


def verify_pairs(agreements: Sequence[float]) -> list[bool]:
    """Return which of two speakers' candidate pairs are real. If most fail, a stricter threshold holds."""
    are_names_reliable = 2 * sum(value > MIN_AGREEMENT for value in agreements) > len(agreements)
    return [value > (MIN_AGREEMENT if are_names_reliable else MIN_STRICT_AGREEMENT) for value in agreements]
