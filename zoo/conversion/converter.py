"""Waveform conversion with a trained model.

A recording's speech is concatenated without its pauses, converted, and written back at its original times. So
pauses affect neither the speaker's statistics, nor the network's instance norm, nor the segment boundaries.
"""

import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.threads import count_cores, limit_torch_threads, map_in_threads
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.streams import compute_voice_totals, pool_voice_totals
from voxlens.datamodules.summary import Voice
from voxlens.datamodules.world import Frames
from voxlens.zoo.contract import Converts
from voxlens.zoo.conversion.frames import (
    Recording,
    add_pause_variance,
    analyze_segments,
    analyze_speech,
    convert_f0,
    find_sound,
    shift_pitch,
    split_segments,
    to_frames,
)
from voxlens.zoo.conversion.loudness import compute_rms, limit_peak, match_level
from voxlens.zoo.conversion.speaker_groups import group_by_speaker
from voxlens.zoo.conversion.speech_detection import compute_boundary_gain, find_speech
from voxlens.zoo.conversion.voices import Target, is_training_speaker, resolve_voice

MAX_SEMITONES = 24
Tables = Sequence[np.ndarray]
"""The frame table of each segment of a waveform."""
Transform = Callable[[Frames, Voice], Frames]
"""Maps a source's frames and statistics to the target's frames."""


def as_converter(module: nn.Module) -> Converts:
    """Return `module`, or raise VoxlensError if it has no `convert` method."""
    if not isinstance(module, Converts):
        name = type(module).__name__
        raise VoxlensError(f"{name} doesn't convert voices. Train one that does: --model stargan.")
    return module


class Converter:
    """Converts speech to one target. The arguments are those of `convert_array`, and are validated here.

    Attributes:
        target: The target's statistics.
        transform: The model's conversion to the target.
        new_voice: The target, unless it is a training speaker.
    """

    def __init__(self, model: Converts, target: Target, source: str | None = None, pitch: float = 0) -> None:
        self.features, self.voices, self.pitch = model.summary.features, model.summary.voices, pitch
        if source is not None and str(source) not in self.voices:
            raise make_unknown_name_error("source speaker", str(source), self.voices)
        if not abs(pitch) <= MAX_SEMITONES:
            raise VoxlensError(f"pitch must be within {MAX_SEMITONES} semitones of 0, not {pitch:g}.")
        self.source = None if source is None else self.voices[str(source)]
        self.new_voice = None if is_training_speaker(model, target) else resolve_voice(model, target)
        self.target = self.new_voice.map.statistics if self.new_voice else self.voices[str(target)]
        self.transform: Transform = lambda frames, voice: model.convert(frames, voice, str(target))
        if self.new_voice:
            self.transform = partial(self.new_voice.map.convert, model)

    def sum_moments(self, tables: Tables) -> np.ndarray:
        """Return the count, sum and sum of squares of each column of `tables`."""
        return sum(map(compute_voice_totals, tables), np.zeros(3 * (1 + self.features.coefficients)))

    def estimate_source(self, moments: Iterable[np.ndarray]) -> Voice:
        """Return the statistics of the named source speaker, or else those pooled from `moments`."""
        return self.source or add_pause_variance(pool_voice_totals(list(moments)), self.target)

    def convert_waveform(self, waveform: np.ndarray) -> np.ndarray:
        """Convert a waveform at the model's sample rate."""
        tables = analyze_speech(waveform, self.features)
        return self.render(waveform, tables, self.estimate_source([self.sum_moments(tables)]), self.transform)

    def convert_files(
        self, inputs: Mapping[Path, Path], write: Callable[[Path, np.ndarray], None]
    ) -> dict[Path, str]:
        """Convert audio files in parallel. Only files of one speaker share statistics.

        Args:
            inputs: The input file for each output path.
            write: Called with each output path and its waveform.

        Returns:
            The error message for each output path whose input couldn't be read.
        """
        rate, outputs = self.features.sample_rate, {file: output for output, file in inputs.items()}
        errors, moments, lock = {}, {}, threading.Lock()
        offsets: dict[Path, int] = {}

        def analyze(file: Path) -> None:
            try:
                tables = analyze_speech(read_audio(file, rate), self.features)
            except VoxlensError as error:
                errors[file] = str(error)
                return
            moments[file] = self.sum_moments(tables)
            with lock:
                offsets[file] = spool.tell()
                pickle.dump(tables, spool)

        def render(file: Path) -> None:
            with lock:
                spool.seek(offsets[file])
                tables = pickle.load(spool)
            write(outputs[file], self.render(read_audio(file, rate), tables, sources[file], self.transform))

        # Statistics need every input first, so the tables wait on disk, in a file without a name.
        thread_count = max(torch.get_num_threads() // min(len(inputs), count_cores()), 1)
        with tempfile.TemporaryFile() as spool, limit_torch_threads(thread_count):
            list(map_in_threads(analyze, list(outputs), "Analyzing"))
            mcep_std = np.mean([voice.mcep_std for voice in self.voices.values()], 0)
            sources: dict[Path, Voice] = {}
            file_voices = {file: pool_voice_totals([moments[file]]) for file in moments}
            for group in group_by_speaker(file_voices, mcep_std):
                sources |= dict.fromkeys(group, self.estimate_source(moments[file] for file in group))
            list(map_in_threads(render, list(sources), "Converting"))
        return {output: errors[file] for output, file in inputs.items() if file in errors}

    def render(self, waveform: np.ndarray, tables: Tables, source: Voice, transform: Transform) -> np.ndarray:
        """Synthesize the conversion of `waveform`, whose speech has the frame tables `tables`.

        Pauses keep their spectrum. Their F0 is converted, so a faint word has the target's pitch.
        """
        waveform, rate = limit_peak(waveform), self.features.sample_rate
        speech, output = find_speech(waveform, rate), np.zeros(len(waveform), np.float32)
        output[speech] = self._resynthesize(waveform[speech], tables, source, transform)
        pauses = ~speech & find_sound(waveform, rate)
        pause_tables = analyze_segments(waveform[pauses], self.features)
        output[pauses] = self._resynthesize(waveform[pauses], pause_tables, source, self._convert_pitch)
        return output * compute_boundary_gain(speech, rate)

    def _convert_pitch(self, frames: Frames, source: Voice) -> Frames:
        return Frames(convert_f0(frames.f0, source, self.target), frames.mcep)

    def _resynthesize(
        self, audio: np.ndarray, tables: Tables, source: Voice, transform: Transform
    ) -> np.ndarray:
        outputs = [np.zeros(0, np.float32)]
        for segment, table in zip(split_segments(audio, self.features), tables, strict=True):
            recording = Recording(segment, to_frames(table), self.features)
            outputs += recording.render([shift_pitch(transform(recording.frames, source), self.pitch)])
        return match_level(np.concatenate(outputs), compute_rms(audio), self.features.sample_rate)
