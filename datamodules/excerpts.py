"""Fixed-length excerpts for the live analyses."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from voxlens.core.contract import DataRequirement
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.batcher import Batcher
from voxlens.datamodules.formatting import format_truncated_list
from voxlens.datamodules.selection import interleave_speakers
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")

BATCH_SECONDS = 8


class ExcerptSupply:
    """A `SpeechSupply` of excerpts of one length that do not overlap and have no padding.

    Args:
        splits: The utterances to cut. Each split is used only where those before it are too small.
        seconds: An excerpt's length. It is shortened to suit a corpus of short recordings.
        build_batcher: Returns an annotated `Batcher` for the selected utterances.
    """

    def __init__(
        self,
        splits: Sequence[Batcher],
        seconds: float,
        build_batcher: Callable[[Sequence[Utterance]], Batcher],
    ) -> None:
        self._build_batcher, first_split = build_batcher, splits[0]
        self._lengths = {u.id: int(n) for s in splits for u, n in zip(s.utterances, s.lengths, strict=True)}
        typical_length = min(
            round(seconds / first_split.hop), int(np.quantile(first_split.lengths, 0.25, method="lower"))
        )
        longest: dict[str, int] = defaultdict(int)
        for utterance in first_split.utterances:
            longest[utterance.speaker] = max(longest[utterance.speaker], self._lengths[utterance.id])
        self._length = max(
            1, min([typical_length, *(n for n in longest.values() if 2 * n >= typical_length)])
        )
        self.seconds = self._length * first_split.hop
        self._splits = [
            interleave_speakers(u for u in split.utterances if self._lengths[u.id] >= self._length)
            for split in splits
        ]
        if missing_speakers := sorted(longest.keys() - {u.speaker for u in self._splits[0]}):
            log.warning(
                f"The analysis reads excerpts of {self.seconds:.2g} s, and these speakers have no held-out "
                f"recording that long:{format_truncated_list(missing_speakers)}"
            )

    def take(self, amount: DataRequirement) -> list[Batch]:
        """Return batches that hold at least `amount` of speech, or all that there is."""
        speaker_count = len({u.speaker for u in self._splits[0]})
        count = max(math.ceil(amount.seconds / self.seconds - 1e-9), amount.utterances, speaker_count, 2)
        min_utterances, batch_size = amount.utterances, min(max(int(BATCH_SECONDS / self.seconds), 3), 8)
        pool = [(split_index, u) for split_index, split in enumerate(self._splits) for u in split]
        # In a split, every utterance gives one excerpt before any gives a second.
        order = sorted(
            (index >= min_utterances or excerpt_index > 0, split_index, excerpt_index, index)
            for index, (split_index, u) in enumerate(pool)
            for excerpt_index in range(self._lengths[u.id] // self._length)
        )
        excerpt_indices, indices = np.array(order[:count])[:, 2:].T
        used, batch_rows, counts = np.unique(indices, return_inverse=True, return_counts=True)
        batcher = self._build_batcher([pool[index][1] for index in used])
        offsets = (batcher.lengths - counts * self._length)[batch_rows] // 2 + excerpt_indices * self._length
        parts = np.array_split(np.arange(len(batch_rows)), math.ceil(len(batch_rows) / batch_size))
        return [batcher.cut(batch_rows[part], offsets[part], self._length) for part in parts]
