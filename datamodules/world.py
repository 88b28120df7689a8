"""WORLD analysis and synthesis, with the envelope as a true mel-cepstrum."""

import warnings
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import numpy as np

from voxlens.datamodules.summary import Features

F0_FLOOR, F0_CEILING = 71.0, 800.0  # Hz
FILL_SECONDS = 0.05  # seconds
D4C_RATE = 16000  # Hz
POWER_FLOOR = 1e-12  # 19 dB under 16-bit noise, so that digital silence has a finite logarithm of usual size


@dataclass(frozen=True)
class Frames:
    """WORLD features of a recording. Frame `i` stands for the time `i * frame_period`."""

    f0: np.ndarray
    """(T,) Hz, 0 where unvoiced."""
    mcep: np.ndarray
    """(T, coefficients)."""


@cache
def import_pyworld() -> ModuleType:
    """Import pyworld without its deprecation warning."""
    with warnings.catch_warnings(action="ignore"):  # it imports pkg_resources
        import pyworld

    return pyworld


def warp_frequency(omega: np.ndarray, alpha: float) -> np.ndarray:
    """Return the phase of a first-order all-pass filter: w + 2 atan(a sin w / (1 - a cos w))."""
    return omega + 2 * np.arctan2(alpha * np.sin(omega), 1 - alpha * np.cos(omega))


@cache
def find_all_pass_constant(sample_rate: int) -> float:
    """Return the alpha, to three decimals, whose warping is closest to the mel scale log(1 + f / 1000)."""
    position = np.arange(1000) / 1000
    mel = np.log1p(position * sample_rate / 2000)
    warped = np.stack([warp_frequency(np.pi * position, alpha) for alpha in position])
    return float(position[np.square(warped / warped[:, -1:] - mel / mel[-1]).sum(1).argmin()])


@cache
def build_cepstral_maps(features: Features) -> tuple[np.ndarray, np.ndarray]:
    """Return the linear maps from a log power spectrum to its mel-cepstrum, (bins, M), and back.

    log P(w) = 2 sum_m c_m cos(m warp(w)), so c_m is a cosine integral over warped frequency.
    """
    alpha = find_all_pass_constant(features.sample_rate)
    bins = import_pyworld().get_cheaptrick_fft_size(features.sample_rate) // 2 + 1
    omega = np.linspace(0, np.pi, bins)
    cosines = np.cos(np.arange(features.coefficients)[:, None] * warp_frequency(omega, alpha))
    weights = (1 - alpha**2) / (1 - 2 * alpha * np.cos(omega) + alpha**2) / (bins - 1)
    weights[[0, -1]] /= 2
    encode = (cosines * weights).T
    encode[:, 0] /= 2
    return encode, 2 * cosines


def encode_envelope(envelope: np.ndarray, features: Features) -> np.ndarray:
    """Convert (T, bins) power to (T, coefficients)."""
    return _multiply(np.log(envelope), build_cepstral_maps(features)[0])


def decode_envelope(mcep: np.ndarray, features: Features) -> np.ndarray:
    """Convert (T, coefficients) to (T, bins) power."""
    return np.exp(_multiply(mcep, build_cepstral_maps(features)[1]))


def _multiply(frames: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    # Not BLAS: files are analysed on all cores at once, and its idle threads would spin on them.
    return np.einsum("ti,io->to", frames, np.ascontiguousarray(matrix))


def get_frame_times(frames: int, features: Features) -> np.ndarray:
    """Return the (frames,) times of the frames, in seconds."""
    return np.arange(frames) * features.frame_period


def track_f0(waveform: np.ndarray, features: Features) -> np.ndarray:
    """Return (T,) F0 in Hz, 0 where unvoiced."""
    x, rate = np.ascontiguousarray(waveform, np.float64), features.sample_rate
    settings = {"f0_floor": F0_FLOOR, "f0_ceil": F0_CEILING, "frame_period": 1000 * features.frame_period}
    if features.f0_tracker == "harvest":
        return import_pyworld().harvest(x, rate, **settings)[0]
    f0, times = import_pyworld().dio(x, rate, **settings)
    f0 = import_pyworld().stonemask(x, f0, times, rate)
    if features.f0_tracker == "dio" or not f0.any():
        return f0
    return np.where(f0 > 0, f0, import_pyworld().stonemask(x, _fill_f0_gaps(f0, features), times, rate))


def _fill_f0_gaps(f0: np.ndarray, features: Features) -> np.ndarray:
    """Extend F0 by `FILL_SECONDS` from every voiced frame, by interpolating its logarithm.

    DIO gives up at the edges of voicing and in creak, which are then synthesised as noise. Filling too much
    does little harm, since the aperiodicity still marks a frame as unvoiced.
    """
    from scipy.ndimage import maximum_filter1d

    voiced, frames = f0 > 0, np.arange(len(f0))
    near = maximum_filter1d(voiced, 2 * round(FILL_SECONDS / features.frame_period) + 1)
    return np.exp(np.interp(frames, frames[voiced], np.log(f0[voiced]))) * near


def analyze(waveform: np.ndarray, features: Features) -> Frames:
    """Return the F0 and mel-cepstrum of a (samples,) waveform."""
    x = np.ascontiguousarray(waveform, np.float64)
    f0 = track_f0(x, features)
    envelope = import_pyworld().cheaptrick(x, f0, get_frame_times(len(f0), features), features.sample_rate)
    return Frames(f0, encode_envelope(np.maximum(envelope, POWER_FLOOR), features))


def compute_aperiodicity(waveform: np.ndarray, f0: np.ndarray, features: Features) -> np.ndarray:
    """Return the (T, bins) aperiodicity, which only synthesis needs."""
    x, f0 = np.ascontiguousarray(waveform, np.float64), np.ascontiguousarray(f0, np.float64)
    times, rate = get_frame_times(len(f0), features), features.sample_rate
    if rate >= D4C_RATE:
        return import_pyworld().d4c(x, f0, times, rate)
    import soxr

    # D4C reads the spectrum up to 7.9 kHz. Where there is none, it calls every frame unvoiced.
    wide = import_pyworld().d4c(np.append(soxr.resample(x, rate, D4C_RATE), 0.0), f0, times, D4C_RATE)
    bins = import_pyworld().get_cheaptrick_fft_size(rate) // 2 + 1
    nearest = np.rint(np.linspace(0, rate / D4C_RATE, bins) * (wide.shape[1] - 1)).astype(int)
    return np.ascontiguousarray(wide[:, nearest])


def synthesize(frames: Frames, noise: np.ndarray, samples: int, features: Features) -> np.ndarray:
    """Return a waveform of exactly `samples` samples, from frames and their aperiodicity."""
    # A repeated last frame covers the tail, and WORLD needs two frames to interpolate between.
    f0, envelope, noise = (
        np.ascontiguousarray(np.concatenate([part, part[-1:]]), np.float64)
        for part in (frames.f0, decode_envelope(frames.mcep, features), noise)
    )
    waveform = import_pyworld().synthesize(
        f0, envelope, noise, features.sample_rate, 1000 * features.frame_period
    )
    return waveform[:samples].astype(np.float32)
