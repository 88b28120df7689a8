"""The streams that an utterance yields, each as a cached pack.

A package adds one as a function `(waveform, rate) -> (values, hop)`, with a `voxlens.streams` entry point.
`values` is (frames,) or (frames, ...), and frame `i` stands for the time `i * hop`, in seconds. A third
result, if there is one, is the time of frame 0.
"""

import linecache
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from voxlens.core.errors import VoxlensError
from voxlens.core.registry import Registry
from voxlens.datamodules import world
from voxlens.datamodules.annotations.segments import PhoneFolding, make_phone_track, read_utterance_segments
from voxlens.datamodules.audio.files import read_utterance
from voxlens.datamodules.cache import (
    Pack,
    compute_digest,
    get_file_stamp,
    load_or_build_pack,
    load_or_compute,
)
from voxlens.datamodules.summary import Features, Voice
from voxlens.datamodules.utterance import Utterance

FramePack = tuple[Pack, float, float]
"""A stream's frames, the seconds between them, and the time of the first."""


def load_audio_pack(utterances: Sequence[Utterance], features: Features) -> Pack:
    """Return the pack of (samples,) waveforms, with the statistics n, sum x and sum x^2."""

    def extract(utterance: Utterance) -> tuple[np.ndarray, list[float]]:
        x = read_utterance(utterance, features.sample_rate)
        return x, [len(x), x.sum(dtype=np.float64), np.square(x, dtype=np.float64).sum()]

    return load_or_build_pack("audio", utterances, features.sample_rate, extract)


def compute_frame_table(waveform: np.ndarray, features: Features) -> np.ndarray:
    """Return a (T, 1 + coefficients) table: F0, then the mel-cepstrum."""
    frames = world.analyze(waveform, features)
    return np.column_stack([frames.f0, frames.mcep]).astype(np.float32)


def load_frame_table(waveform: np.ndarray, features: Features) -> np.ndarray:
    """Return the frame table, cached by its audio and settings."""
    return load_or_compute(
        compute_digest("world", features, waveform), lambda: compute_frame_table(waveform, features)
    )


def load_world_pack(utterances: Sequence[Utterance], features: Features) -> Pack:
    """Return the pack of frame tables, with their sums as its statistics."""

    def extract(utterance: Utterance) -> tuple[np.ndarray, np.ndarray]:
        table = load_frame_table(read_utterance(utterance, features.sample_rate), features)
        return table, compute_voice_totals(table)

    return load_or_build_pack("WORLD features", utterances, features, extract)


def compute_voice_totals(table: np.ndarray) -> np.ndarray:
    """Return n, sum x and sum x^2 for each column of a frame table, with log F0 over voiced frames only."""
    x = table.astype(np.float64)
    mask = np.ones_like(x)
    mask[:, 0] = x[:, 0] > 0
    x[:, 0] = np.log(x[:, 0], out=np.zeros(len(x)), where=x[:, 0] > 0)
    return np.concatenate([mask.sum(0), x.sum(0), np.square(x).sum(0)])


