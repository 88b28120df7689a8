"""Transforms of WORLD frames. Conversion maps the mel-cepstrum, rescales F0 and keeps the aperiodicity."""

__lazy_modules__ = ["scipy.ndimage"]

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter1d

from voxlens.datamodules import world
from voxlens.datamodules.streams import compute_frame_table, compute_voice_totals, pool_voice_totals
from voxlens.datamodules.summary import Features, Voice
from voxlens.datamodules.world import Frames
from voxlens.zoo.conversion.loudness import limit_peak
from voxlens.zoo.conversion.speech_detection import find_speech

Network = Callable[[np.ndarray], np.ndarray]
"""Maps (T, coefficients) normalized by the source's statistics to the same normalized by the target's."""
SEGMENT_SECONDS = 20.0  # Converted at once, which bounds memory.
F0_LIMITS = world.F0_FLOOR / 2, world.F0_CEILING * 2


def convert_f0(f0: np.ndarray, source: Voice, target: Voice) -> np.ndarray:
    """Apply the log-Gaussian F0 transform. Unvoiced frames stay 0."""
    voiced = f0 > 0
    z_score = (np.log(f0, out=np.zeros(len(f0)), where=voiced) - source.log_f0_mean) / source.log_f0_std
    log_f0 = np.clip(z_score * target.log_f0_std + target.log_f0_mean, *np.log(F0_LIMITS))
    return np.where(voiced, np.exp(log_f0), 0)


def shift_pitch(frames: Frames, semitones: float) -> Frames:
    """Transpose the voiced frames, within `F0_LIMITS`."""
    shifted = np.clip(frames.f0 * 2 ** (semitones / 12), *F0_LIMITS)
    return Frames(np.where(frames.f0 > 0, shifted, 0), frames.mcep)


def normalize_mcep(frames: Frames, voice: Voice) -> np.ndarray:
    """Return the mel-cepstra as z-scores of `voice`."""
    return (frames.mcep - np.array(voice.mcep_mean)) / voice.mcep_std


def convert_frames(frames: Frames, source: Voice, target: Voice, network: Network | None = None) -> Frames:
    """Convert `frames` from `source` to `target`. Without `network`, this is the statistics-only baseline."""
    normalized = normalize_mcep(frames, source)
    mapped = network(normalized) if network else normalized
    return Frames(convert_f0(frames.f0, source, target), mapped * target.mcep_std + target.mcep_mean)


def split_segments(waveform: np.ndarray, features: Features) -> Iterator[np.ndarray]:
    """Yield consecutive segments, cut at the quietest 50 ms in the last quarter of `SEGMENT_SECONDS`."""
    max_length, window = round(SEGMENT_SECONDS * features.sample_rate), features.sample_rate // 20
    while len(waveform) > max_length + 40 * window:
        tail = waveform[max_length - 100 * window : max_length].reshape(100, window)
        boundary = max_length - (100 - np.square(tail).sum(1).argmin()) * window + window // 2
        yield waveform[:boundary]
        waveform = waveform[boundary:]
    if len(waveform):
        yield waveform


def analyze_segments(waveform: np.ndarray, features: Features) -> list[np.ndarray]:
    """Return the frame table of each segment: (T, 1 + coefficients), with F0 first."""
    return [compute_frame_table(segment, features) for segment in split_segments(waveform, features)]


def analyze_speech(
    waveform: np.ndarray, features: Features, seconds: float | None = None
) -> list[np.ndarray]:
    """Return the frame tables of the speech without its pauses, or of its first `seconds`."""
    waveform = limit_peak(waveform)
    stop = None if seconds is None else math.ceil(seconds * features.sample_rate)
    return analyze_segments(waveform[find_speech(waveform, features.sample_rate)][:stop], features)


def to_frames(table: np.ndarray) -> Frames:
    """Split a frame table into F0 and mel-cepstra."""
    return Frames(table[:, 0], table[:, 1:])


def find_sound(waveform: np.ndarray, rate: int) -> np.ndarray:
    """Return a (samples,) mask that is false in digital silence: over 10 ms from any nonzero sample."""
    return maximum_filter1d(waveform != 0, 2 * (rate // 100) + 1)


@dataclass(frozen=True)
class Recording:
    """A waveform with its WORLD frames."""

    waveform: np.ndarray
    frames: Frames
    features: Features

    def render(self, versions: Iterable[Frames]) -> list[np.ndarray]:
        """Synthesize each modified version of the frames as a waveform of the original length."""
        noise = world.compute_aperiodicity(self.waveform, self.frames.f0, self.features)
        # The network never trained on digital silence, so its output there is masked.
        mask = find_sound(self.waveform, self.features.sample_rate)
        return [world.synthesize(frames, noise, len(mask), self.features) * mask for frames in versions]


def add_pause_variance(speech: Voice, target: Voice) -> Voice:
    """Adjust statistics of speech without pauses to resemble training statistics, which include pauses.

    Pauses mainly raise the standard deviation of c0, the level, and lower its mean. Without this step, the
    output's soft sounds would be too soft. The standard deviation becomes that of `target`. The mean falls by
    half of the added deviation, which holds when about a fifth of the frames are pauses.
    """
    std = max(speech.mcep_std[0], target.mcep_std[0])
    mean = speech.mcep_mean[0] - (std**2 - speech.mcep_std[0] ** 2) ** 0.5 / 2
    return replace(speech, mcep_mean=[mean, *speech.mcep_mean[1:]], mcep_std=[std, *speech.mcep_std[1:]])


def estimate_voice(segments: Iterable[Frames]) -> Voice:
    """Compute a speaker's statistics from `segments`."""
    return pool_voice_totals(
        [compute_voice_totals(np.column_stack([frames.f0, frames.mcep])) for frames in segments]
    )
