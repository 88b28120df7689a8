"""Validation and resampling of the waveforms that a Python caller passes."""

import os
from typing import Any

import numpy as np
import torch

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.audio.files import to_mono

Audio = str | os.PathLike[str] | tuple[Any, int]
"""A file, or a waveform with its sample rate."""
MAX_CHANNELS = 8
"""An array with more channels is probably a batch of recordings, which must not be mixed down."""


def to_mono_waveform(waveform: Any, rate: Any) -> np.ndarray:
    """Return (samples,) float32 from an array or a tensor, whose channels may be on either axis."""
    if isinstance(rate, str | None) or not 1000 <= rate <= 10**6:
        raise VoxlensError(f"rate must be a sample rate in Hz, such as 16000, not {rate!r}.")
    if isinstance(waveform, torch.Tensor):
        waveform = (waveform.float() if waveform.is_floating_point() else waveform).detach().cpu()
    samples = np.asarray(waveform)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / 2.0 ** (8 * samples.itemsize - 1)
    if samples.dtype.kind != "f":
        raise VoxlensError(
            f"waveform is {samples.dtype}. Give floats with a full scale of 1, int16 or int32."
        )
    if not np.isfinite(samples).all():
        raise VoxlensError("waveform has samples that are NaN or infinite.")
    samples = samples.astype(np.float32)
    if samples.ndim == 2 and 0 < min(samples.shape) <= MAX_CHANNELS:
        samples = to_mono(samples if samples.shape[0] > samples.shape[1] else samples.T)
    if samples.ndim != 1 or not len(samples):
        raise VoxlensError(
            f"waveform has shape {samples.shape}. Give one recording, with at most {MAX_CHANNELS} channels."
        )
    return samples


def resample_waveform(waveform: Any, rate: Any, new_rate: int) -> np.ndarray:
    """Return `waveform` as mono samples at `new_rate`, with the resampler that reads audio files."""
    import soxr

    samples = to_mono_waveform(waveform, rate)
    return samples if rate == new_rate else soxr.resample(samples, rate, new_rate)
