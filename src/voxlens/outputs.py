"""Writing of audio outputs that voxlens can recognize later, so that it never replaces a user's recording.

An output's WAV comment holds the command's name and a digest of its samples. Another file at the same path
has no such comment, and an edited file no longer matches the digest.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile

from voxlens.core.errors import VoxlensError
from voxlens.core.result_files import OUT_REMEDY, check_parents
from voxlens.datamodules.audio.files import SIGNATURE_PREFIX, compute_signature, write_wav


def is_output(path: Path, command: str) -> bool:
    """Return whether `path` is an unmodified output of `command`."""
    try:
        with soundfile.SoundFile(path) as file:
            if not file.comment.startswith(SIGNATURE_PREFIX):
                return False
            return file.comment == compute_signature(command, file.blocks(2**20, dtype="int16"))
    except (soundfile.LibsndfileError, UnicodeError):
        return False


def check_outputs(paths: Iterable[Path], command: str, overwrite: bool) -> None:
    """Raise VoxlensError if a path is not writable, or holds a file that `command` did not write.

    Args:
        paths: The output files.
        command: The name of the command.
        overwrite: Allow replacing any file.
    """
    conflicts = []
    for path in paths:
        check_parents(path)
        if path.is_dir():
            raise VoxlensError(f"The output path {path} is a directory. {OUT_REMEDY}.")
        if os.path.lexists(path) and not (overwrite or is_output(path, command)):
            conflicts.append(path)
    if conflicts:
        others = f" and {len(conflicts) - 1} more file(s)" if len(conflicts) > 1 else ""
        raise VoxlensError(
            f"This would replace {conflicts[0]}{others}, which `voxlens {command}` didn't write. "
            f"{OUT_REMEDY}, or add --overwrite."
        )


def write_output(path: Path, waveform: np.ndarray, sample_rate: int, command: str, overwrite: bool) -> None:
    """Write `waveform` atomically as a 16-bit WAV file, subject to `check_outputs`."""
    check_outputs([path], command, overwrite)  # A file may have been created since the job started.
    write_wav(path, waveform, sample_rate, command)
