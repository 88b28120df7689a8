"""Conversion of utterances' labels and segments to the analysis contract's `Contents`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from voxlens.core.contract import Contents, Segment, Track
from voxlens.datamodules.annotations.formats import Tier
from voxlens.datamodules.annotations.segments import (
    UNLABELED,
    PhoneFolding,
    make_phone_track,
    read_utterance_segments,
)
from voxlens.datamodules.utterance import Utterance

LABEL_HOP_SECONDS = 0.005
"""Seconds between the values of a track of phones or words."""


def _make_label_track(
    segments: Sequence[Segment], codes: Mapping[str, int], position_count: int
) -> np.ndarray:
    """Return (position_count,) label codes at the times `i * LABEL_HOP_SECONDS`, or -1 if unlabeled."""
    inventory = [UNLABELED, *{segment.label for segment in segments}]
    table = np.array([codes.get(label, -1) for label in inventory], np.int64)
    return table[make_phone_track(segments, inventory, position_count, LABEL_HOP_SECONDS)]


class Annotator:
    """Provides the labels and segments of excerpts from `utterances`.

    Speaker and attribute classes are indexed over all of `corpus`, and an unknown speaker has the code -1.
    Phone codes follow `phones`, and then any other phones in `utterances`.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        corpus: Sequence[Utterance],
        phones: Sequence[str],
        phone_folding: PhoneFolding | None,
    ) -> None:
        self._trained_on = [u.split == "train" for u in utterances]
        self._classes: dict[str, list[str]] = {}
        self._segments: dict[str, list[list[Segment]]] = {}
        tiers: dict[Tier, Sequence[str]] = {"phone": phones, "word": ()}
        for tier, base_names in tiers.items():
            rows = [read_utterance_segments(u, tier, phone_folding) for u in utterances]
            rows = [[segment for segment in row if segment.label != UNLABELED] for row in rows]
            if any(rows):
                names = dict.fromkeys(
                    [*base_names, *sorted({segment.label for row in rows for segment in row})]
                )
                self._segments[tier], self._classes[tier] = rows, [n for n in names if n != UNLABELED]
        self._codes = {tier: _index_names(names) for tier, names in self._classes.items()}
        self._labels: dict[str, Tensor] = {}
        rows_by_utterance = [
            {"speaker": u.speaker if u.speaker_known else None, **u.attributes}
            for u in (*utterances, *corpus)
        ]
        for column in dict.fromkeys(name for row in rows_by_utterance for name in row):
            corpus_values = [row.get(column) for row in rows_by_utterance]
            values = corpus_values[: len(utterances)]
            classes = sorted({value for value in corpus_values if isinstance(value, str)})
            if classes or column == "speaker":
                self._classes[column], codes = classes, _index_names(classes)
                self._labels[column] = torch.tensor([codes[v] if isinstance(v, str) else -1 for v in values])
            else:
                self._labels[column] = torch.tensor(
                    [math.nan if v is None else v for v in values], dtype=torch.float64
                )

    def __call__(self, rows: np.ndarray, starts: np.ndarray, seconds: float) -> Contents:
        """Return the contents of excerpts of `seconds` from `starts`, with segments clipped to each."""
        labels: dict[str, Track | Tensor] = {name: values[rows] for name, values in self._labels.items()}
        segments = {}
        for tier, tier_segments in self._segments.items():
            segments[tier] = [
                [
                    Segment(max(first - start, 0.0), min(last - start, seconds), label)
                    for first, last, label in tier_segments[row]
                    if last - start > 1e-9 and first - start < seconds - 1e-9
                ]
                for row, start in zip(rows, starts.tolist(), strict=True)
            ]
            position_count = math.ceil(seconds / LABEL_HOP_SECONDS - 1e-6)
            tracks = [_make_label_track(row, self._codes[tier], position_count) for row in segments[tier]]
            labels[tier] = Track(torch.from_numpy(np.stack(tracks)), LABEL_HOP_SECONDS)
        trained_on = [self._trained_on[row] for row in rows]
        return Contents(labels=labels, classes=self._classes, segments=segments, trained_on=trained_on)


def _index_names(names: Sequence[str]) -> dict[str, int]:
    return {name: code for code, name in enumerate(names)}
