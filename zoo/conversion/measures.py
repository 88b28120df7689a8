"""Objective measures of conversion, on the frames that hold speech and without c0."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from voxlens.datamodules.summary import Features
from voxlens.datamodules.world import Frames, build_cepstral_maps

DB_PER_UNIT = 10 / math.log(10) * math.sqrt(2)  # for each unit of mel-cepstral distance
SILENCE_DB = -20.0  # dB below the utterance's mean power
MODULATION_WINDOW = 64  # frames in a modulation spectrum: bins 3.1 Hz apart, up to 100 Hz


def find_audible_frames(mcep: np.ndarray, features: Features) -> np.ndarray:
    """Return a (T,) mask of the frames above `SILENCE_DB`."""
    decoder = torch.from_numpy(build_cepstral_maps(features)[1])
    log_power = (torch.tensor(mcep, dtype=torch.float64) @ decoder).logsumexp(1)
    relative = log_power - log_power.logsumexp(0) + math.log(len(mcep))
    return (10 / math.log(10) * relative > SILENCE_DB).numpy()


@dataclass(frozen=True)
class Speech:
    """An utterance without its silence."""

    f0: np.ndarray
    mcep: np.ndarray
    """(T, coefficients - 1)."""

    @classmethod
    def from_frames(cls, frames: Frames, features: Features) -> Self:
        mask = find_audible_frames(frames.mcep, features)
        return cls(np.asarray(frames.f0, np.float64)[mask], np.asarray(frames.mcep, np.float64)[mask, 1:])


def compute_aligned_errors(a: Speech, b: Speech) -> tuple[float, float]:
    """Return MCD in dB and the RMS F0 error in cents, along the DTW path between two readings.

    MCD = mean of 10 / ln 10 * sqrt(2 * sum_m (a_m - b_m)^2). F0 counts where both are voiced, and its
    error is NaN if they never are.
    """
    from voxlens.zoo.conversion.dtw import find_warping_path

    distance = torch.cdist(torch.from_numpy(a.mcep), torch.from_numpy(b.mcep)).numpy()
    i, j = find_warping_path(distance).T
    voiced = (a.f0[i] > 0) & (b.f0[j] > 0)
    cents = 1200 * np.log2(a.f0[i][voiced] / b.f0[j][voiced])
    f0_error = math.sqrt(np.mean(cents**2)) if voiced.any() else math.nan
    return DB_PER_UNIT * float(distance[i, j].mean()), f0_error


def compute_modulation_power(mcep: torch.Tensor) -> torch.Tensor:
    """Map (..., T, M) to (..., windows, M, bins): the power in half-overlapping, zero-mean Hann windows."""
    windows = mcep.unfold(-2, MODULATION_WINDOW, MODULATION_WINDOW // 2)
    taper = torch.hann_window(MODULATION_WINDOW, dtype=mcep.dtype, device=mcep.device)
    spectrum = torch.fft.rfft((windows - windows.mean(-1, keepdim=True)) * taper)[..., 1:]
    return torch.view_as_real(spectrum).square().sum(-1)


class ModulationStatistics:
    """The summed variance and modulation spectra of a set of utterances, which need not be parallel."""

    def __init__(self) -> None:
        self.utterance_count = self.window_count = 0
        self.variance: np.ndarray | float = 0.0
        self.power: np.ndarray | float = 0.0

    def add(self, speech: Speech) -> None:
        self.utterance_count += 1
        self.variance += speech.mcep.var(0)
        if len(speech.mcep) >= MODULATION_WINDOW:
            power = compute_modulation_power(torch.from_numpy(speech.mcep)).numpy()
            self.window_count += len(power)
            self.power += power.sum(0)

    def merge(self, other: "ModulationStatistics") -> None:
        self.utterance_count += other.utterance_count
        self.window_count += other.window_count
        self.variance += other.variance
        self.power += other.power

    def compute_variance_ratio(self, target: "ModulationStatistics") -> float:
        """Return the mean over coefficients of the within-utterance variance, divided by the target's."""
        return float(
            np.mean(self.variance / self.utterance_count / (target.variance / target.utterance_count))
        )

    def compute_distance(self, target: "ModulationStatistics") -> float:
        """Return the RMS difference in dB between the mean modulation spectra."""
        if not (self.window_count and target.window_count):
            return math.nan
        power, target_power = (np.maximum(side.power / side.window_count, 1e-12) for side in (self, target))
        return float(np.sqrt(np.mean(np.square(10 * np.log10(power / target_power)))))


def compute_nearest_mcd(a: np.ndarray, pool: np.ndarray) -> float:
    """Return the MCD in dB from each frame of `a` to the nearest frame in `pool`."""
    return DB_PER_UNIT * float(torch.cdist(torch.from_numpy(a), torch.from_numpy(pool)).amin(1).mean())
