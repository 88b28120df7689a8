"""Distinguishing speech from pauses, and from tones and noise."""

__lazy_modules__ = ["scipy"]

import numpy as np
from scipy import ndimage, signal

from voxlens.datamodules.summary import Features
from voxlens.datamodules.world import build_cepstral_maps

HOP_SECONDS = 0.005
HIGH_PASS_HZ = 150  # Removes rumble and hum.
SILENCE_DB, MIN_BURST_DB, MAX_NOISE_DB = -30, -20, -12  # Relative to the speech level.
NOISE_SECONDS, NOISE_RANGE_DB = 0.5, 10  # Stationary noise stays this long within this range.
MIN_PAUSE_SECONDS = 0.25  # A shorter gap, such as the closure of a stop, is part of the speech.
MARGIN_SECONDS = 0.02  # The part of a pause that is kept with the adjacent speech.
MIN_VOICED_SECONDS = 0.5
MIN_ARTICULATION_DB = 1.0
"""Two seconds of clean speech measure over 1.6 dB. Tones, buzzes, sweeps and melodies measure under 0.9."""


def _count_frames(seconds: float) -> int:
    return 2 * round(seconds / HOP_SECONDS / 2) + 1


def _dilate(mask: np.ndarray, seconds: float) -> np.ndarray:
    return ndimage.maximum_filter1d(mask, _count_frames(seconds))


def find_speech(waveform: np.ndarray, rate: int) -> np.ndarray:
    """Return a (samples,) mask of the speech and its margins.

    A pause is anything under `SILENCE_DB`, a burst that stays under `MIN_BURST_DB`, or stationary noise under
    `MAX_NOISE_DB`. The speech level comes from the loudest frames, so long pauses don't change it.
    """
    if not waveform.any():
        return np.zeros(len(waveform), bool)
    hop = round(HOP_SECONDS * rate)
    offset = -int(np.abs(waveform).argmax()) % hop  # Frames aligned to the peak make this shift-invariant.
    padded = np.pad(waveform.astype(np.float32), (offset, -(offset + len(waveform)) % hop))
    sections = signal.butter(2, HIGH_PASS_HZ, "highpass", fs=rate, output="sos").astype(np.float32)
    power = np.square(signal.sosfilt(sections, padded)).reshape(-1, hop).mean(1, dtype=np.float64)
    fine_db, smooth_db = (
        10 * np.log10(np.maximum(ndimage.uniform_filter1d(power, _count_frames(seconds)), 1e-20))
        for seconds in (0.025, 0.05)
    )
    peak_db = ndimage.median_filter(fine_db, _count_frames(0.2)).max()  # The median ignores clicks.
    level = np.median(fine_db[fine_db > peak_db - 15])
    high = ndimage.maximum_filter1d(smooth_db, _count_frames(NOISE_SECONDS))
    low = ndimage.minimum_filter1d(smooth_db, _count_frames(NOISE_SECONDS))
    stationary = (high - low < NOISE_RANGE_DB) & (high < level + MAX_NOISE_DB) & (high > level + SILENCE_DB)
    noise = _dilate(stationary, NOISE_SECONDS)
    bursts, _ = ndimage.label((fine_db > level + SILENCE_DB) & ~noise)
    speech = np.isin(bursts, np.unique(bursts[(fine_db > level + MIN_BURST_DB) & ~noise]))
    width = _count_frames(MIN_PAUSE_SECONDS)
    closed = ~_dilate(~_dilate(np.pad(speech, width), MIN_PAUSE_SECONDS), MIN_PAUSE_SECONDS)[width:-width]
    frame_mask = _dilate(closed, 2 * MARGIN_SECONDS) & padded.reshape(-1, hop).any(1)
    mask = np.zeros(len(padded) + hop, bool)
    for start, stop in hop * np.flatnonzero(np.diff(frame_mask, prepend=False, append=False)).reshape(-1, 2):
        shift = np.abs(padded[start:stop]).argmax() % hop  # Aligns each region to its own peak.
        shift -= hop * (2 * shift > hop and start > 0)
        mask[start + shift : stop + shift] = True
    return mask[offset : offset + len(waveform)]


def compute_boundary_gain(speech: np.ndarray, rate: int) -> np.ndarray:
    """Return a (samples,) gain that falls to 0 at each edge of the mask `speech`, to prevent clicks."""
    return np.abs(2 * ndimage.uniform_filter1d(speech.astype(np.float32), round(HOP_SECONDS * rate)) - 1)


def contains_speech(table: np.ndarray, features: Features) -> bool:
    """Return whether a frame table has voiced frames whose spectral envelope varies as articulation does.

    Articulation changes the envelope in several independent directions. The envelope of a tone or buzz is a
    function of its pitch and level, and noise is unvoiced or stationary. So the level and a polynomial in log
    F0 are removed from the smoothed envelope under 4 kHz, and the RMS of the third principal component of the
    residual must reach `MIN_ARTICULATION_DB`.
    """
    voiced = table[:, 0] > 0
    if voiced.sum() * features.frame_period < MIN_VOICED_SECONDS:
        return False
    decoder = build_cepstral_maps(features)[1]
    bins = np.linspace(0, min(8000 / features.sample_rate, 1) * (decoder.shape[1] - 1), 64, endpoint=False)
    envelope = 10 / np.log(10) * table[:, 1:] @ decoder[:, bins.astype(int)]
    envelope = np.maximum(envelope - envelope.max(1, keepdims=True), -40)
    envelope = ndimage.median_filter(envelope, (_count_frames(0.05), 1))[voiced]
    log_f0 = np.log(table[voiced, 0], dtype=np.float64)
    basis = np.vander((log_f0 - log_f0.mean()) / (log_f0.std() + 1e-3), 6)
    residual = envelope - basis @ np.linalg.lstsq(basis, envelope, rcond=None)[0]
    return bool(np.linalg.svd(residual, compute_uv=False)[2] / np.sqrt(residual.size) >= MIN_ARTICULATION_DB)
