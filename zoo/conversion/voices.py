"""Target voices outside the training set: enrollment from recordings, and `.voice` files."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.files import write_atomically
from voxlens.core.tensors import view_bytes
from voxlens.datamodules.audio.files import find_audio, read_audio
from voxlens.datamodules.summary import Voice
from voxlens.zoo.contract import Converts
from voxlens.zoo.conversion.frames import analyze_speech, to_frames
from voxlens.zoo.conversion.speech_detection import contains_speech
from voxlens.zoo.conversion.voice_map import VoiceMap
from voxlens.zoo.waveforms import Audio, resample_waveform

log = logging.getLogger("voxlens")
SUFFIX = ".voice"
FORMAT = 1
MIN_SECONDS, MAX_SECONDS = 2, 60
"""The amount of speech, without pauses, that enrollment requires and reads."""
MAX_FILE_BYTES = 2**22
Recordings = Audio | Sequence[Audio]
"""A file, a directory, a (waveform, sample rate) pair, or a list of those."""


@dataclass(frozen=True)
class NewVoice:
    """A voice that a model wasn't trained on, for use as the `target` of that model."""

    map: VoiceMap
    model: str
    """The hash of the model that `map` was fitted to."""

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the voice as JSON and return the file, which is `path` with the suffix `.voice`.

        Raises:
            VoxlensError: If the file exists with other contents, unless `overwrite` is true.
        """
        path = get_voice_path(path)
        if os.path.lexists(path) and not overwrite:
            if self._is_saved_in(path):
                return path
            raise VoxlensError(
                f"{path} exists and isn't this voice. Choose another name, or add --overwrite."
            )
        fields = asdict(self.map) | {"weights": self.map.weights.tolist()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps({"format": FORMAT, "model": self.model, **fields}), "utf-8")
        return path

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `save` wrote."""
        try:
            with path.open("rb") as file:
                fields = json.loads(file.read(MAX_FILE_BYTES))
            if fields["format"] == FORMAT:
                statistics, anchors = Voice(**fields["statistics"]), list(fields["anchors"])
                size = len(statistics.mcep_mean)
                weights = np.array(fields["weights"], float).reshape(len(anchors) * size + 1, size)
                return cls(VoiceMap(statistics, anchors, weights), fields["model"])
        except (ValueError, KeyError, TypeError) as error:
            raise VoxlensError(f"{path} is damaged, or isn't a voice that `convert --keep` wrote.") from error
        raise VoxlensError(f"{path} has format {fields['format']}, not {FORMAT}. Upgrade voxlens to read it.")

    def _is_saved_in(self, path: Path) -> bool:
        """Return whether `path` holds this voice, up to the rounding that the number of threads changes."""
        with suppress(VoxlensError, OSError):
            saved = self.load(path)
            return saved.model == self.model and np.allclose(saved.map.weights, self.map.weights, atol=1e-4)
        return False


Target = str | NewVoice | Recordings


def get_voice_path(name: str | os.PathLike[str]) -> Path:
    """Return the file of the saved voice `name`."""
    return Path(os.fspath(name).removesuffix(SUFFIX) + SUFFIX).expanduser()


def _hash_model(model: Any) -> str:
    """Hash the weights and the repr of each `Voice`. Saved voices depend on both."""
    hasher = hashlib.sha256(ascii(model.summary.voices).encode())
    for tensor in model.state_dict().values():
        hasher.update(view_bytes(tensor.cpu()).numpy())
    return hasher.hexdigest()[:32]


def iter_recordings(recordings: Any) -> Iterator[Any]:
    """Yield each recording: a `Path` for a file or for each audio file in a directory, or else the item."""
    is_pair = isinstance(recordings, tuple) and len(recordings) == 2 and np.ndim(recordings[0]) > 0
    for item in recordings if isinstance(recordings, list | tuple) and not is_pair else [recordings]:
        if isinstance(item, str | os.PathLike):
            path = Path(item).expanduser()
            yield from find_audio(path) if path.is_dir() else [path]
        else:
            yield item


def enroll_voice(model: Converts, recordings: Recordings) -> NewVoice:
    """Fit a voice to one speaker's recordings.

    Raises:
        VoxlensError: If the recordings hold less than `MIN_SECONDS` of speech.
    """
    features, tables, seconds = model.summary.features, list[np.ndarray](), 0.0
    for index, recording in enumerate(iter_recordings(recordings)):
        if isinstance(recording, Path):
            name, waveform = str(recording), read_audio(recording, features.sample_rate)
        elif isinstance(recording, tuple) and len(recording) == 2:
            name, waveform = f"Recording {index}", resample_waveform(*recording, features.sample_rate)
        else:
            raise VoxlensError("Give a voice's recordings as files, directories or (waveform, rate) pairs.")
        segments = analyze_speech(waveform, features, MAX_SECONDS - seconds)
        duration = sum(map(len, segments)) * features.frame_period
        # A shorter recording, such as one word, can only be checked together with the others.
        if duration >= MIN_SECONDS and not contains_speech(np.vstack(segments), features):
            log.warning(f"{name} holds no voiced speech, so the target voice leaves it out.")
            continue
        tables, seconds = tables + segments, seconds + duration
        if seconds >= MAX_SECONDS:
            log.info(f"The voice is taken from the first {MAX_SECONDS} s of the target's speech.")
            break
    if seconds < MIN_SECONDS or not contains_speech(np.vstack(tables), features):
        amount = f"only {seconds:.1f} s of sound" if 0 < seconds < MIN_SECONDS else "no speech"
        raise VoxlensError(
            f"The target's recordings hold {amount}. A new voice takes at least {MIN_SECONDS} s of speech, "
            "and 15 s is better. Tones, noise and whispers have no voiced speech."
        )
    return NewVoice(VoiceMap.fit(model, [to_frames(table) for table in tables]), _hash_model(model))


def is_training_speaker(model: Converts, target: Target) -> bool:
    """Return whether `target` names a training speaker, who takes precedence over a path of that name."""
    return isinstance(target, str | int) and str(target) in model.summary.voices


def resolve_voice(model: Converts, target: Any) -> NewVoice:
    """Load or enroll the voice of a `target` that isn't a training speaker."""
    if isinstance(target, str | int | os.PathLike):
        name = str(target) if isinstance(target, int) else os.fspath(target)
        path, saved = Path(name).expanduser(), get_voice_path(name)
        if isinstance(target, str) and path != saved and path.exists() and saved.exists():
            raise VoxlensError(f"{name} is both recordings and a saved voice. Write {saved}, or {name}/.")
        if not path.exists() and not (path := get_voice_path(path)).is_file():
            error = make_unknown_name_error("target speaker", name, model.summary.voices)
            raise VoxlensError(f"{error} Nor is it a recording, a directory or a saved voice.")
        target = NewVoice.load(path) if path.suffix == SUFFIX and path.is_file() else path
    if not isinstance(target, NewVoice):
        return enroll_voice(model, target)
    if target.model != _hash_model(model):
        raise VoxlensError(
            "The target voice was fitted to other weights. Use its checkpoint, or give its recordings again."
        )
    return target