def compute_mean_and_std(totals: Sequence[Sequence[float] | np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Pool rows of (n, sum x, sum x^2). Where n is 0, so are both results."""
    count, first, second = np.array(totals).sum(0).reshape(3, -1)
    mean = first / np.maximum(count, 1)
    return mean, np.sqrt(np.maximum(second / np.maximum(count, 1) - mean**2, 0))


def pool_voice_totals(totals: Sequence[Sequence[float] | np.ndarray]) -> Voice:
    """Return a speaker's statistics from the tables' sums. With no voiced frame, `log_f0_mean` is 0."""
    mean, std = compute_mean_and_std(totals)
    std = np.maximum(std, 1e-3)  # A single frame or a steady tone has no spread to divide by.
    return Voice(mean[1:].tolist(), std[1:].tolist(), float(mean[0]), float(std[0]))


def compute_voices(utterances: Sequence[Utterance], features: Features) -> dict[str, Voice]:
    """Return each speaker's statistics."""
    statistics, totals = load_world_pack(utterances, features).statistics, defaultdict(list)
    for utterance in utterances:
        totals[utterance.speaker].append(statistics[utterance.id])
    voices = {speaker: pool_voice_totals(rows) for speaker, rows in sorted(totals.items())}
    if unvoiced := [speaker for speaker, voice in voices.items() if voice.log_f0_mean == 0]:
        raise VoxlensError(
            f"No voiced frame in the training recordings of {', '.join(unvoiced)}, so there are no "
            "pitch statistics. Check the audio, or choose the others with --data.speakers."
        )
    return voices


def _get_label_stamp(utterance: Utterance) -> tuple[object, ...]:
    return *get_file_stamp(utterance.labels), utterance.ctm_ids.get("phone")


def list_phone_names(utterances: Sequence[Utterance], folding: PhoneFolding | None) -> list[list[str]]:
    """Return the distinct phones of each utterance."""

    def read_phone_names(utterance: Utterance) -> list[str]:
        return sorted({segment.label for segment in read_utterance_segments(utterance, "phone", folding)})

    if not any(u.labels for u in utterances):
        return [[] for _ in utterances]
    sources = [(u.start, u.stop, u.channel, get_file_stamp(u.audio), _get_label_stamp(u)) for u in utterances]
    cached_names = load_or_compute(
        compute_digest("phones", folding, sources),
        lambda: np.array(["\n".join(read_phone_names(u)) for u in utterances]),
    )
    # A file that gave none is read again, so that every run names a faulty one.
    return [
        str(names).split("\n") if names else read_phone_names(u)
        for names, u in zip(cached_names, utterances, strict=True)
    ]


def compute_sliding_mode(track: np.ndarray, span: int) -> np.ndarray:
    """Return, at each t, the most frequent label of track[t : t + span]. The lowest wins a tie."""
    if span == 1:
        return track
    padded = np.pad(track, (0, span - 1), mode="edge")
    best, best_count = np.zeros_like(track), np.zeros(len(track), np.int32)
    for label in np.unique(track):
        running = np.concatenate([[0], np.cumsum(padded == label, dtype=np.int32)])
        count = running[span:] - running[:-span]
        best[count > best_count] = label
        best_count = np.maximum(count, best_count)
    return best


def load_phone_pack(
    utterances: Sequence[Utterance],
    lengths: np.ndarray,
    hop: float,
    span: int,
    inventory: list[str],
    folding: PhoneFolding | None,
) -> Pack:
    """Return the pack of indices into `inventory` for each position. Other phones are unlabelled."""
    positions = {u.id: int(length) for u, length in zip(utterances, lengths, strict=True)}

    def extract(utterance: Utterance) -> tuple[np.ndarray, tuple[()]]:
        segments = read_utterance_segments(utterance, "phone", folding)
        track = make_phone_track(segments, inventory, positions[utterance.id], hop)
        return compute_sliding_mode(track, span), ()

    settings = hop, span, inventory, folding, positions, [_get_label_stamp(u) for u in utterances]
    return load_or_build_pack("phones", utterances, settings, extract)


@dataclass(frozen=True)
class WorldStream:
    """Some columns of WORLD's frame table."""

    columns: int | slice

    def __call__(self, utterances: Sequence[Utterance], features: Features) -> FramePack:
        tables = load_world_pack(utterances, features)
        return replace(tables, values=tables.values[:, self.columns]), features.frame_period, 0.0


F0, MCEP = WorldStream(0), WorldStream(slice(1, None))


@dataclass(frozen=True)
class ComputedStream:
    """A stream whose frames a function computes from the waveform."""

    name: str
    compute: Callable[[np.ndarray, int], Any]
    source: str
    """A digest of the file or notebook cell that defines the function."""

    def __call__(self, utterances: Sequence[Utterance], features: Features) -> FramePack:
        extract = partial(self._extract, features.sample_rate)
        # The output for one recording is part of the key, to detect changed settings, weights or code.
        values, frame_format = extract(utterances[0])
        settings = features.sample_rate, self.source, compute_digest(values), frame_format
        frames = load_or_build_pack(self.name, utterances, settings, extract)
        if frames.errors:
            raise VoxlensError(frames.errors[0])
        if len(formats := {tuple(statistics) for statistics in frames.statistics.values()}) > 1:
            raise VoxlensError(
                f"The stream {self.name!r} must give every recording the same hop, offset, type and width, "
                "with time as the first axis."
            )
        hop, offset, *_ = formats.pop()
        return frames, hop, offset

    def _extract(self, rate: int, utterance: Utterance) -> tuple[np.ndarray, list[float]]:
        waveform = read_utterance(utterance, rate)
        with torch.no_grad():
            result = self.compute(waveform, rate)
        prefix = f"For {utterance.audio}, the stream {self.name!r}"
        if not (isinstance(result, tuple) and len(result) in (2, 3) and result[1] > 0):
            raise VoxlensError(f"{prefix} must return (values, hop), with the seconds between frames as hop.")
        values, hop, offset = (*result, 0.0)[:3]
        values = np.atleast_1d(values.cpu() if isinstance(values, torch.Tensor) else values)
        values = values.astype(np.int64 if values.dtype.kind in "iub" else np.float32)
        covered, seconds = len(values) * hop, len(waveform) / rate
        # Windows at the two ends may cost a few frames. More than that means a wrong hop or axis.
        if not len(values) or abs(covered - seconds) > 0.1 + 2 * (hop + abs(offset)):
            raise VoxlensError(
                f"{prefix} gave the shape {values.shape} and a hop of {hop:g}, which cover {covered:.3g} s "
                f"of {seconds:.3g} s. Time must be the first axis, and the hop in seconds."
            )
        if not np.isfinite(values).all():
            raise VoxlensError(f"{prefix} gave values that are NaN or infinite.")
        return values, [hop, offset, values.itemsize, *values.shape[1:]]


def _convert_to_stream(name: str, stream: Any) -> WorldStream | ComputedStream:
    if name in ("audio", "phones"):
        raise VoxlensError(f"The stream name {name!r} is taken by voxlens. Give yours another.")
    if not callable(stream):
        raise VoxlensError(f"The stream {name!r} must be a function (waveform, rate) -> (values, hop).")
    if isinstance(stream, WorldStream):
        return stream
    file = stream.__code__.co_filename if hasattr(stream, "__code__") else ""
    linecache.checkcache(file)
    return ComputedStream(name, stream, compute_digest(linecache.getlines(file)))


STREAMS = Registry(
    "stream",
    "voxlens.streams",
    {"mcep": f"{__name__}:MCEP", "f0": f"{__name__}:F0", "mel": f"{__package__}.mel:compute_mel_stream"},
    _convert_to_stream,
)
"""The streams of frames. `audio` and `phones` are always there besides."""
