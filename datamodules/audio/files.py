"""Discovery, reading and writing of audio files."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.core.files import write_atomically
from voxlens.datamodules.audio.containers import iter_decoded_blocks, make_truncation_error, read_stream_info
from voxlens.datamodules.utterance import Utterance

if TYPE_CHECKING:
    from soundfile import SoundFile

log = logging.getLogger("voxlens")

LOSSLESS_SUFFIXES = (
    *(".wav", ".flac", ".sph", ".aiff", ".aif", ".w64", ".caf", ".au"),
    *(".aifc", ".wave", ".bwf", ".rf64", ".nist", ".snd", ".wv", ".ape", ".tta", ".shn"),
)
SUFFIXES = (
    *LOSSLESS_SUFFIXES,
    *(".ogg", ".opus", ".mp3", ".oga", ".mp2", ".m4a", ".m4b", ".aac", ".wma", ".amr", ".ac3", ".mka"),
    *(".webm", ".mp4", ".mov", ".mkv", ".3gp", ".3ga", ".avi"),
    *(".m4r", ".m4v", ".3g2", ".3gpp", ".weba", ".mpga", ".awb"),
)
"""Supported suffixes, with the lossless formats first."""
UNSUPPORTED_SUFFIXES = (
    *(".raw", ".pcm", ".ul", ".al", ".gsm", ".vox", ".wv1", ".wv2", ".spx", ".ra", ".voc"),
    *(".m4p", ".aax", ".dss", ".ds2", ".nsp", ".mpg", ".mpeg", ".wmv", ".flv", ".mts"),
)
"""Audio with no header, with copy protection, or in a rare format."""
MAX_HOURS = 24
SIGNATURE_PREFIX = "Made by voxlens"
_BLOCK_FRAMES = 1 << 20  # frames read at once, which bounds the memory that channels and high rates take
_MIN_PLACEHOLDER_BYTES = 0x7F000000  # programs that write to a pipe state a length of about 2 or 4 GB
# The magic bytes of MP4, Matroska, ASF, AVI, AMR, WavPack, TTA, Shorten and raw AAC files.
_CONTAINER_SIGNATURE = re.compile(
    rb"....(ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|0&\xb2u|RIFF....AVI |"
    rb"#!AMR|wvpk|TTA1|ajkg|\xff[\xf0\xf1\xf8\xf9]",
    re.DOTALL,
)
_CONTAINER_SUFFIXES = (".aac", ".ape", ".ac3")


@dataclass(frozen=True)
class AudioInfo:
    """An audio file's length in frames, sample rate and channel count."""

    frames: int
    samplerate: int
    channel_count: int

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.frames / self.samplerate


def find_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the sorted, non-hidden files under `directory` with any of the lowercase `suffixes`."""
    paths: list[Path] = []
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        parent_path = Path(parent)
        if (real_path := parent_path.resolve()) in visited:  # a symlink to a directory that is already listed
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        paths += (
            parent_path / name for name in names if name[0] != "." and name.lower().endswith(tuple(suffixes))
        )
    return sorted(paths, key=lambda path: path.parts)


def find_audio(directory: Path) -> list[Path]:
    """Return the sorted audio files under `directory`, and warn about those in unsupported formats."""
    paths = find_files(directory, (*SUFFIXES, *UNSUPPORTED_SUFFIXES))
    if unsupported := [path for path in paths if path.suffix.lower() in UNSUPPORTED_SUFFIXES]:
        log.warning(
            f"Left out {len(unsupported)} audio file(s) in an unsupported format, such as {unsupported[0]}. "
            "Export them as WAV or FLAC."
        )
    return [path for path in paths if path.suffix.lower() not in UNSUPPORTED_SUFFIXES]


def read_audio_info(path: Path) -> AudioInfo:
    """Read the length, rate and channel count, from the header alone if it states them exactly."""
    with _open(path) as (info, _):
        return info


def to_mono(block: np.ndarray) -> np.ndarray:
    """Average (samples, channels) over channels, after correcting any channel of inverted polarity."""
    if block.shape[1] == 1:
        return block[:, 0]
    centered = block - block.mean(0)
    products = np.einsum("ta,tb->ab", centered, centered, dtype=np.float64)
    power = products.diagonal()
    loudest = power.argmax()
    inverted = products[loudest] < -0.5 * np.sqrt(power * power[loudest])
    return np.where(inverted != inverted[0], -block, block).mean(axis=1)


def read_audio(
    path: Path, sample_rate: int, start: float = 0.0, stop: float | None = None, channel: int | None = None
) -> np.ndarray:
    """Read a span of an audio file as (samples,) float32.

    Args:
        path: The audio file.
        sample_rate: The rate to resample to, in Hz.
        start: The start of the span, in seconds.
        stop: The end of the span, in seconds. None is the end of the file.
        channel: The index of the channel to read. None applies `to_mono` to all channels.

    Raises:
        VoxlensError: If the file is unreadable or truncated, the span is empty, or a sample isn't finite.
    """
    with _open(path) as (info, iter_blocks):
        rate = info.samplerate
        first = round(start * rate)
        last = info.frames if stop is None else min(round(stop * rate), info.frames)
        if not 0 <= first < last:
            raise VoxlensError(f"{path} lasts {info.duration:g} s, and has no audio from {start:g} s on.")
        if channel is not None and not 0 <= channel < info.channel_count:
            raise VoxlensError(f"{path} has {info.channel_count} channel(s), so it has no channel={channel}.")
        columns = slice(None) if channel is None else slice(channel, channel + 1)
        with np.errstate(invalid="ignore"):  # Samples that aren't finite are rejected below.
            parts = [to_mono(block[:, columns]) for block in iter_blocks(first, last) if len(block)]
    if not parts:
        raise make_truncation_error(path)
    waveform = np.concatenate(parts)
    if not np.isfinite(waveform).all():
        raise VoxlensError(f"{path} has samples that are NaN or infinite. Export it again.")
    if rate == sample_rate:
        return waveform
    import soxr

    waveform = soxr.resample(waveform, rate, sample_rate)
    if not len(waveform):
        raise VoxlensError(f"{path} is shorter than one sample at {sample_rate} Hz.")
    return waveform


def read_utterance(utterance: Utterance, sample_rate: int) -> np.ndarray:
    """Read an utterance's audio as `read_audio` does, but raise `VoxlensError` if it is all zeros."""
    waveform = read_audio(utterance.audio, sample_rate, utterance.start, utterance.stop, utterance.channel)
    if not waveform.any():
        location = f" from {utterance.start:g} s" if utterance.start or utterance.stop else ""
        raise VoxlensError(f"{utterance.audio} is all zeros{location}.")
    return waveform


