"""PyAV decoding of the formats that libsndfile lacks, such as M4A, WebM and WMA."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.cache import compute_digest, get_file_stamp, load_or_compute

# Playlists are excluded, since they reference other files and URLs.
_ALLOWED_FORMATS = "mov,matroska,aac,asf,amr,ac3,eac3,wv,ape,tta,shn,avi"
_PREROLL_SECONDS = 0.5  # decoded before a span, since a frame depends on those before it
_MAX_SHORTFALL_SECONDS = 0.25  # by which a complete file may be shorter than its stated duration


@contextmanager
def _open_audio_stream(path: Path) -> Iterator[Any]:
    import av

    try:
        with (
            Path(path).open("rb") as file,
            av.open(file, "r", options={"format_whitelist": _ALLOWED_FORMATS}) as container,
        ):
            if not container.streams.audio:
                raise VoxlensError(f"{path} has no audio stream.")
            yield container.streams.audio[0]
    except (av.FFmpegError, OSError) as error:
        raise VoxlensError(
            f"Can't read {path} ({error.strerror}). Export it again as WAV or FLAC."
        ) from error


def read_stream_info(path: Path) -> tuple[int, int, int, float]:
    """Return the samples per channel, sample rate, channel count and first timestamp in seconds."""

    def decode() -> np.ndarray:
        with _open_audio_stream(path) as stream:
            sample_count, rate, start_seconds = 0, 1, 0.0
            for frame in stream.container.decode(stream):
                if not sample_count:
                    rate, start_seconds = frame.sample_rate, frame.time or 0.0
                sample_count += frame.samples
            channel_count = stream.codec_context.channels
            format_name, stated_seconds = stream.container.format.name, None
            if stream.duration and format_name.startswith("mov"):
                stated_seconds = float(stream.duration * stream.time_base)
                # The encoder pads its last frame.
                sample_count = min(sample_count, round(stated_seconds * rate))
            elif format_name.startswith("matroska") and len(stream.container.streams) == 1:
                stated_seconds = (stream.container.duration or 0) / 1e6 - start_seconds
        if stated_seconds and sample_count / rate < stated_seconds - _MAX_SHORTFALL_SECONDS:
            raise make_truncation_error(path)
        return np.array([sample_count, rate, channel_count, start_seconds])

    sample_count, rate, channel_count, start_seconds = load_or_compute(
        compute_digest("stream info", get_file_stamp(Path(path))), decode
    )
    return int(sample_count), int(rate), int(channel_count), float(start_seconds)


def iter_decoded_blocks(path: Path, first: int, last: int) -> Iterator[np.ndarray]:
    """Yield (samples, channels) float32 blocks for the sample indices from `first` up to `last`."""
    from av import AudioResampler

    _, rate, _, start_seconds = read_stream_info(path)
    with _open_audio_stream(path) as stream:
        position: int | None = 0
        if first > 2 * _PREROLL_SECONDS * rate:
            stream.container.seek(
                int((start_seconds + first / rate - _PREROLL_SECONDS) / stream.time_base), stream=stream
            )
            position = None
        to_float = AudioResampler("flt", rate=rate, frame_size=1 << 16)
        frames = stream.container.decode(stream)
        while position is None or position < last:
            frame = next(frames, None)
            if position is None:
                position = round((frame.time - start_seconds) * rate) if frame else last
            for block in to_float.resample(frame):
                samples = block.to_ndarray().reshape(block.samples, -1)
                span = samples[max(first - position, 0) : max(last - position, 0)]
                if len(span):
                    yield span
                position += len(samples)
            if frame is None:
                return


def make_truncation_error(path: Path) -> VoxlensError:
    """Return the error for a file that is shorter than its stated length."""
    return VoxlensError(f"{path} is truncated: it ends before its stated length. Copy or export it again.")
