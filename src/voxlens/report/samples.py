"""Each run's latest audio samples, as players and spectrograms."""

import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from voxlens.core.run_directory import RunDirectory
from voxlens.report import plots
from voxlens.report.figure_spec import FigureSpec
from voxlens.report.page import Section
from voxlens.report.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_CLIPS = 12
"""For one run. With several runs, each gets half as many."""
MAX_SECONDS = 8
COLUMN_COUNT = 4
MIN_DECIBELS = -90.0
"""dB below full scale."""


@dataclass(frozen=True)
class Clip:
    """A named mono waveform, at `rate` Hz."""

    name: str
    audio: np.ndarray
    rate: int

    def to_wav(self) -> bytes:
        """Encode the clip as a 16-bit WAV file."""
        import soundfile

        buffer = io.BytesIO()
        soundfile.write(buffer, self.audio, self.rate, "PCM_16", format="WAV")
        return buffer.getvalue()


def _compute_spectrogram(audio: np.ndarray, rate: int) -> np.ndarray:
    """Return (bins, frames) in dB relative to a full-scale sine, from about 400 or fewer 32 ms windows."""
    window = np.hanning(round(0.032 * rate))
    hop = max(round(0.005 * rate), len(audio) // 400)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio, len(window) // 2 + 1), len(window))[::hop]
    return 20 * np.log10(np.abs(np.fft.rfft(frames * window)).T * 2 / window.sum() + 1e-9)


def _find_latest_samples(directory: Path) -> tuple[int, list[Path]]:
    for step, samples in reversed(RunDirectory(directory).list_sample_directories().items()):
        if files := sorted(path for path in samples.rglob("*.wav") if not path.name.startswith(".")):
            return step, files
    return 0, []


def _read_clip(path: Path) -> Clip | None:
    import soundfile

    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            audio = file.read(MAX_SECONDS * file.samplerate, dtype="float32", always_2d=True).mean(1)
            return Clip(path.stem, audio, file.samplerate) if len(audio) else None
    except soundfile.SoundFileError:
        return None


def _plot_spectrograms(name: str, title: str, clips: Sequence[Clip], caption: str) -> FigureSpec:
    row_count = -(-len(clips) // COLUMN_COUNT)

    def draw(figure: "Figure") -> None:
        grid = list(
            figure.subplots(row_count, min(COLUMN_COUNT, len(clips)), sharey=True, squeeze=False).flat
        )
        for unused_axes in grid[len(clips) :]:
            unused_axes.remove()
        for axes, clip in zip(grid, clips, strict=False):
            extent = (0, len(clip.audio) / clip.rate, 0, clip.rate / 2000)
            decibels = _compute_spectrogram(clip.audio, clip.rate)
            image = plots.draw_heatmap(
                axes, decibels, (MIN_DECIBELS, -10), extent, cmap="magma", interpolation="auto"
            )
            axes.set_title(plots.truncate(clip.name, 22), size=8)
        figure.supxlabel("Time (s)", size=9)
        figure.supylabel("Frequency (kHz)", size=9)
        figure.colorbar(image, ax=grid[: len(clips)], label="Level (dB)", pad=0.02, aspect=10 * row_count + 5)

    rows = [
        [clip.name, len(clip.audio) / clip.rate, clip.rate, zlib.crc32(clip.audio.tobytes())]
        for clip in clips
    ]
    size = (6.5 if len(clips) > 1 else 4.2, 0.7 + 1.3 * row_count)
    return FigureSpec(
        name, title, caption, draw, ["sample", "seconds", "sample_rate", "crc32"], rows, size, detail=True
    )


def build_sample_section(runs: Sequence[Results]) -> Section:
    """Build the section with each run's latest samples."""
    figures = []
    players: dict[str, bytes] = {}
    for number, run in enumerate(runs, 1):
        step, files = _find_latest_samples(run.directory)
        clips = [clip for path in files[: MAX_CLIPS // min(len(runs), 2)] if (clip := _read_clip(path))]
        if clips:
            caption = (
                f"{len(clips)} of the {len(files)} files of step {step:,}, up to {MAX_SECONDS} s of each."
            )
            figures.append(
                _plot_spectrograms(f"spectrograms_{number}", f"Spectrograms of {run.label}", clips, caption)
            )
            players |= {f"{run.label}: {c.name}" if len(runs) > 1 else c.name: c.to_wav() for c in clips}
    return Section("Samples", figures, clips=players)