def get_duration_seconds(utterance: Utterance) -> float:
    """Return the utterance's duration in seconds."""
    return (utterance.stop or read_audio_info(utterance.audio).duration) - utterance.start


def to_pcm(waveform: np.ndarray) -> np.ndarray:
    """Convert to 16-bit samples, scaling the waveform down if it exceeds full scale."""
    scaled = waveform * (32768 / max(1.0, np.abs(waveform).max(initial=0.0)))
    return np.minimum(scaled.round(), 32767).astype(np.int16)


def compute_signature(command: str, blocks: Iterable[np.ndarray]) -> str:
    """Return the WAV comment that identifies the 16-bit samples in `blocks` as an output of `command`."""
    hasher = hashlib.sha256()
    for block in blocks:
        hasher.update(block.astype("<i2").tobytes())
    return f"{SIGNATURE_PREFIX} {command}, {hasher.hexdigest()[:32]}"


def write_wav(path: Path, waveform: np.ndarray, sample_rate: int, command: str = "") -> None:
    """Write `to_pcm(waveform)` to `path` atomically, with the signature of `command` if one is given."""
    import soundfile

    if not np.isfinite(np.asarray(waveform)).all():
        raise VoxlensError(
            f"The audio for {path} has samples that are NaN or infinite, so it wasn't written."
        )
    samples = to_pcm(np.asarray(waveform))
    try:
        with (
            write_atomically(Path(path)) as temporary_path,
            soundfile.SoundFile(temporary_path, "w", sample_rate, 1, "PCM_16", format="WAV") as file,
        ):
            if command:
                file.comment = compute_signature(command, [samples])
            file.write(samples)
    except soundfile.LibsndfileError as error:
        raise OSError(f"Can't write {path}: {error.error_string}") from error


@contextmanager
def _open(path: Path) -> Iterator[tuple[AudioInfo, Callable[[int, int], Iterator[np.ndarray]]]]:
    """Yield the file's info, and a function that reads (samples, channels) blocks between two indices."""
    import soundfile

    if not Path(path).is_file():
        raise VoxlensError(f"There is no audio file {path}.")
    try:
        # Detect the format from the content, since recorders save M4A under any suffix.
        if _CONTAINER_SIGNATURE.match(_read_header(path)) or Path(path).suffix.lower() in _CONTAINER_SUFFIXES:
            frames, rate, channel_count, _ = read_stream_info(path)
            yield _make_audio_info(path, frames, rate, channel_count), partial(iter_decoded_blocks, path)
            return
        with soundfile.SoundFile(path) as file:
            if _is_truncated(file, path):
                raise make_truncation_error(path)
            info = _make_audio_info(path, file.frames, file.samplerate, file.channels)
            yield info, partial(_iter_blocks, file, path)
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".") if Path(path).stat().st_size else "the file is empty"
        raise VoxlensError(f"Can't read {path} ({reason}). Export it again as WAV or FLAC.") from error
    except PermissionError as error:
        raise VoxlensError(f"Can't read {path}: {error.strerror}.") from error


def _make_audio_info(path: Path, frames: int, rate: int, channel_count: int) -> AudioInfo:
    if not frames:
        raise VoxlensError(f"{path} is empty: it has no samples.")
    if frames > MAX_HOURS * 3600 * rate:
        raise VoxlensError(f"{path} states no length, or over {MAX_HOURS} hours. Export it in parts.")
    return AudioInfo(frames, rate, channel_count)


def _iter_blocks(file: "SoundFile", path: Path, first: int, last: int) -> Iterator[np.ndarray]:
    if first:
        file.seek(first)
    for offset in range(first, last, _BLOCK_FRAMES):
        block = file.read(size := min(_BLOCK_FRAMES, last - offset), dtype="float32", always_2d=True)
        # Without a Xing header, an MP3's stated length is only an estimate.
        if len(block) < size and (file.format != "MP3" or re.search(b"Xing|Info", _read_header(path))):
            raise make_truncation_error(path)
        yield block


def _is_truncated(file: "SoundFile", path: Path) -> bool:
    """Detect truncation from libsndfile's log, since it silently reports the shortened length."""
    if file.format == "NIST":
        count = re.search(rb"sample_count -i (\d+)", _read_header(path))
        return count is not None and int(count[1]) > file.frames
    decoder_log = file.extra_info
    if sizes := re.search(r"(?:data|SSND|riff|Data Size) *: (\d+) \(should be (\d+)\)", decoder_log):
        stated, actual = map(int, sizes.groups())
        return actual + 1 < stated < _MIN_PLACEHOLDER_BYTES  # + 1: some writers omit the pad byte
    if counts := re.search(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)", decoder_log):
        return int(counts[1]) < int(counts[2])
    return "lacks an end-of-stream bit" in decoder_log


def _read_header(path: Path) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(4096)
