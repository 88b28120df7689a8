"""Cutting batches from cached streams. A training batch is a pure function of the seed and the step."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.datamodules.annotations.annotator import Annotator
from voxlens.datamodules.annotations.segments import PhoneFolding
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.cache import Pack
from voxlens.datamodules.streams import STREAMS, load_audio_pack, load_phone_pack, load_world_pack
from voxlens.datamodules.summary import Features, Summary
from voxlens.datamodules.utterance import Utterance


def get_clock_pack_loader(needs: Needs) -> Callable[[Sequence[Utterance], Features], Pack]:
    """Return the function that loads the pack whose lengths define a model's positions."""
    if unknown_streams := [name for name in needs.streams if name not in ("audio", "phones", *STREAMS)]:
        raise make_unknown_name_error("stream", unknown_streams[0], ["audio", "phones", *STREAMS])
    has_world_clock = needs.clock == "frames" and {"mcep", "f0"} & set(needs.streams)
    return load_world_pack if has_world_clock else load_audio_pack


class _PackIndex:
    """A pack, indexed by utterance."""

    def __init__(self, pack: Pack, utterances: Sequence[Utterance]) -> None:
        if pack.errors:
            raise VoxlensError(pack.errors[0])
        self.values = pack.values
        self.starts, self.lengths = np.array([pack.spans[u.id] for u in utterances]).reshape(-1, 2).T

    def cut(self, rows: np.ndarray, offsets: np.ndarray, length: int) -> np.ndarray:
        """Return (B, length, ...) values from each offset on, zero past the utterance's end."""
        first, valid_lengths = self.starts[rows] + offsets, self.lengths[rows] - offsets
        if self.values.ndim == 1 and valid_lengths.min() >= length:  # Hundreds of short windows, in one copy.
            return sliding_window_view(self.values, length)[first]
        out = np.zeros((len(rows), length, *self.values.shape[1:]), self.values.dtype)
        for row, start, size in zip(out, first, valid_lengths.clip(0, length), strict=True):
            row[:size] = self.values[start : start + size]
        return out

    def get_values(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the values at (B, T) positions. Those outside an utterance take its first or last value."""
        return self.values[self.starts[rows, None] + positions.clip(0, self.lengths[rows, None] - 1)]


class Batcher(Sequence[Batch]):
    """Cuts batches from readable utterances. As a sequence, it gives one whole utterance per batch.

    With an `annotator`, the batches carry all that an analysis reads.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        needs: Needs,
        summary: Summary,
        phone_folding: PhoneFolding | None = None,
        annotator: Annotator | None = None,
    ) -> None:
        self.utterances, self.needs, self.annotator = utterances, needs, annotator
        self.features = features = summary.features
        self.hop = features.frame_period if needs.clock == "frames" else 1 / features.sample_rate
        load_clock_pack = get_clock_pack_loader(needs)
        self.lengths = _PackIndex(load_clock_pack(utterances, features), utterances).lengths
        if needs.clock == "frames" and load_clock_pack is load_audio_pack:  # As many frames as WORLD makes.
            self.lengths = self.lengths * round(1 / self.hop) // features.sample_rate + 1
        self._audio: _PackIndex | None = None
        self._phones: _PackIndex | None = None
        if "audio" in needs.streams or annotator:
            self._audio = _PackIndex(load_audio_pack(utterances, features), utterances)
        if "phones" in needs.streams:
            phones = load_phone_pack(
                utterances, self.lengths, self.hop, needs.phone_span, summary.phones, phone_folding
            )
            self._phones = _PackIndex(phones, utterances)
        self._frames: dict[str, tuple[_PackIndex, float, float]] = {}
        for name in needs.streams:
            if name in STREAMS:
                frames, hop, offset = STREAMS[name](utterances, features)
                self._frames[name] = _PackIndex(frames, utterances), hop, offset
        self._first_stream = next(
            (name for name in ("audio", *self._frames) if name in needs.streams), "phones"
        )
        self.ids = np.array([u.id for u in utterances], object)
        self._recordings = np.array([str(u.audio) for u in utterances], object)
        self._texts = np.array([u.text for u in utterances], object)
        # A speaker whom the model doesn't know is given to it as its first.
        index = {name: number for number, name in enumerate(summary.speakers)}
        self.speakers = np.array([index.get(u.speaker, 0) for u in utterances], np.int64)
        self.sentences = np.array([zlib.crc32(ascii(u.sentence).encode()) for u in utterances], np.int64)
        self._crop_counts = np.maximum(self.lengths - (needs.crop or self.lengths), 0) // needs.stride + 1
        weights = self.lengths if needs.weigh_by_length and needs.crop else np.ones_like(self.lengths)
        self._cumulative_weights = np.cumsum(weights)

    def __len__(self) -> int:
        return len(self.utterances)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        row = range(len(self))[row]
        return self.cut(np.array([row]), np.zeros(1, np.int64), int(self.lengths[row]))

    def get_training_batch(self, seed: int, step: int, size: int, part: int = 0, parts: int = 1) -> Batch:
        """Return slice `part` of `parts` of the step's batch of `size` random crops."""
        random = np.random.default_rng([seed, step])
        weights = self._cumulative_weights
        rows = np.searchsorted(weights, random.integers(weights[-1], size=size), side="right")
        offsets = random.integers(self._crop_counts[rows]) * self.needs.stride
        draws = random.integers(2**62, size=size)
        local_rows = slice(part * size // parts, (part + 1) * size // parts)
        length = self.needs.crop or int(self.lengths[rows].max())
        batch = self.cut(rows[local_rows], offsets[local_rows], length, draws[local_rows])
        batch.count = float(np.minimum(self.lengths[rows] - offsets, length).sum()) / parts
        return batch

    def cut(
        self, rows: np.ndarray, offsets: np.ndarray, length: int, draws: np.ndarray | None = None
    ) -> Batch:
        """Return a batch of `length` positions of each utterance in `rows`, from its offset on."""
        rate, span = self.features.sample_rate, self.needs.phone_span
        valid_lengths = np.minimum(self.lengths[rows] - offsets, length)
        mask = (
            np.ones((len(rows), length), bool)
            if valid_lengths.min() == length
            else np.arange(length) < valid_lengths[:, None]
        )
        streams: dict[str, np.ndarray] = {}
        if self._audio:
            samples = self.hop * rate
            streams["audio"] = self._audio.cut(
                rows, np.rint(offsets * samples).astype(int), round(length * samples)
            )
        for name, (frames, hop, first) in self._frames.items():
            nearest = np.rint((offsets[:, None] + np.arange(length)) * (self.hop / hop) - first / hop)
            streams[name] = frames.get_values(rows, nearest.astype(int))
            streams[name][~mask] = 0
        if self._phones:
            phones = self._phones.get_values(rows, offsets[:, None] + np.arange(0, length, span))
            streams["phones"] = phones.astype(np.int64) * mask[:, ::span]
        tensors = {name: torch.from_numpy(values) for name, values in streams.items()}
        starts, seconds = offsets * self.hop, length * self.hop
        return Batch(
            ids=tuple(self.ids[rows]),
            speaker=torch.from_numpy(self.speakers[rows]),
            sentence=torch.from_numpy(self.sentences[rows]),
            mask=torch.from_numpy(mask),
            draw=torch.from_numpy(rows if draws is None else draws),
            count=float(valid_lengths.sum()),
            hop=self.hop,
            sample_rate=rate,
            audio=tensors.pop("audio", None),
            mcep=tensors.pop("mcep", None),
            f0=tensors.pop("f0", None),
            phones=tensors.pop("phones", None),
            other_streams=tensors,
            phone_span=span,
            texts=tuple(np.where(valid_lengths == self.lengths[rows], self._texts[rows], "")),
            first_stream=self._first_stream,
            annotations=partial(self.annotator, rows, starts, seconds) if self.annotator else None,
            recordings=tuple(self._recordings[rows]),
        )
