"""Signal processing for probe targets and references. Every frame is centred on its time."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxlens.core.contract import Track
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.mel import MEL_HOP, compute_mel_power
from voxlens.datamodules.summary import Features

MAX_F0_DISAGREEMENT = 0.05
"""The maximum relative difference between two trackers for a reliable F0."""
BANDS = 20
MAX_FREQUENCY = 8000.0
POWER_FLOOR = 1e-12
"""Keeps the logarithm of digital silence finite; below the noise of 16-bit audio in any band."""


def get_sample_rate(waveform: Track) -> int:
    """Return the waveform's sample rate in Hz."""
    return round(1 / waveform.hop)


def compute_band_edges(rate: int) -> np.ndarray:
    """Return (BANDS + 1,) frequencies in Hz, evenly spaced up to 8 kHz or the Nyquist frequency."""
    return np.linspace(0, min(MAX_FREQUENCY, rate / 2), BANDS + 1)


def band_energy(waveform: Track) -> Track:
    """Return the power in dB after each of 20 Butterworth filters of order 2, under a 20 ms Hann window.

    (B, samples) -> (B, frames, 20), a frame every 2.5 ms.
    """
    from scipy import ndimage, signal

    rate, samples = get_sample_rate(waveform), waveform.values.double().numpy()
    block = max(1, round(rate * 0.0025))
    samples = np.pad(samples, ((0, 0), (0, -samples.shape[1] % block)))
    samples[:, ::2] += 1e-30  # This keeps the filters out of the slow denormal range during digital silence.
    edges, powers = compute_band_edges(rate), []
    for low, high in pairwise(edges):
        if low == 0:
            sections = signal.butter(2, high, "lowpass", fs=rate, output="sos")
        elif high == rate / 2:
            sections = signal.butter(2, low, "highpass", fs=rate, output="sos")
        else:
            sections = signal.butter(2, (low, high), "bandpass", fs=rate, output="sos")
        squares = signal.sosfilt(sections, samples) ** 2
        powers.append(squares.reshape(len(samples), -1, block).mean(2))
    window = np.hanning(9)
    power = ndimage.convolve1d(np.stack(powers, 2), window / window.sum(), axis=1, mode="nearest")
    decibels = torch.from_numpy(10 * np.log10(power + POWER_FLOOR)).float()
    return Track(decibels, block / rate, waveform.offset + (block - 1) / 2 / rate)


def spectrogram(waveform: Track, seconds: float) -> Track:
    """Return STFT magnitudes under a Blackman window, with a hop of an eighth of the window.

    (B, samples) -> (B, frames, bins), scaled so that a sinusoid of amplitude 1 peaks at 1/2.
    """
    size = 2 * round(seconds * get_sample_rate(waveform) / 2)
    hop, window = max(1, size // 8), torch.blackman_window(size)
    spectra = torch.stft(
        waveform.values.float(),
        size,
        hop,
        window=window / window.sum(),
        pad_mode="constant",
        return_complex=True,
    )
    return Track(spectra.abs().mT + POWER_FLOOR**0.5, hop * waveform.hop, waveform.offset)


def log_mel(waveform: Track) -> Track:
    """Return the power in dB in 40 mel bands up to 8 kHz: (B, samples) -> (B, frames, 40)."""
    rate = get_sample_rate(waveform)
    max_frequency = min(MAX_FREQUENCY, rate / 2)
    power = np.stack(
        [compute_mel_power(samples, rate, 40, high=max_frequency) for samples in waveform.values.numpy()]
    )
    return Track(10 * (torch.from_numpy(power).float() + POWER_FLOOR).log10(), MEL_HOP, waveform.offset)


def mfcc(waveform: Track) -> Track:
    """Return the first 13 coefficients of the orthonormal DCT of `log_mel`."""
    from scipy import fft

    mel = log_mel(waveform)
    return Track(torch.from_numpy(fft.dct(mel.values.numpy(), norm="ortho")[..., :13]), mel.hop, mel.offset)


def track_reliable_f0(waveform: Track, counts: Sequence[int]) -> Track:
    """Return Harvest's F0 in Hz where DIO agrees and 0 elsewhere, from each row's first `counts` samples.

    Harvest alone finds an F0 in many unvoiced frames, and those are noise to a probe.
    """
    from voxlens.datamodules import cache, world

    harvest, dio = (
        Features(sample_rate=get_sample_rate(waveform), f0_tracker=name) for name in ("harvest", "dio")
    )

    def track(samples: np.ndarray) -> np.ndarray:
        dio_f0 = world.track_f0(samples, dio) if len(samples) else np.zeros(1)
        harvest_f0 = world.track_f0(samples, harvest) if dio_f0.any() else dio_f0
        return np.where(
            np.abs(dio_f0 - harvest_f0) <= MAX_F0_DISAGREEMENT * harvest_f0, harvest_f0, 0
        ).astype(np.float32)

    rows = [samples[:count].numpy() for samples, count in zip(waveform.values, counts, strict=True)]
    keys = [cache.compute_digest("trusted F0", harvest, MAX_F0_DISAGREEMENT, samples) for samples in rows]
    tracks = [
        cache.load_or_compute(key, partial(track, samples)) for key, samples in zip(keys, rows, strict=True)
    ]
    padded = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(part) for part in tracks], batch_first=True)
    return Track(padded, harvest.frame_period, waveform.offset)


def import_torchaudio() -> Any:
    """Import torchaudio, or raise a VoxlensError that explains the failure."""
    try:
        import torchaudio
    except (ImportError, OSError, RuntimeError) as error:
        raise VoxlensError(
            f"torchaudio doesn't load beside torch {torch.__version__} ({error}). The usual cause is a "
            "mismatch between their builds, such as a CPU-only torch with a CUDA torchaudio. "
            "Install both from one index."
        ) from error
    return torchaudio


def predict_next(samples: Tensor, coefficients: Tensor) -> Tensor:
    """Return the linear prediction of sample t + 1 at each position t of (B, samples)."""
    from scipy import signal

    full = signal.oaconvolve(samples.double().numpy(), coefficients.numpy()[None], axes=1)
    return torch.from_numpy(full[:, : samples.shape[1]]).float()
