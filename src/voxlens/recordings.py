"""Conversion of one recording, from a file or an array, to a model's input batch."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.segments import PhoneFolding
from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.batcher import Batcher
from voxlens.datamodules.corpora.sidecar_files import attach_adjacent_files
from voxlens.datamodules.summary import Summary
from voxlens.datamodules.utterance import Utterance
from voxlens.zoo.waveforms import Audio, to_mono_waveform

log = logging.getLogger("voxlens")


def make_recording_batch(
    audio: Audio,
    needs: Needs,
    summary: Summary,
    phone_folding: PhoneFolding | None,
    speaker: str | None,
    by_speaker: bool,
) -> Batch:
    """Return the recording in the streams of `needs`. `by_speaker` is whether the model takes a speaker."""
    with TemporaryDirectory() as directory:
        is_file = isinstance(audio, str | os.PathLike)
        # An array goes through a file, so that it is resampled and analysed just as one is.
        path = Path(audio).expanduser() if is_file else _write_array(audio, Path(directory, "the array.wav"))  # type: ignore[arg-type]
        if not path.is_file():
            raise VoxlensError(f"There is no audio file {path}.")
        if needs.streams == ("audio",) and needs.clock == "samples":
            batch = _make_waveform_batch(path, summary.features.sample_rate)
        else:
            utterance = Utterance(path.name, path, "", "", "test")
            utterance = _attach_phone_labels(utterance) if "phones" in needs.streams else utterance
            batch = Batcher([utterance], needs, summary, phone_folding)[0]
    if by_speaker and speaker is None:
        speaker = _find_nearest_speaker(batch, summary)
    if speaker is None:
        return batch
    return replace(batch, speaker=torch.tensor([summary.get_speaker_index(speaker)]))


def _write_array(audio: Any, path: Path) -> Path:
    import soundfile

    if not (isinstance(audio, tuple | list) and len(audio) == 2 and np.ndim(audio[1]) == 0):
        raise VoxlensError("Give the audio as a file, or as a pair (waveform, sample rate).")
    soundfile.write(path, to_mono_waveform(*audio), round(float(audio[1])), subtype="FLOAT")
    return path


def _make_waveform_batch(path: Path, rate: int) -> Batch:
    """Return a batch of the audio alone, which bypasses the feature cache."""
    audio, zero = torch.from_numpy(read_audio(path, rate))[None], torch.zeros(1, dtype=torch.long)
    mask = torch.ones_like(audio, dtype=torch.bool)
    return Batch((path.name,), zero, zero, mask, zero, audio.shape[1], 1 / rate, rate, audio=audio)


def _attach_phone_labels(utterance: Utterance) -> Utterance:
    utterance = attach_adjacent_files(utterance)
    if utterance.labels:
        return utterance
    raise VoxlensError(
        "This model reads phones. Give an audio file with a .lab, .PHN or .TextGrid file beside it."
    )


def _find_nearest_speaker(batch: Batch, summary: Summary) -> str:
    """Return the training speaker whose normalized mean mel-cepstrum, without c0, is nearest."""
    if len(summary.speakers) == 1:
        return summary.speakers[0]
    if batch.mcep is None or not summary.voices:
        raise VoxlensError(f"This model needs speaker=, one of: {', '.join(summary.speakers)}.")
    mean = batch.mcep[0].mean(0).numpy()
    distances = {
        name: np.square((mean - voice.mcep_mean) / voice.mcep_std)[1:].sum()
        for name, voice in summary.voices.items()
    }
    nearest = min(distances, key=distances.__getitem__)
    log.warning(
        f"The recording is read as spoken by {nearest}, the nearest voice. Set `speaker=` to change it."
    )
    return nearest
