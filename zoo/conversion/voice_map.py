"""A voice outside the training set, as a linear map of the model's outputs in a few training voices.

Conversion to a training voice removes much of the source speaker's identity. The new speaker's recordings are
converted to those voices, which gives time-aligned pseudo-parallel data. A ridge regression then maps the
conversions of that data back to the recordings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from voxlens.datamodules.summary import Voice
from voxlens.datamodules.world import Frames
from voxlens.zoo.contract import Converts
from voxlens.zoo.conversion.frames import add_pause_variance, convert_f0, estimate_voice, normalize_mcep

MAX_ANCHORS = 4
RIDGE = 0.3
"""In units of an average coefficient's variance."""
MAX_WEIGHT = 2.5
"""Keeps the ridge penalty effective on the first coefficients, which vary far more than the others."""


def _convert_to_anchors(model: Converts, frames: Frames, source: Voice, anchors: Sequence[str]) -> np.ndarray:
    """Return (T, anchors x coefficients): the concatenated conversions, normalized and weighted."""
    voices = model.summary.voices
    std = np.mean([voices[name].mcep_std for name in anchors], 0)
    weight = np.minimum(std / std[1:].mean(), MAX_WEIGHT)
    outputs = [normalize_mcep(model.convert(frames, source, name), voices[name]) for name in anchors]
    return np.hstack([mcep * weight for mcep in outputs])


@dataclass(frozen=True)
class VoiceMap:
    """The regression, which is valid only for the model weights that it was fitted to."""

    statistics: Voice
    anchors: list[str]
    """The training speakers that speech is converted to first."""
    weights: np.ndarray
    """(anchors x coefficients + 1, coefficients), with the intercept last."""

    @classmethod
    def fit(cls, model: Converts, segments: Sequence[Frames]) -> Self:
        """Fit the map to `segments` of one speaker's speech without pauses."""
        voices = model.summary.voices
        by_pitch = sorted(voices, key=lambda name: voices[name].log_f0_mean)
        indices = np.linspace(0, len(voices) - 1, min(MAX_ANCHORS, len(voices))).round()
        anchors = [by_pitch[int(index)] for index in indices]
        statistics = add_pause_variance(estimate_voice(segments), voices[anchors[-1]])
        inputs = []
        for name in anchors:
            pseudo_source = [model.convert(frames, statistics, name) for frames in segments]
            source = add_pause_variance(estimate_voice(pseudo_source), statistics)
            inputs += [_convert_to_anchors(model, frames, source, anchors) for frames in pseudo_source]
        x, y = np.vstack(inputs), np.vstack([frames.mcep for frames in segments] * len(anchors)).astype(float)
        centered = x - x.mean(0)
        scatter = centered.T @ centered + RIDGE * len(x) * np.eye(x.shape[1])
        slopes = np.linalg.solve(scatter, centered.T @ y)
        slopes *= y.std(0) / np.maximum((centered @ slopes).std(0), 1e-9)  # Restores the variance.
        return cls(statistics, anchors, np.vstack([slopes, y.mean(0) - x.mean(0) @ slopes]))

    def convert(self, model: Converts, frames: Frames, source: Voice) -> Frames:
        """Convert `frames` of a speaker with the statistics `source` to this voice."""
        inputs = _convert_to_anchors(model, frames, source, self.anchors)
        # Not BLAS: files are converted on all cores at once, and its idle threads would spin on them.
        mcep = np.einsum("ti,io->to", inputs, self.weights[:-1]) + self.weights[-1]
        return Frames(convert_f0(frames.f0, source, self.statistics), mcep)
